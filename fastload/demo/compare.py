"""The steps of `fastload demo`: prepare data, build a cache, and train with both loaders."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from fastload.augmentation.transforms import RandomFlip, Resize
from fastload.demo.baseline import make_baseline_loader
from fastload.demo.synthetic import write_dataset
from fastload.demo.training import TrainingResult, train_model
from fastload.detection.building.build import build_cache
from fastload.detection.dataset import DetectionDataset
from fastload.detection.loading.loader import DetectionLoader
from fastload.readers.formats import open_source
from fastload.readers.options import ReadOptions
from fastload.torch_utils.devices import resolve_device

__all__ = ["compare_loaders"]

_IMAGE_COUNT, _BATCH_SIZE, _SIZE, _MAX_SIZE = 128, 4, 800, 1333


def compare_loaders(
    source: Path | None, images: Path | None, log: Callable[[str], None], seconds: float = 6
) -> tuple[TrainingResult, TrainingResult]:
    """Train for about `seconds` with each loader, and return the baseline's result and fastload's.

    All files are written to a temporary directory, which is removed.
    """
    with tempfile.TemporaryDirectory(prefix="fastload-demo-") as temporary_directory:
        if source is None:
            log(f"Generating {_IMAGE_COUNT} images")
            source, images = write_dataset(Path(temporary_directory), _IMAGE_COUNT), None
        cache = Path(temporary_directory) / "demo.cache"
        options = ReadOptions(format="coco", images=str(images) if images else None, limit=_IMAGE_COUNT)
        reader = open_source(source, options)
        summary = build_cache(source, cache, options, log=log)
        device = resolve_device(None)
        steps = [Resize(_SIZE, max_size=_MAX_SIZE), RandomFlip()]
        loader = DetectionLoader(
            DetectionDataset(cache), _BATCH_SIZE, transforms=steps, shuffle=True, device=device
        )
        baseline_loader = make_baseline_loader(
            reader, _BATCH_SIZE, _SIZE, _MAX_SIZE, loader.threads, device.type == "cuda"
        )
        log(
            f"Training a small network on {summary.images} images on {device}, {seconds:g} s with each loader"
        )
        # The model is too small to gain from more threads, which would only spin against the loaders.
        torch.set_num_threads(1)
        baseline_result = train_model(
            f"DataLoader, {loader.threads} workers", baseline_loader, device, seconds
        )
        del baseline_loader  # This stops its worker processes.
        return baseline_result, train_model(f"fastload, {loader.threads} threads", loader, device, seconds)
