"""DetectionLoader compared with FFCV, which has no instance masks. It needs `tools/stack.sh ffcv`."""

import json
import warnings
from functools import partial

import cv2
import numpy as np
import peers
import torch
from common import (
    find_best_setting,
    format_target_cells,
    get_coco_directory,
    is_installed,
    measure_images_per_second,
    measure_interleaved,
    print_table,
    run_parts,
)
from PIL import Image

from fastload import DetectionDataset, DetectionLoader, transforms
from fastload.detection.building.build import build_cache
from fastload.system.resources import count_usable_cores

SIDE, STORED_IMAGE_COUNT = 896, 312
"""FFCV gives every image one size. This square has about the mean area of COCO resized to 800."""


def load_square_image(path, side):
    """FFCV's resizing decoder keeps a centred square, so both loaders start from that."""
    image = np.array(Image.open(path).convert("RGB"))
    top, left = (np.array(image.shape[:2]) - (short := min(image.shape[:2]))) // 2
    image = image[top : top + short, left : left + short]
    return cv2.resize(image, (side, side)) if side else np.ascontiguousarray(image)


def make_fastload_loader(images, directory):
    (directory / "images").mkdir(parents=True)
    image_records = []
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / "images" / f"{index}.bmp")
        image_records.append(
            {"id": index, "file_name": f"{index}.bmp", "height": len(image), "width": len(image)}
        )
    content = {"images": image_records, "annotations": [], "categories": [{"id": 1, "name": "any"}]}
    (directory / "instances.json").write_text(json.dumps(content))
    build_cache(directory / "instances.json", directory / "cache", decoded="all")
    steps = [transforms.Resize(SIDE), transforms.RandomFlip()]
    return DetectionLoader(
        DetectionDataset(directory / "cache"), peers.BATCH_SIZE, transforms=steps, shuffle=True
    )


def make_ffcv_candidates(images, file, is_resized):
    from ffcv.fields import RGBImageField
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, SimpleRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage
    from ffcv.writer import DatasetWriter

    writer = DatasetWriter(str(file), {"image": RGBImageField("raw")}, num_workers=1)
    writer.from_indexed_dataset([(image,) for image in images])

    def make_loader(worker_count, prefetch_depth):
        decoder = SimpleRGBImageDecoder() if is_resized else CenterCropRGBImageDecoder((SIDE, SIDE), 1)
        steps = {"image": [decoder, RandomHorizontalFlip(), ToTensor(), ToTorchImage()]}
        kwargs = {"order": OrderOption.RANDOM, "os_cache": True, "batches_ahead": prefetch_depth}
        loader = Loader(str(file), peers.BATCH_SIZE, worker_count, pipelines=steps, **kwargs)
        assert next(iter(loader))[0].shape == (peers.BATCH_SIZE, 3, SIDE, SIDE)
        return loader

    counts = sorted({1, count_usable_cores()})
    return {
        f"{worker_count} workers, {prefetch_depth} ahead": partial(make_loader, worker_count, prefetch_depth)
        for worker_count in counts
        for prefetch_depth in (1, 3)
    }


def benchmark_ffcv(scratch_directory):
    if not is_installed("ffcv", "FFCV"):
        return
    warnings.simplefilter("ignore")
    rows, paths = [], sorted((get_coco_directory() / "images").iterdir())[:STORED_IMAGE_COUNT]
    for title, side in (("Enlarged on every read", None), ("Stored at the final size", SIDE)):
        images = [load_square_image(path, side) for path in paths]
        loader = make_fastload_loader(images, scratch_directory / title)
        assert all(
            image.shape == (3, SIDE, SIDE) and image.dtype == torch.uint8 for image in next(iter(loader))[0]
        )
        setting, peer = find_best_setting(
            make_ffcv_candidates(images, scratch_directory / f"{side}.beton", bool(side)), len(images)
        )
        (rate := partial(measure_images_per_second, loader, len(images)))()
        speeds = measure_interleaved({"FFCV": peer, "fastload": rate})
        ratio = format_target_cells(speeds["fastload"] / speeds["FFCV"], 3 if side is None else 1)
        rows.append([title, setting, *speeds.values(), *ratio])
    print_table(["Images", "FFCV's best setting", "FFCV, images/s", "fastload", "Ratio", "Target"], rows)


if __name__ == "__main__":
    run_parts([benchmark_ffcv], "ffcv", "torch", "opencv-python-headless")
