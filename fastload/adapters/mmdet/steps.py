"""Classifying pipeline steps as deterministic or not."""

from collections.abc import Collection
from typing import Any

__all__ = [
    "get_qualified_name",
    "get_step_name",
    "is_declared",
    "is_known_deterministic",
    "is_known_loader",
    "reads_local_files",
]

# Only these exact classes match, since a subclass may be random, and several libraries have a Resize.
_DETERMINISTIC_CLASSES = {
    f"{module}.{name}"
    for module, names in {
        "mmcv.transforms.loading": "LoadImageFromFile",
        "mmdet.datasets.transforms.loading": "LoadAnnotations LoadEmptyAnnotations FilterAnnotations",
        "mmdet.datasets.transforms.transforms": "Resize FixScaleResize FixShapeResize Pad",
        "mmdet.datasets.pipelines.loading": "LoadImageFromFile LoadAnnotations FilterAnnotations",
        "mmyolo.datasets.transforms.transforms": "LoadAnnotations YOLOv5KeepRatioResize LetterResize",
    }.items()
    for name in names.split()
}
_RESIZE_OF_VERSION_2 = "mmdet.datasets.pipelines.transforms.Resize"


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_known_deterministic(step: Any) -> bool:
    if (name := get_qualified_name(type(step))) == _RESIZE_OF_VERSION_2:
        return step.ratio_range is None and len(step.img_scale or ()) == 1
    return name in _DETERMINISTIC_CLASSES


def is_known_loader(step: object) -> bool:
    return is_known_deterministic(step) and get_step_name(step).startswith("Load")


def get_step_name(step: object) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def is_declared(step: object, names: Collection[str]) -> bool:
    return get_step_name(step) in names or get_qualified_name(type(step)) in names


def reads_local_files(step: object) -> bool:
    backends = [getattr(step, name, None) for name in ("backend_args", "file_client_args")]
    return all(not backend or backend.get("backend") in ("disk", "local") for backend in backends)
