"""The parts of Matterport's classes that the adapter uses. `mrcnn` has no type annotations."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

__all__ = ["Array", "Augmenter", "Config", "Dataset", "ImageId"]

Array = NDArray[Any]
"""An array whose dtype the user's dataset chooses."""
ImageId = int | np.int64


class Config(Protocol):
    IMAGE_RESIZE_MODE: str
    IMAGE_MIN_DIM: int
    IMAGE_MAX_DIM: int
    IMAGE_MIN_SCALE: float
    IMAGE_SHAPE: NDArray[np.int64]
    MEAN_PIXEL: NDArray[np.float64]
    USE_MINI_MASK: bool
    MINI_MASK_SHAPE: Sequence[int]
    RPN_ANCHOR_RATIOS: Sequence[float]
    RPN_ANCHOR_SCALES: Sequence[int]
    RPN_ANCHOR_STRIDE: int
    RPN_BBOX_STD_DEV: NDArray[np.float64]
    RPN_TRAIN_ANCHORS_PER_IMAGE: int


class Dataset(Protocol):
    image_info: list[dict[str, Any]]
    num_classes: int
    sources: list[str]
    source_class_ids: dict[str, list[int]]

    def load_image(self, image_id: ImageId) -> Array: ...

    def load_mask(self, image_id: ImageId) -> tuple[Array, Array]: ...


class Augmenter(Protocol):
    """An augmenter of imgaug."""

    def to_deterministic(self) -> "Augmenter": ...

    def augment_image(self, image: Array, hooks: object = None) -> Array: ...
