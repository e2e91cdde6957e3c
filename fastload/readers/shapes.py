"""Converts shapes to polygons, so that every format is rasterized in the same way as COCO."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastload.core.errors import SourceError
from fastload.core.masks import Patch
from fastload.readers.classes import CategoryId
from fastload.readers.coco_masks import rasterize_polygons
from fastload.readers.images import Size

__all__ = [
    "Instance",
    "Polygon",
    "build_polygon_instance",
    "clip_box",
    "make_ellipse",
    "make_rectangle",
    "make_rotated_rectangle",
    "merge_patches",
]

Polygon = list[float]
"""The vertices as x1, y1, x2, y2 and so on."""
_ELLIPSE_VERTEX_COUNT = 128


class Instance(NamedTuple):
    category_id: CategoryId
    box: Sequence[float] | None
    """The xyxy box. None means the bounding box of the mask."""
    rasterize: Callable[[], Patch] | None = None
    """A function that returns the mask. None means that the instance has only a box."""
    iscrowd: bool = False
    keypoints: Sequence[float] = ()
    """The x, y and visibility of each keypoint, flattened."""


def make_rectangle(left: float, top: float, right: float, bottom: float) -> Polygon:
    return [left, top, right, top, right, bottom, left, bottom]


def make_rotated_rectangle(box: Sequence[float], degrees: float) -> Polygon:
    """Rotate the xyxy `box` about its center, from the x axis towards the y axis."""
    corners = np.array(make_rectangle(*box), float).view(complex)
    rotated = (corners - corners.mean()) * np.exp(1j * math.radians(degrees)) + corners.mean()
    return list(rotated.view(float).round(9).tolist())  # Rounding makes right angles exact.


def make_ellipse(x: float, y: float, radius_x: float, radius_y: float, radians: float = 0) -> Polygon:
    """Approximate an ellipse that is rotated by `radians`, from the x axis towards the y axis."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    points = (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * radians) + complex(
        x, y
    )
    return list(points.view(float).tolist())


def clip_box(box: Sequence[float], size: Size) -> list[float]:
    return [min(max(value, 0), limit) for value, limit in zip(box, size[::-1] * 2, strict=True)]


def build_polygon_instance(
    category_id: CategoryId, polygons: Sequence[Polygon], size: Size, file_name: object
) -> Instance:
    """Return an instance whose box encloses the vertices, clipped to `size`. Errors name `file_name`."""
    points = np.concatenate([np.empty(0), *polygons]).reshape(-1, 2).clip(0, size[::-1])
    box = [*points.min(0), *points.max(0)] if len(points) else [0] * 4
    return Instance(category_id, box, partial(_rasterize_shape, polygons, size, file_name))


def merge_patches(patches: Sequence[Patch], size: Size) -> Patch:
    """Return the union of `patches`, clipped to an image of `size`."""
    union = np.zeros(size, bool)
    for top, left, pixels in patches:
        visible = pixels[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
        union[max(top, 0) :, max(left, 0) :][: visible.shape[0], : visible.shape[1]] |= visible != 0
    return 0, 0, union


def _rasterize_shape(polygons: Sequence[Polygon], size: Size, file_name: object) -> Patch:
    try:
        return rasterize_polygons(polygons, size)
    except ValueError as error:
        raise SourceError(f"{file_name} has an invalid shape: {error}") from error
