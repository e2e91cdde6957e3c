"""Arithmetic on arrays of affine matrices, of shape (N, 2, 3), and of xyxy boxes, of shape (N, 4).

Coordinates are continuous: the pixel in row `i` and column `j` covers [j, j + 1) x [i, i + 1).
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "FRACTION_BITS",
    "TIE_EPSILON",
    "Floats",
    "Integers",
    "build_matrices",
    "compose_matrices",
    "compute_areas",
    "compute_determinants",
    "convert_sizes_to_boxes",
    "convert_to_fixed_point",
    "find_covered_pixels",
    "has_rotation",
    "intersect_boxes",
    "invert_matrices",
    "transform_boxes",
]

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

TIE_EPSILON = 2.0**-22
"""Added to a coordinate before rounding down, so that floating-point error cannot decide an exact tie."""
FRACTION_BITS = 40


def build_matrices(count: int, scales: ArrayLike = 1.0, offsets: ArrayLike = 0.0) -> Floats:
    """Return matrices that multiply (x, y) by `scales` and then add `offsets`."""
    matrices = np.zeros((count, 2, 3))
    matrices.reshape(count, 6)[:, ::4] = scales
    matrices[:, :, 2] = offsets
    return matrices


def compose_matrices(second: Floats, first: Floats) -> Floats:
    result = second[:, :, :2] @ first
    result[:, :, 2] += second[:, :, 2]
    return result


def invert_matrices(matrices: Floats) -> Floats:
    a, b, x, c, d, y = matrices.reshape(-1, 6).T
    inverse = np.array([d, -b, b * y - d * x, -c, a, c * x - a * y])
    inverse /= a * d - b * c
    return np.ascontiguousarray(inverse.T).reshape(-1, 2, 3)


def has_rotation(matrices: Floats) -> NDArray[np.bool_]:
    """Return whether each matrix rotates or shears."""
    return np.asarray(np.logical_or(matrices[:, 0, 1], matrices[:, 1, 0]))


def transform_boxes(boxes: Floats, matrices: Floats, may_rotate: bool = True) -> Floats:
    """Return the bounding box of each box's four transformed corners."""
    result = np.empty((4, len(boxes)))
    for axis in (0, 1):
        low = high = matrices[:, axis, 2]
        for term in (0, 1) if may_rotate else (axis,):
            factors = matrices[:, axis, term]
            first, second = boxes[:, term] * factors, boxes[:, term + 2] * factors
            low, high = low + np.minimum(first, second), high + np.maximum(first, second)
        result[axis], result[axis + 2] = low, high
    return result.T


def intersect_boxes(boxes: Floats, limits: Floats) -> Floats:
    """Clip `boxes` to `limits`. A box that lies outside its limit gets no area."""
    result = np.empty((4, len(boxes)))
    for column in range(4):
        np.maximum(boxes[:, column], limits[:, column % 2], out=result[column])
        np.minimum(result[column], limits[:, column % 2 + 2], out=result[column])
    return result.T


def compute_areas(boxes: Floats) -> Floats:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def convert_sizes_to_boxes(sizes: Integers) -> Floats:
    """Return the box of an image of each (height, width)."""
    boxes = np.zeros((len(sizes), 4))
    boxes[:, 2:] = sizes[:, ::-1]
    return boxes


def find_covered_pixels(boxes: Floats) -> Integers:
    """Return the xyxy range of the pixels whose centres lie in each box."""
    return np.ceil(boxes - (0.5 + TIE_EPSILON)).astype(np.int64)


def convert_to_fixed_point(values: Floats) -> Integers:
    """Return `values` with `FRACTION_BITS` fractional bits, in which all renderers compute equal indices."""
    return np.rint(values * 2.0**FRACTION_BITS).astype(np.int64)


def compute_determinants(matrices: Floats) -> Floats:
    return matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] * matrices[:, 1, 0]
