"""Matterport's own data_generator, with and without `accelerate`.

tools/stack.sh matterport benchmarks/matterport.py [PART ...]
"""

import sys
from functools import cache, partial
from itertools import islice

import imgaug.augmenters as iaa
from common import (
    ROOT,
    exhaust_iterable,
    format_ratio,
    format_target_cells,
    get_coco_directory,
    measure_interleaved,
    print_table,
    run_parts,
    time_call,
)
from unusual_cases import compare_speed, print_case_table

from fastload.adapters.matterport import accelerate

sys.path.append(str(ROOT / "tests/adapters/matterport"))
from real_mrcnn import Balloons, Coco, Nuclei, make_config, make_generator

DATA_DIRECTORY = get_coco_directory().parent
# The settings of Matterport's nucleus sample that bear on loading.
NUCLEUS_SETTINGS = {
    "IMAGE_RESIZE_MODE": "crop",
    "IMAGE_MIN_DIM": 512,
    "IMAGE_MAX_DIM": 512,
    "IMAGE_MIN_SCALE": 2.0,
}
NUCLEUS_SETTINGS |= {
    "RPN_ANCHOR_SCALES": (8, 16, 32, 64, 128),
    "RPN_TRAIN_ANCHORS_PER_IMAGE": 64,
    "MAX_GT_INSTANCES": 200,
}
WORKLOADS = {
    "COCO": (partial(Coco, DATA_DIRECTORY / "coco", 48), {}, None, 10),
    "Balloons": (partial(Balloons, DATA_DIRECTORY / "balloon/train"), {}, None, 7),
    "COCO with imgaug's flip": (partial(Coco, DATA_DIRECTORY / "coco", 48), {}, iaa.Fliplr(0.5), 6),
    "Crowded nuclei": (partial(Nuclei, DATA_DIRECTORY / "nuclei_crowded"), NUCLEUS_SETTINGS, None, 10),
}


def measure_image_milliseconds(batches, count):
    return 1000 * time_call(exhaust_iterable, islice(batches, count)) / count


def measure_rows(row):
    make_dataset, settings, augmentation, target = WORKLOADS[row]
    config, datasets = make_config(**settings), {"baseline": make_dataset()}
    datasets["fastload"] = accelerate(make_dataset(), config)
    if row == "Balloons":
        memoized_dataset = datasets["dict"] = make_dataset()
        memoized_dataset.load_image, memoized_dataset.load_mask = (
            cache(memoized_dataset.load_image),
            cache(memoized_dataset.load_mask),
        )
    count = len(datasets["baseline"].image_ids)
    epochs = {
        name: partial(
            measure_image_milliseconds, make_generator(dataset, config, augmentation=augmentation), count
        )
        for name, dataset in datasets.items()
    }
    first = {name: epoch() for name, epoch in epochs.items()}
    warm = measure_interleaved(epochs)
    size, filling = (
        datasets["fastload"].stats().bytes / count / 1e6,
        format_ratio(first["baseline"] / first["fastload"]),
    )
    yield [
        row,
        warm["baseline"],
        fastload_milliseconds := warm["fastload"],
        *format_target_cells(warm["baseline"] / fastload_milliseconds, target),
        filling,
        size,
    ]
    if "dict" in warm:
        yield [
            "The same, against a dict of images and masks",
            warm["dict"],
            fastload_milliseconds,
            *format_target_cells(warm["dict"] / fastload_milliseconds, 4),
        ]


def benchmark_sample_datasets(_):
    header = [
        "Work",
        "Stock, ms an image",
        "With `accelerate`",
        "Ratio",
        "Target",
        "First epoch",
        "MB an image",
    ]
    print_table(header, [row for name in WORKLOADS for row in measure_rows(name)])


def compare_accelerate(case, directory):
    sides = {"IMAGE_MIN_DIM": case.side, "IMAGE_MAX_DIM": -(-case.side * 5 // 4 // 64) * 64}
    config = make_config(**sides, IMAGES_PER_GPU=case.batch_size, NUM_CLASSES=2)
    if not case.instance_count:
        return "Never yields"
    fastload_batches, baseline_batches = (
        make_generator(dataset, config) for dataset in (accelerate(Coco(directory), config), Coco(directory))
    )
    exhaust_iterable(islice(fastload_batches, case.image_count // case.batch_size))
    return compare_speed(partial(next, fastload_batches), [partial(next, baseline_batches)])


def benchmark_unusual_inputs(scratch_directory):
    print_case_table(scratch_directory, {"`accelerate`": compare_accelerate})


if __name__ == "__main__":
    run_parts([benchmark_sample_datasets, benchmark_unusual_inputs], "numpy", "scikit-image")
