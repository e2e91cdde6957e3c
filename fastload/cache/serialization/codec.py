"""Encoding of a sample as a restricted pickle stream and a list of buffers.

The stream cannot import anything. Its only globals are those in `stored_names`. It refers to every other
class or function by a name, which resolves only after this process has encoded that object from the dataset's
own output.
"""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import dtype_to_descr
from numpy.typing import NDArray

from fastload.cache.serialization import sparse_bits
from fastload.cache.serialization.compare import are_same
from fastload.cache.serialization.reduction import (
    Reduction,
    UnstorableError,
    build_array,
    is_class_or_function,
    reduce_masks,
    reduce_value,
)
from fastload.cache.serialization.stored_names import (
    BUFFER_LOOKUP,
    BUILDERS,
    NAME_LOOKUP,
    StoredName,
    get_stored_name,
)
from fastload.introspection.code import get_defining_module, is_user_defined
from fastload.torch_utils.tensors import transpose_to_memory_order

__all__ = ["Codec", "Encoded"]

_MAX_INLINE_BYTES = 1024
_ALLOWED_STDLIB_MODULES = ("copyreg", "array", "re")


class Encoded(NamedTuple):
    stream: bytes
    names: Sequence[str]
    """The names of the classes, functions and singletons that `stream` refers to."""
    buffers: Sequence[NDArray[np.uint8]]

    @property
    def size(self) -> int:
        return len(self.stream) + sum(buffer.nbytes for buffer in self.buffers)

    def copy(self) -> "Encoded":
        return Encoded(self.stream, self.names, [buffer.copy() for buffer in self.buffers])

    def is_identical(self, other: "Encoded") -> bool:
        return self.stream == other.stream and all(map(np.array_equal, self.buffers, other.buffers))


class Codec:
    """Encodes and decodes values, and registers the classes and functions that decoding may use."""

    def __init__(self) -> None:
        self._objects_by_name: dict[str, object] = {}
        self._names_by_id: dict[int, str] = {}
        self._ambiguous_names: set[str] = set()

    def __reduce__(self) -> Reduction:
        """Pass only importable objects to a spawned worker. It registers the others when it encodes them."""
        return (
            Codec,
            (),
            {name: value for name, value in self._objects_by_name.items() if _is_importable(value)},
        )

    def __setstate__(self, objects_by_name: dict[str, object]) -> None:
        self._objects_by_name = objects_by_name

    def encode(self, value: object, compact: bool = True) -> Encoded:
        """Serialize `value`. The buffers of the result may be views of its memory.

        Args:
            value: The object to serialize.
            compact: Whether to compress masks to one bit per element.

        Raises:
            UnstorableError: `value` contains an object that cannot be serialized.
        """
        pickler = _SamplePickler(self, compact)
        try:
            pickler.dump(value)
        except UnstorableError:
            raise
        except Exception as error:
            raise UnstorableError(f"pickling raised {type(error).__name__}: {error}") from error
        return Encoded(pickler.file.getvalue(), list(pickler.names), pickler.buffers)

    def can_decode(self, encoded: Encoded) -> bool:
        return all(map(self._objects_by_name.__contains__, encoded.names))

    def decode(self, encoded: Encoded) -> Any:
        """Return the value in `encoded`. Its arrays use the memory of `encoded.buffers` without a copy."""
        unpickler = _RestrictedUnpickler(io.BytesIO(encoded.stream))
        unpickler.lookups = {
            BUFFER_LOOKUP.name: encoded.buffers.__getitem__,
            NAME_LOOKUP.name: self._objects_by_name.__getitem__,
        }
        return unpickler.load()

    def are_same(self, first: Encoded, second: Encoded) -> bool:
        return first.is_identical(second) or are_same(self.decode(first.copy()), self.decode(second.copy()))

    def register_object(self, value: object, singleton_name: str | None = None) -> str:
        """Allow decoding to use the class, function or singleton `value`, and return its stored name."""
        if (name := self._names_by_id.get(id(value))) is not None:
            return name
        name = _format_stored_name(value, singleton_name)
        if name in self._ambiguous_names or self._objects_by_name.setdefault(name, value) is not value:
            self._ambiguous_names.add(name)
            self._names_by_id.pop(id(self._objects_by_name.pop(name, None)), None)
            raise UnstorableError(f"several different objects have the name {name}")
        self._names_by_id[id(value)] = name
        return name


