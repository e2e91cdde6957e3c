"""Vectorised expansion of many small masks.

A loop makes a dozen NumPy calls per instance, whatever its size, and most of them release the GIL.
"""

from collections.abc import Iterator
from types import EllipsisType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastload.core import index_maps
from fastload.core.mask_plan import PackedMasks, compute_bit_addresses

__all__ = ["Region", "draw_small_masks"]

Region = tuple[NDArray[np.uint8], EllipsisType | tuple[NDArray[np.intp], ...]]
"""An array and an index that selects the elements written in it."""

_WINDOW_SIDES = np.array([16, 32, 48, 64, 96])
_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 12, 512


def draw_small_masks(masks: PackedMasks, out: NDArray[np.uint8]) -> tuple[list[Region], list[int] | range]:
    """Write into the zeroed array `out` those instances that are faster to expand in groups.

    Return the regions written and the indices of the instances that the caller must still draw.
    """
    table, rows, columns = masks.table, masks.rows, masks.columns
    if len(table) < 2 * _MIN_GROUP_SIZE:
        return [], range(len(table))
    (tops, bottoms), (lefts, rights) = (
        index_maps.locate_ranges(index_map, spans).T
        for index_map, spans in ((rows, table[:, 0:2]), (columns, table[:, 2:4]))
    )
    regions: list[Region] = []
    is_pending = (tops < bottoms) & (lefts < rights)
    # The height of the source box counts too, because whole packed columns are read.
    extents = np.maximum.reduce([bottoms - tops, rights - lefts, (table[:, 1] - table[:, 0]) // 8])
    for side, indices in _group_by_window_size(
        np.where(is_pending, _WINDOW_SIDES.searchsorted(extents), len(_WINDOW_SIDES))
    ):
        size = min(side, len(rows)), min(side, len(columns))
        top = np.minimum(tops[indices], len(rows) - size[0])
        left = np.minimum(lefts[indices], len(columns) - size[1])
        windows = sliding_window_view(out, size, (1, 2), writeable=True)
        maps = rows[top[:, None] + np.arange(size[0])], columns[left[:, None] + np.arange(size[1])]
        windows[indices, top, left] = _unpack_windows(PackedMasks(masks.bits, table[indices], *maps))
        regions.append((windows, (indices, top, left)))
        is_pending[indices] = False
    return regions, is_pending.nonzero()[0].tolist()


def _group_by_window_size(size_classes: NDArray[np.intp]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    for size_class, side in enumerate(_WINDOW_SIDES.tolist()):
        if len(indices := (size_classes == size_class).nonzero()[0]) >= _MIN_GROUP_SIZE:
            for start in range(0, len(indices), _MAX_GROUP_SIZE):
                yield side, indices[start : start + _MAX_GROUP_SIZE]


def _unpack_windows(windows: PackedMasks) -> NDArray[np.uint8]:
    """Expand one window per instance. `windows.rows` and `windows.columns` have one row per instance."""
    addresses = compute_bit_addresses(windows)
    column_bytes = addresses.max_column_bytes
    packed_columns = windows.bits.take(
        addresses.column_starts[:, None] + np.arange(column_bytes)[:, None], mode="clip"
    )
    packed_columns *= addresses.is_column_in_box[:, None]
    byte_indices = addresses.row_bytes + column_bytes * np.arange(len(windows.table))[:, None]
    pixels = packed_columns.reshape(-1, windows.columns.shape[1]).take(byte_indices, 0)
    pixels &= addresses.row_bits[:, :, None]
    return np.asarray(pixels, bool).view(np.uint8)
