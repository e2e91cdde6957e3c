"""The host's CPU time per image when a GPU renders resident sources. The launches are left out."""

import time
from functools import partial
from unittest import mock

from common import (
    exhaust_iterable,
    format_target_cells,
    get_coco_directory,
    measure_interleaved,
    print_table,
    run_parts,
)

from fastload import DetectionDataset, DetectionLoader, transforms
from fastload.augmentation.rendering import triton_kernels
from fastload.detection.building.build import build_cache
from fastload.detection.loading import loader as loader_module

REPEAT_COUNT = 20  # The start of an epoch would otherwise weigh more than it does on a real dataset.


class SkippedKernel:
    def __getitem__(self, grid):
        return lambda *args: None


def measure_microseconds(loader):
    start_time = time.process_time()
    exhaust_iterable(loader)
    return 1e6 * (time.process_time() - start_time) / (REPEAT_COUNT * len(loader.dataset))


def benchmark_host_share(scratch_directory):
    build_cache(get_coco_directory() / "instances.json", scratch_directory / "cache")
    dataset, measurements = DetectionDataset(scratch_directory / "cache"), {}
    for recipe, target_format, batch_size in [
        ("yolo", "ultralytics", 64),
        ("yolo", "ultralytics", 16),
        ("yolo", "torchvision", 64),
        ("rt-detr", "detr", 16),
    ]:
        with mock.patch.object(loader_module, "_can_use_triton", return_value=True):
            loader = DetectionLoader(
                dataset,
                batch_size,
                transforms=transforms.build_recipe(recipe, size=640),
                target_format=target_format,
                sampler=list(range(len(dataset))) * REPEAT_COUNT,
                threads=1,
                device_cache_bytes=1 << 32,
            )
        measurements[f"`{recipe}`, {target_format} format, batch {batch_size}"] = partial(
            measure_microseconds, loader
        )
    with mock.patch.multiple(triton_kernels, render_images=SkippedKernel(), render_masks=SkippedKernel()):
        for measure in measurements.values():
            measure()
        results = measure_interleaved(measurements)
    rows = [[name, *format_target_cells(value, 50, at_most=True, unit="")] for name, value in results.items()]
    print_table(["Recipe", "Host microseconds an image", "Target"], rows)


if __name__ == "__main__":
    run_parts([benchmark_host_share], "torch", "numba")
