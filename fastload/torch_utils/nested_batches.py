"""Traverses the leaves of a nested batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

__all__ = ["list_leaves", "map_leaves"]

LeafPredicate = Callable[[object], bool] | None

_SCALAR_TYPES = {type(None), bool, int, float, str, bytes}


def list_leaves(batch: object, is_leaf: LeafPredicate = None) -> list[object]:
    leaves: list[object] = []

    def collect_leaf(leaf: object) -> object:
        leaves.append(leaf)
        return leaf

    map_leaves(collect_leaf, batch, is_leaf)
    return leaves


def map_leaves(function: Callable[[Any], object], batch: Any, is_leaf: LeafPredicate = None) -> Any:
    """Apply `function` to each leaf of nested mappings, lists, tuples and dataclasses, keeping their types.

    A container for which `is_leaf` is true counts as a leaf. Numbers, strings and None are skipped. `batch`
    is not modified, and a container with no changed leaf is returned without a copy.
    """
    cls = type(batch)
    # Polygons can be lists of millions of numbers.
    if cls in _SCALAR_TYPES or (cls in (list, tuple) and _SCALAR_TYPES.issuperset(map(type, batch))):
        return batch
    if is_leaf and is_leaf(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        old_items = dict(batch)
    elif isinstance(batch, (list, tuple)):
        old_items = dict(enumerate(batch))
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        old_items = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    else:
        return function(batch)
    new_items = {key: map_leaves(function, value, is_leaf) for key, value in old_items.items()}
    return (
        batch
        if all(new_items[key] is old_items[key] for key in old_items)
        else _rebuild_container(batch, new_items)
    )


def _rebuild_container(container: Any, items: dict[Any, object]) -> object:
    cls = type(container)
    if isinstance(container, tuple):
        return cls(*items.values()) if hasattr(container, "_fields") else cls(items.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return cls(items)
    # A copy keeps what a constructor call would need or lose, such as a defaultdict's factory.
    result = copy.copy(container)
    for key, value in items.items():
        if isinstance(result, (list, MutableMapping)):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # The dataclass may be frozen.
    return result
