"""The two tables of a plan. Each is a set of arrays with one row per entry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastload.augmentation.affine import Floats, Integers, build_matrices

__all__ = [
    "BLEND",
    "CHECK_MASK",
    "COLOR_MATRIX",
    "CONVERT",
    "FILL",
    "FIT_TO_MASK",
    "FLOAT_BUFFER",
    "HSV",
    "MAIN_BUFFER",
    "PAINT",
    "PARAMETER_COUNT",
    "PARTNER_BUFFER",
    "Instances",
    "Operations",
]

# The kinds of operation, and the meaning of their parameters.
PAINT = 0  # Resample a source. In FLOAT_BUFFER, then apply three gains and three offsets.
FILL = 1  # Write the colour in parameters 3 to 5.
HSV = 2  # Hue offset in turns, saturation gain and offset, value gain and offset.
COLOR_MATRIX = 3  # A 3 x 4 affine map of RGB, row by row.
BLEND = 4  # Mix PARTNER_BUFFER into MAIN_BUFFER, with the main buffer's weight.
CONVERT = 5  # Copy MAIN_BUFFER to FLOAT_BUFFER, with three gains and three offsets.
PARAMETER_COUNT = 12

# The buffers of an output image. The first two hold uint8 values.
MAIN_BUFFER, PARTNER_BUFFER, FLOAT_BUFFER = range(3)

# Pending work on an instance's box, where 0 is none.
CHECK_MASK = 1  # Drop the instance if no pixel of its mask is visible.
FIT_TO_MASK = 2  # Also replace the box with the bounds of the visible pixels.

TableT = TypeVar("TableT", bound="_Table")


@dataclass(eq=False)
class _Table:
    sample: Integers
    """The index of the output image that the row belongs to."""
    source: Integers
    """An index into the plan's sources, or -1."""

    def __len__(self) -> int:
        return len(self.sample)

    def select(self: TableT, indices: NDArray[np.intp]) -> TableT:
        return type(self)(*[column.take(indices, 0) for column in vars(self).values()])

    @classmethod
    def concatenate(cls: type[TableT], tables: Sequence[TableT]) -> TableT:
        return cls(*map(np.concatenate, zip(*[vars(table).values() for table in tables], strict=True)))


@dataclass(eq=False)
class Operations(_Table):
    """What a renderer executes. The rows of one sample run in order, each within its own region.

    A region is the set of output pixels whose centres lie in `clip`. If `matrix` rotates, the centres must
    also lie in `bounds` when mapped back to local coordinates.
    """

    kind: Integers
    buffer: Integers
    matrix: Floats
    """From local to output coordinates. The local coordinates of a PAINT operation are its source's."""
    clip: Floats
    bounds: Floats
    window: Floats
    """The part of the source that the filter may read: what was visible at the first resampling."""
    is_resampled: NDArray[np.bool_]
    parameters: Floats

    @classmethod
    def create(
        cls, kind: int, samples: Integers, boxes: Floats, buffers: ArrayLike, parameters: ArrayLike
    ) -> Operations:
        """Return one operation for each of `samples`, whose region is its row of `boxes`."""
        count = len(samples)
        all_parameters = np.zeros((count, PARAMETER_COUNT))
        all_parameters[:, : np.shape(parameters)[-1]] = parameters
        return cls(
            sample=samples,
            source=np.full(count, -1),
            kind=np.full(count, kind),
            buffer=np.full(count, buffers),
            matrix=build_matrices(count),
            clip=boxes,
            bounds=boxes.copy(),
            window=boxes.copy(),
            is_resampled=np.full(count, kind != PAINT),
            parameters=all_parameters,
        )


@dataclass(eq=False)
class Instances(_Table):
    """The annotated objects. Masks and keypoints follow the PAINT operation of their source."""

    row: Integers
    """The index of the instance in its source's annotations."""
    boxes: Floats
    labels: Integers
    iscrowd: NDArray[np.bool_]
    mask_table: Integers
    """Top, bottom, left, right and byte offset in the source's packed masks."""
    visibility: Floats
    """The share of the box's area that clipping has left."""
    pending: Integers
