"""Reads mask images whose pixel values are instance ids or class ids."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.core.errors import SourceError
from fastload.core.masks import Patch
from fastload.core.optional import explain_missing_dependency
from fastload.readers.images import Size, open_image
from fastload.readers.limits import MAX_INSTANCES

__all__ = [
    "VOC_PALETTE",
    "VOID_ID",
    "IdImage",
    "convert_voc_colors",
    "read_binary_mask",
    "read_id_image",
    "split_components",
    "split_ids",
]

VOID_ID = 255
VOC_PALETTE: list[int] = [
    sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8)) for index in range(256)
]
"""The 0xRRGGBB color of each index. The index's bits go to red, green and blue in turn, highest bit first."""


class IdImage(NamedTuple):
    ids: NDArray[np.generic]
    mode: Literal["P", "L", "RGB"]
    """Whether `ids` holds palette indices, gray levels, or colors as 0xRRGGBB."""


def read_id_image(file: Path | bytes, name: object, size: Size | None) -> IdImage:
    """Decode `file`, which must have `size` unless that is None. Errors refer to it as `name`."""
    with open_image(file, name) as image:
        if image.format == "JPEG":
            raise SourceError(f"{name} is a JPEG, whose compression changes mask values; export it as a PNG")
        if size not in (None, (image.height, image.width)):
            raise SourceError(f"{name} is {image.width}x{image.height} but its image is {size[1]}x{size[0]}")
        if len(image.getbands()) == 1:
            return IdImage(np.asarray(image), "P" if image.mode == "P" else "L")
        red, green, blue, alpha = map(np.asarray, image.convert("RGBA").split())
    colors = (red.astype(np.uint32) << 16 | green.astype(np.uint32) << 8 | blue) * (alpha > 0)
    # In a mask that is black on a transparent background, only the alpha channel has information.
    return IdImage(colors if colors.any() or alpha.all() else alpha > 0, "RGB")


def read_binary_mask(file: Path | bytes, name: object, size: Size | None) -> Patch:
    return 0, 0, read_id_image(file, name, size).ids != 0


def convert_voc_colors(colors: NDArray[np.generic]) -> NDArray[np.int64]:
    """Return the index of each color in VOC_PALETTE, or -1 for a color that is not in it."""
    palette = np.array(VOC_PALETTE)
    order = np.argsort(palette)
    indices = order[np.searchsorted(palette, np.asarray(colors, np.int64), sorter=order) % 256]
    return np.where(palette[indices] == colors, indices, -1)


def split_ids(ids: NDArray[np.generic], name: object) -> dict[int, Callable[[], Patch]]:
    """Return a function that extracts the mask of each nonzero id, in ascending order.

    One pass over the horizontal runs of `ids` finds all boxes, whatever the number of ids.
    """
    padded = np.pad(ids, ((0, 0), (1, 1)))
    is_boundary, is_foreground = padded[:, 1:] != padded[:, :-1], ids != 0
    rows, first_columns = np.nonzero(is_boundary[:, :-1] & is_foreground)
    last_columns = np.nonzero(is_boundary[:, 1:] & is_foreground)[1]
    values, value_indices = np.unique(ids[rows, first_columns], return_inverse=True)
    if len(values) > MAX_INSTANCES:
        raise SourceError(f"{name} has over {MAX_INSTANCES:,} instances")
    boxes = np.tile([*ids.shape, 0, 0], (len(values), 1))
    np.minimum.at(boxes[:, 0], value_indices, rows)
    np.minimum.at(boxes[:, 1], value_indices, first_columns)
    np.maximum.at(boxes[:, 2], value_indices, rows + 1)
    np.maximum.at(boxes[:, 3], value_indices, last_columns + 1)
    return {
        int(value): partial(_extract_mask, ids, value, *box)
        for value, box in zip(values.tolist(), boxes.tolist(), strict=True)
    }


def split_components(patch: Patch, name: object) -> Iterator[Callable[[], Patch]]:
    """Yield a function that extracts each 8-connected region of `patch`."""
    with explain_missing_dependency():
        import cv2

    top, left, pixels = patch
    _, component_ids = cv2.connectedComponents(pixels.astype(np.uint8), connectivity=8)
    for extract_mask in split_ids(component_ids, name).values():
        yield partial(_offset_mask, extract_mask, top, left)


def _extract_mask(
    ids: NDArray[np.generic], value: int, top: int, left: int, bottom: int, right: int
) -> Patch:
    return top, left, ids[top:bottom, left:right] == value


def _offset_mask(extract_mask: Callable[[], Patch], row_offset: int, column_offset: int) -> Patch:
    top, left, pixels = extract_mask()
    return top + row_offset, left + column_offset, pixels
