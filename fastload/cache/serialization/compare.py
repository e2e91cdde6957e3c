"""Comparison of two samples of any type."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.cache.serialization.reduction import is_class_or_function, reduce_value

__all__ = ["are_same"]

_EXACT_TYPES = (type(None), bool, int, str, bytes, bytearray)
_TOLERANCE_EPSILONS = 16


def are_same(first: Any, second: Any, compared: dict[tuple[int, int], object] | None = None) -> bool:
    """Return whether `first` and `second` have the same types and values.

    Floats may differ by rounding, because the last bits of a sum depend on the number of threads. `compared`
    holds the pairs that were already visited, by their ids.
    """
    cls = type(first)
    if cls is not type(second):
        return False
    if first is second or is_class_or_function(first):
        return first is second
    if cls in _EXACT_TYPES:
        return bool(first == second)
    if cls is float:
        return first == second or _are_same_arrays(np.array(first), np.array(second))
    if cls is np.ndarray and not first.dtype.hasobject:
        return (first.dtype, first.shape) == (second.dtype, second.shape) and _are_same_arrays(first, second)
    compared = {} if compared is None else compared
    if (id(first), id(second)) in compared:  # The values contain a reference cycle.
        return True
    compared[id(first), id(second)] = first, second
    if cls in (set, frozenset):
        # Members that compare by identity cannot be matched across the sets, so they are only counted.
        return bool(len(first) == len(second) and all(map(_compares_by_identity, first ^ second)))
    if cls is dict and first.keys() == second.keys():
        return all(are_same(value, second[key], compared) for key, value in first.items())
    first, second = _list_components(first), _list_components(second)
    return len(first) == len(second) and all(
        are_same(a, b, compared) for a, b in zip(first, second, strict=True)
    )


def _list_components(value: object) -> Sequence[object]:
    if type(value) is list or type(value) is tuple:
        return value
    parts = value.items() if type(value) is dict else reduce_value(value)
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _compares_by_identity(member: object) -> bool:
    return not any("__eq__" in vars(cls) for cls in type(member).__mro__[:-1])


def _are_same_arrays(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.names:
        return all(_are_same_arrays(first[name], second[name]) for name in first.dtype.names)
    if first.tobytes() == second.tobytes():
        return True
    if first.dtype.kind not in "fc":
        return False
    scale = np.abs(first).max(where=np.isfinite(first), initial=0)
    tolerance = min(_TOLERANCE_EPSILONS * float(np.finfo(first.dtype).eps), 1e-3) * float(scale)
    return np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
