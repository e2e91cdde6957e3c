"""The deterministic processing of a Matterport dataset's samples, as a dataset for `CachedDataset`.

The cache key covers this file's code, so any edit here makes users' caches fill again. Caches store the
class name `Stages`, the module path of `Resized` and the order of its fields, so these must not change.
"""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.adapters.matterport.protocols import Array, Config, Dataset, ImageId
from fastload.core.masks import InstanceMasks, Patch

__all__ = [
    "IMAGE",
    "MASKS",
    "RESIZED",
    "ResizeSettings",
    "Resized",
    "Stages",
    "build_mini_masks",
    "extract_patches",
    "get_resize_settings",
]

IMAGE, MASKS, RESIZED = "image", "masks", "resized"


class Resized(NamedTuple):
    """A sample after resizing. In the mode "crop", it has not been cropped yet."""

    image: Array
    masks: InstanceMasks
    foreground: np.generic
    """The value of the masks' non-zero pixels, in the dtype of the original masks."""
    class_ids: Array
    original_shape: tuple[int, ...]
    window: tuple[int, ...]
    scale: float
    mini_masks: NDArray[np.bool_] | None
    """The mini masks of the instances that are not empty, if they were requested."""


class ResizeSettings(NamedTuple):
    mode: str
    min_dim: int
    max_dim: int
    min_scale: float


def get_resize_settings(config: Config) -> ResizeSettings:
    # A setting may be None or a NumPy scalar, and keys need Python numbers.
    sizes: tuple[Any, ...] = config.IMAGE_MIN_DIM, config.IMAGE_MAX_DIM, config.IMAGE_MIN_SCALE
    min_dim, max_dim, min_scale = (np.asarray(size or 0).item() for size in sizes)
    return ResizeSettings(config.IMAGE_RESIZE_MODE, min_dim, max_dim, min_scale)


class Stages:
    """A dataset whose keys are `(stage, image_id)`.

    A key of the stage `RESIZED` continues with the fields of `ResizeSettings`, and optionally with the height
    and width of mini masks.
    """

    def __init__(
        self, dataset: Dataset, utils: ModuleType, settings: ResizeSettings, library_versions: str
    ) -> None:
        self.dataset, self.settings, self.library_versions = dataset, tuple(settings), library_versions
        self.bind_functions(utils)

    def bind_functions(self, utils: ModuleType) -> None:
        """Hold the functions as attributes, so that the cache key covers their code and any replacement."""
        self.resize, self.resize_image = utils.resize, utils.resize_image
        self.minimize_mask = utils.minimize_mask

    def __len__(self) -> int:
        return len(self.dataset.image_info)

    def keys(self) -> Iterator[tuple[object, ...]]:
        """Yield the keys that `CachedDataset` probes."""
        if len(self):
            yield from ((RESIZED, 0, *self.settings), (RESIZED, len(self) - 1, *self.settings))

    def _fastload_get_rows(self, key: tuple[Any, ...]) -> object:
        """Return the part of `image_info` that a sample depends on."""
        return self.dataset.image_info[key[1]]

    def __getitem__(self, key: tuple[Any, ...]) -> object:
        # The cache key covers only the attributes that this method refers to.
        _ = self.settings, self.library_versions
        stage, image_id, *settings = key
        image_id = np.int64(image_id)  # The generator passes this type.
        if stage == RESIZED:
            return self._resize_sample(image_id, *settings)
        return self.dataset.load_image(image_id) if stage == IMAGE else self.dataset.load_mask(image_id)

    def _resize_sample(
        self, image_id: ImageId, mode: str, min_dim: int, max_dim: int, min_scale: float, *mini_shape: int
    ) -> Resized | None:
        """Return None if the masks are missing, differ in size from the image, or are not binary."""
        original = self.dataset.load_image(image_id)
        dense, class_ids = self.dataset.load_mask(image_id)
        if dense.ndim != 3 or dense.shape[:2] != original.shape[:2] or not dense.size:
            return None
        foreground = dense.max()
        if not foreground > 0 or (
            dense.dtype != bool and np.count_nonzero(dense) != np.count_nonzero(dense == foreground)
        ):
            return None
        if mode == "crop":
            scale = max(1, min_dim / min(original.shape[:2]), min_scale)
            size = round(original.shape[0] * scale), round(original.shape[1] * scale)
            image = original
            if scale != 1:
                image = self.resize(original, size, preserve_range=True).astype(original.dtype)
            window, padding = (0, 0, min_dim, min_dim), [(0, 0)] * 2
        else:
            image, window, scale, padding, _ = self.resize_image(original, min_dim, max_dim, min_scale, mode)
        masks = _zoom_masks(
            InstanceMasks.from_patches(extract_patches(dense), dense.shape[:2]), scale, padding
        )
        mini_masks = None
        if mini_shape:
            patches = [(top, left, pixels) for top, left, pixels in masks.patches() if pixels.size]
            mini_masks = build_mini_masks(patches, foreground, mini_shape, self.minimize_mask)
        return Resized(image, masks, foreground, class_ids, original.shape, window, scale, mini_masks)


def _zoom_masks(masks: InstanceMasks, scale: float, padding: Sequence[tuple[int, int]]) -> InstanceMasks:
    """Return the result of `resize_mask`, by zooming the row and column indices instead of each mask."""
    from scipy.ndimage import zoom

    rows, columns = (zoom(np.arange(1, length + 1), scale, order=0) for length in masks.size)
    (top, bottom), (left, right) = padding[:2]
    # Rounding can move the last coordinate out of bounds, where SciPy returns 0.
    bottom, right = bottom + int(np.count_nonzero(rows == 0)), right + int(np.count_nonzero(columns == 0))
    zoomed = masks.take(rows[rows > 0] - 1, columns[columns > 0] - 1).pad(top, left, bottom, right)
    return InstanceMasks.from_packed(*zoomed.packed(), zoomed.size)


def extract_patches(dense: Array) -> list[Patch]:
    """Crop each mask of a (height, width, instances) array to its bounding box.

    The columns are found first, since only that reduction reads the array in memory order.
    """
    patches: list[Patch] = []
    for index, is_column_used in enumerate(np.transpose(dense.any(axis=0))):
        columns = np.flatnonzero(is_column_used)
        if not len(columns):
            patches.append((0, 0, np.empty((0, 0), bool)))
            continue
        band = dense[:, columns[0] : columns[-1] + 1, index] != 0
        rows = np.flatnonzero(band.any(axis=1))
        patches.append((int(rows[0]), int(columns[0]), band[rows[0] : rows[-1] + 1]))
    return patches


def build_mini_masks(
    patches: list[Patch], foreground: np.generic, shape: tuple[int, ...], minimize_mask: Callable[..., Array]
) -> Array:
    """Call `minimize_mask` on each patch. It is the user's function, since many have had to repair it."""
    parts = [minimize_mask(np.zeros((0, 4), np.int32), np.zeros((1, 1, 0), foreground.dtype), shape)]
    for _, _, pixels in patches:
        box = np.array([[0, 0, *pixels.shape]], np.int32)
        typed_pixels: Array = pixels.astype(foreground.dtype)
        parts.append(minimize_mask(box, (typed_pixels * foreground)[:, :, None], shape))
    return np.concatenate(parts, axis=2)
