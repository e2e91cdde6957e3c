"""The names under which pickle streams refer to builder functions.

These names are part of the cache format and must never change. The functions may be renamed or moved.
"""

from collections.abc import Callable
from typing import NoReturn

from fastload.cache.serialization import reduction
from fastload.torch_utils.tensors import build_tensor

__all__ = ["BUFFER_LOOKUP", "BUILDERS", "NAME_LOOKUP", "StoredName", "get_stored_name"]

BUILDERS: dict[str, Callable[..., object]] = {
    "_array": reduction.build_array,
    "array_subclass": reduction.build_array_subclass,
    "image": reduction.build_image,
    "masks": reduction.build_masks,
    "object_array": reduction.build_object_array,
    "scalar": reduction.build_scalar,
    "tensor": build_tensor,
}


class StoredName:
    """A placeholder that pickle writes as the global `name` of this module."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> str:
        return self.name

    def __call__(self, *args: object) -> NoReturn:
        """Raise TypeError. The method exists because pickle requires a reduction to start with a callable."""
        raise TypeError(f"the stored name {self.name!r} can be resolved only by Codec.decode")


# The unpickler binds these two names to the buffers of a record and to the objects that its codec knows.
BUFFER_LOOKUP, NAME_LOOKUP = StoredName("_buffer"), StoredName("_named")
_NAMES_BY_BUILDER_ID = {id(builder): StoredName(name) for name, builder in BUILDERS.items()}

# Before pickle writes a global, it verifies that the module has that attribute.
globals().update({name.name: name for name in (BUFFER_LOOKUP, NAME_LOOKUP, *_NAMES_BY_BUILDER_ID.values())})


def get_stored_name(builder: object) -> StoredName | None:
    """Return the placeholder for `builder`, or None if it is not in `BUILDERS`."""
    return _NAMES_BY_BUILDER_ID.get(id(builder))
