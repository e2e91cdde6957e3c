"""COCO's real size: 118,000 images made from the real ones, and a tenth of that. It needs 40 GB of disk."""

import gc
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import peers
import psutil
from common import (
    exhaust_iterable,
    format_target_cells,
    get_coco_directory,
    measure_interleaved,
    print_table,
    run_parts,
    time_call,
)
from loader import make_resize_and_flip
from reading import IMAGE_COUNT, INSTANCE_COUNT, write_source
from torch.utils.data import Subset

from fastload import DetectionDataset, DetectionLoader
from fastload.detection.loading import sampler

BATCH_SIZE, TIMED_IMAGE_COUNT, COLD_IMAGE_COUNT = 4, 1260, 600
OPENING_SCRIPT = """
import sys, time, psutil
from fastload import DetectionDataset, DetectionLoader, transforms
private = lambda: (memory := psutil.Process().memory_info()).rss - memory.shared
before, start = private(), time.perf_counter()
dataset = DetectionDataset(sys.argv[1])
loader = DetectionLoader(dataset, 4, transforms=[transforms.Resize(800, max_size=1333)], shuffle=True)
opened = private()
next(iter(loader))
print(time.perf_counter() - start, (opened - before) / 1e6)
"""


def read_private_bytes(process):
    """Anonymous pages, each divided among the processes that share it."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon"))


def measure_build(source, cache):
    command = [sys.executable, "-m", "fastload", "build-cache", source, "-o", cache, "--decoded", "none"]
    start, peak, process = time.perf_counter(), 0, psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(OSError, psutil.Error):
            peak = max(peak, sum(map(read_private_bytes, [process, *process.children()])))
        time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def measure_opening(cache):
    runs = [subprocess.check_output([sys.executable, "-c", OPENING_SCRIPT, cache]).split() for _ in range(3)]
    return np.median(np.array(runs, float), axis=0)


def make_fastload_loader(dataset, **kwargs):
    return DetectionLoader(dataset, BATCH_SIZE, transforms=make_resize_and_flip(), shuffle=True, **kwargs)


def measure_partial_epoch(loader, count):
    return count / time_call(exhaust_iterable, islice(loader, count // BATCH_SIZE))


def evict_from_page_cache(*files):
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare_warm(small, full):
    """The same images in each round, which are spread over the whole cache."""
    loaders = {
        name: make_fastload_loader(DetectionDataset(cache), seed=0)
        for name, cache in (("small", small), ("full", full))
    }

    def measure_rate(loader):
        loader.set_epoch(0)
        return measure_partial_epoch(loader, TIMED_IMAGE_COUNT)

    rates = {name: partial(measure_rate, loader) for name, loader in loaders.items()}
    for warm_up in rates.values():
        warm_up()
    warm = measure_interleaved(rates)
    yield ["Warm, images/s", *warm.values()]
    yield ["Full size over a tenth", "", *format_target_cells(warm["full"] / warm["small"], 0.85)]


def compare_cold(directory, cache):
    baseline = peers.Torchvision.with_resize_and_flip(directory)
    images, rng = sorted((directory / "images").iterdir()), np.random.default_rng(0)

    def measure_baseline(workers):
        indices = rng.choice(len(baseline), COLD_IMAGE_COUNT, replace=False).tolist()
        evict_from_page_cache(*(images[index] for index in indices))
        return measure_partial_epoch(
            peers.make_data_loader(Subset(baseline, indices), workers), COLD_IMAGE_COUNT
        )

    def measure_fastload(reads_ahead):
        gc.collect()  # Pages that are mapped cannot be evicted.
        evict_from_page_cache(cache / "data.mdb")
        (dataset := DetectionDataset(cache)).outgrows_memory &= reads_ahead
        return measure_partial_epoch(make_fastload_loader(dataset), COLD_IMAGE_COUNT)

    workers = max((0, 2), key=measure_baseline)
    cold = measure_interleaved(
        {
            "torchvision": partial(measure_baseline, workers),
            "fastload": partial(measure_fastload, True),
            "not reading ahead": partial(measure_fastload, False),
        }
    )
    yield from ([f"Cold page cache, images/s: {name}", "", rate] for name, rate in cold.items())
    yield [
        "fastload against torchvision",
        "",
        *format_target_cells(cold["fastload"] / cold["torchvision"], 3),
    ]


def measure_memory_by_epoch(cache):
    """Measure private memory at the start of each epoch, when the sample order is generated."""
    loader, sizes = make_fastload_loader(DetectionDataset(cache), masks="compact", group_by_aspect=True), []
    for _ in range(60):
        next(iter(loader))
        sizes.append(read_private_bytes(psutil.Process()) / 1e6)
    means = ", ".join(f"{np.mean(part):.0f}" for part in np.split(np.array(sizes), 4))
    return ["A process's private MB over 60 epochs' starts", "", means]


def benchmark_balancing(_, ranks=8, size=2):
    counts = np.array(
        json.loads((get_coco_directory().parent / "widerface_box_counts.json").read_text()), float
    )

    def compute_slowest_rank_cost(costs):
        batches_by_rank = []
        for rank in range(ranks):
            with mock.patch.multiple(
                sampler, get_rank_and_world_size=lambda rank=rank: (rank, ranks), broadcast_integer=int
            ):
                batches_by_rank.append(
                    sampler.Sampler(True, 0, "train").list_batches(len(counts), 0, size, None, costs)
                )
        assert sorted(np.ravel(batches_by_rank)) == list(range(len(counts)))
        return counts[np.array(batches_by_rank)].sum(2).max(0).mean()

    header = [f"Boxes a step on the slowest of {ranks} ranks", "Random", "With `balance`", "The mean"]
    print_table(
        header,
        [
            [
                "WIDER FACE",
                compute_slowest_rank_cost(None),
                compute_slowest_rank_cost(counts),
                size * counts.mean(),
            ]
        ],
    )


def benchmark_full_size(scratch_directory):
    builds, cache = [], scratch_directory / "full.cache"
    for name, divisor in (("tenth", 10), ("full", 1)):
        source, _ = write_source(
            scratch_directory / name, IMAGE_COUNT // divisor, INSTANCE_COUNT // divisor, is_distinct=True
        )
        os.sync()
        timings, peak = measure_build(source, scratch_directory / f"{name}.cache")
        builds.append(
            ((scratch_directory / f"{name}.cache/data.mdb").stat().st_size / 1e9, timings, peak / 1e9)
        )
    sizes, timings, peaks = zip(*builds, strict=True)
    rows = [
        ["Cache, GB", *sizes],
        ["Build, s", *timings, "Linear"],
        ["Its peak private GB, over all processes", peaks[0], *format_target_cells(peaks[1], 2, True, "")],
        [
            "Opening to the first batch, after the imports",
            "",
            *format_target_cells(measure_opening(cache)[0], 3, True, " s"),
        ],
        *compare_warm(scratch_directory / "tenth.cache", cache),
        measure_memory_by_epoch(cache),
        *compare_cold(scratch_directory / "full", cache),
    ]
    shutil.rmtree(scratch_directory / "full")
    open_seconds, index_megabytes = measure_opening(cache)
    rows.append(["Opening with the source gone", "", *format_target_cells(open_seconds, 1, True, " s")])
    rows.append(
        [
            "Private memory of an open dataset and loader",
            "",
            *format_target_cells(index_megabytes, 50, True, " MB"),
        ]
    )
    print_table(["Measure", "A tenth", "Full size", "Target"], rows)


if __name__ == "__main__":
    run_parts([benchmark_full_size, benchmark_balancing], "torch", "lmdb")
