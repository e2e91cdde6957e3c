"""One module for each training framework. Each imports its framework, so it is loaded on first use."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("detectron2", "matterport", "mmdet", "torchvision", "ultralytics"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