class _SamplePickler(pickle.Pickler):
    def __init__(self, codec: Codec, compact: bool) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.buffers: list[NDArray[np.uint8]] = []
        self.names: dict[str, None] = {}
        self._codec, self._compact = codec, compact

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is np.ndarray and not value.dtype.hasobject:
            return self._reduce_array(value)
        if cls is StoredName:
            return NotImplemented
        if cls is _Buffer:
            self.buffers.append(value.data)
            return BUFFER_LOOKUP, (len(self.buffers) - 1,)
        reduction = (
            None
            if is_class_or_function(value)
            else (self._compact and reduce_masks(value)) or reduce_value(value)
        )
        if isinstance(reduction, tuple):
            return get_stored_name(reduction[0]) or reduction[0], *reduction[1:]
        self.names[name := self._codec.register_object(value, reduction)] = None
        return NAME_LOOKUP, (name,)

    def _reduce_array(self, array: NDArray[np.generic]) -> Reduction:
        array, axes = (array, None) if array.flags.c_contiguous else transpose_to_memory_order(array)
        flat = array.ravel()
        dtype = dtype_to_descr(array.dtype) if array.dtype.names else array.dtype.str
        data: object
        if flat.nbytes <= _MAX_INLINE_BYTES:
            data = bytearray(flat.tobytes())
        elif packed := self._compact and sparse_bits.pack_array(flat):
            buffers = _Buffer(packed.block_flags), _Buffer(packed.bits)
            data = (flat.nbytes, flat.itemsize, packed.value, *buffers, packed.tail)
        else:
            data = _Buffer(flat.view(np.uint8))
        return get_stored_name(build_array), (data, dtype, array.shape, axes)


class _RestrictedUnpickler(pickle.Unpickler):
    lookups: dict[str, Callable[..., object]]

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        function = self.lookups.get(name) or BUILDERS.get(name)
        if function is None:
            raise pickle.UnpicklingError(f"the record refers to {module}.{name}, which is not allowed")
        return function


class _Buffer:
    """Marks `data` to be stored outside the pickle stream."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        self.data = data


def _format_stored_name(value: Any, singleton_name: str | None) -> str:
    """Return the name under which records refer to `value`.

    The name of a library class includes its module, as in `fastload.core.masks:InstanceMasks`. Moving or
    renaming one of fastload's classes that occurs in samples therefore changes the cache format.
    """
    if singleton_name:
        return f"{type(value).__qualname__}.{singleton_name}"
    module = getattr(value, "__module__", None) or "builtins"
    if not isinstance(value, type):
        # A function such as getattr or os.system would let a forged record run arbitrary code.
        is_standard = (
            module.partition(".")[0] in sys.stdlib_module_names and module not in _ALLOWED_STDLIB_MODULES
        )
        if is_standard or not _is_importable(value):
            raise UnstorableError(
                f"the function {value.__qualname__} is not importable or is in the standard library"
            )
    # Omit the module of user code: a script is __main__ in training, but not when build-cache imports it.
    is_user_code = not isinstance(value, BuiltinFunctionType) and is_user_defined(value)
    return str(value.__qualname__) if is_user_code else f"{module}:{value.__qualname__}"


def _is_importable(value: Any) -> bool:
    if not is_class_or_function(value):
        return False
    attribute = get_defining_module(value)
    for name in value.__qualname__.split("."):
        attribute = getattr(attribute, name, None)
    return attribute is value
