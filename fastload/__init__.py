"""Stops GPUs waiting for input in detection and instance-segmentation training."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastload import transforms
    from fastload.cache.dataset import CachedDataset
    from fastload.core.errors import CacheError, FastloadError, RandomnessError, SourceError, StaleCacheError
    from fastload.core.masks import InstanceMasks
    from fastload.core.sample import Sample
    from fastload.detection.dataset import DetectionDataset
    from fastload.detection.loading.dali import DaliDecoder
    from fastload.detection.loading.index_samplers import RepeatFactorSampler
    from fastload.detection.loading.loader import DetectionLoader
    from fastload.starvation.detector import StarvationDetector
    from fastload.transfer.prefetcher import DevicePrefetcher
    from fastload.transfer.transport import SharedCollate

__all__ = [
    "CacheError",
    "CachedDataset",
    "DaliDecoder",
    "DetectionDataset",
    "DetectionLoader",
    "DevicePrefetcher",
    "FastloadError",
    "InstanceMasks",
    "RandomnessError",
    "RepeatFactorSampler",
    "Sample",
    "SharedCollate",
    "SourceError",
    "StaleCacheError",
    "StarvationDetector",
    "transforms",
]

# Names load on first use, so that the command line and programs without torch never import it.
_MODULE_BY_NAME = {
    "CacheError": "core.errors",
    "CachedDataset": "cache.dataset",
    "DaliDecoder": "detection.loading.dali",
    "DetectionDataset": "detection.dataset",
    "DetectionLoader": "detection.loading.loader",
    "DevicePrefetcher": "transfer.prefetcher",
    "FastloadError": "core.errors",
    "InstanceMasks": "core.masks",
    "RandomnessError": "core.errors",
    "RepeatFactorSampler": "detection.loading.index_samplers",
    "Sample": "core.sample",
    "SharedCollate": "transfer.transport",
    "SourceError": "core.errors",
    "StaleCacheError": "core.errors",
    "StarvationDetector": "starvation.detector",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        with import_module("fastload.core.optional").explain_missing_dependency():
            if name in ("adapters", "transforms"):
                return import_module(f"fastload.{name}")
            if name in _MODULE_BY_NAME:
                return getattr(import_module(f"fastload.{_MODULE_BY_NAME[name]}"), name)
        raise AttributeError(f"module 'fastload' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
