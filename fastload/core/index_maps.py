"""Index maps: for each row (or column) of a transformed image, the source row that it shows.

Every map is monotonic, because padding is marked with a value beyond the source on the side where
it lies. So the part of a map that falls in a source range is one slice, found by binary search.
"""

from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

__all__ = ["IndexMap", "ResizeRule", "get_identity_map", "get_nearest_map", "locate_ranges", "pad_map"]

IndexMap = NDArray[np.intp]
ResizeRule = Literal["center", "opencv", "torch"]

_BEFORE_SOURCE, _AFTER_SOURCE = -1, np.iinfo(np.int32).max


@lru_cache(maxsize=1024)
def get_identity_map(length: int) -> IndexMap:
    return np.arange(length, dtype=np.intp)


@lru_cache(maxsize=256)
def get_nearest_map(source_length: int, output_length: int, rule: ResizeRule) -> IndexMap:
    """Return the map of a nearest-neighbour resize, with the floating-point rounding that `rule` names."""
    indices = np.arange(output_length, dtype=np.intp)
    if rule == "center":
        return (2 * indices + 1) * source_length // (2 * output_length)
    if rule == "opencv":
        scaled: NDArray[np.floating] = indices * (1 / (output_length / source_length))
    elif rule == "torch":
        scaled = indices.astype(np.float32) * (np.float32(source_length) / np.float32(output_length))
    else:
        raise ValueError(f"rule must be 'center', 'opencv' or 'torch', got {rule!r}")
    return np.minimum(scaled.astype(np.intp), source_length - 1)


def pad_map(index_map: IndexMap, before: int, after: int) -> IndexMap:
    result = np.empty(before + len(index_map) + after, np.intp)
    end = before + len(index_map)
    result[:before], result[end:] = (
        (_AFTER_SOURCE, _BEFORE_SOURCE) if _is_descending(index_map) else (_BEFORE_SOURCE, _AFTER_SOURCE)
    )
    result[before:end] = index_map
    return result


def locate_ranges(index_map: IndexMap, ranges: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return, for each (start, stop) source range in `ranges`, the range of `index_map` that refers to it."""
    if _is_descending(index_map):
        return len(index_map) - index_map[::-1].searchsorted(ranges[:, ::-1])
    return index_map.searchsorted(ranges)


def _is_descending(index_map: IndexMap) -> bool:
    return len(index_map) > 1 and bool(index_map[0] > index_map[-1])
