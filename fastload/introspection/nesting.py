"""Discovery of the datasets that are nested in a dataset."""

from collections.abc import Mapping
from typing import Any

from fastload.core.masks import InstanceMasks
from fastload.core.optional import get_loaded_type, is_torch_dataset
from fastload.introspection.code import is_pure_python, is_user_defined
from fastload.introspection.digests import get_attributes

__all__ = ["is_index_wrapper", "list_members"]

_DATASET_ATTRIBUTE_NAMES = ("dataset", "datasets", "_dataset")


def list_members(dataset: object) -> list[Any]:
    """Return the datasets in the attributes of `dataset`, including those in lists, tuples and dicts."""
    datasets: list[object] = []
    for name, value in get_attributes(dataset).items():
        members = (
            value if type(value) in (list, tuple) else value.values() if type(value) is dict else [value]
        )
        if all(_is_dataset(member, name) and member is not dataset for member in members):
            datasets += members
    return datasets


def is_index_wrapper(dataset: object) -> bool:
    """Return whether `dataset` only maps indices, as torch's `Subset` and `ConcatDataset` do."""
    method = getattr(type(dataset), "__getitem__", None)
    classes = (get_loaded_type("torch.utils.data", name) for name in ("Subset", "ConcatDataset"))
    return any(cls and method is cls.__getitem__ for cls in classes)


def _is_dataset(value: object, name: str) -> bool:
    cls = type(value)
    if not (hasattr(cls, "__getitem__") and hasattr(cls, "__len__")) or issubclass(cls, Mapping):
        return False
    if is_torch_dataset(value) or cls.__module__.startswith("fastload."):
        return not issubclass(cls, InstanceMasks)
    is_table = hasattr(cls, "__array__") or hasattr(cls, "column_names")
    return is_pure_python(cls) and not is_table and (name in _DATASET_ATTRIBUTE_NAMES or is_user_defined(cls))
