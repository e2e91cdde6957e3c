"""Digests of values of any type and size. Equal values have equal digests in every process."""

import copyreg
import ctypes
import io
import os
import pickle
import random
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from operator import attrgetter
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from fastload.core.optional import get_loaded_type
from fastload.introspection.code import analyze_code, is_pure_python, is_user_defined

__all__ = [
    "CONTAINERS",
    "FoundReferences",
    "digest_value",
    "fingerprint_value",
    "get_attributes",
    "get_buffer_view",
    "get_cell_content",
    "get_instance_dict",
    "is_random_generator",
    "iterate_items",
    "reduce_as_pickle",
    "select_spaced_indices",
]

CONTAINERS = (dict, list, tuple, set, frozenset)
_MSGPACK_TYPES = {dict, list, tuple, str, bytes, int, float, bool, type(None)}
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_CTYPES_TYPES = (ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
# These functions extract the content of values that pickle rejects. The keys are type names.
_UNPICKLABLE_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("dict_keys", "dict_values", "dict_items"), list),
    "mappingproxy": dict,
    "memoryview": bytes,
    "Struct": attrgetter("format"),
    "CLAHE": lambda clahe: (clahe.getClipLimit(), clahe.getTilesGridSize()),
}
_MAX_SAMPLED_ITEMS = 64
_CHUNK_ITEM_COUNT = 4096
_PROCESS_ID = uuid.uuid4().bytes


@dataclass
class FoundReferences:
    """The strings, generators and definitions that `digest_value` encountered in a value."""

    texts: set[str] = field(default_factory=set)
    """The strings in the value. For a large container, only evenly spaced items are searched."""
    generators: list[object] = field(default_factory=list)
    definitions: dict[int, object] = field(default_factory=dict)
    """The classes, functions and modules by id. The digest does not cover their dependencies."""
    is_opaque: bool = False
    """Whether the value holds an object whose content is unreadable, such as an open file or a connection."""


def digest_value(value: Any) -> tuple[bytes, FoundReferences]:
    hasher, references = xxhash.xxh3_128(), FoundReferences()
    try:
        base: Any = next((cls for cls in (*CONTAINERS, deque) if issubclass(type(value), cls)), None)
        if base is None or base in (set, frozenset):
            _BuiltinAwareDigester(hasher, references).dump(set(value) if base else value)
        else:
            _digest_items(value, base, hasher, references)
    except RecursionError:
        hasher.update(_PROCESS_ID + b"%d" % id(value))  # This digest equals that of no other value.
    return hasher.digest(), references


def fingerprint_value(value: object) -> bytes:
    """Return a digest of `value` that is fast enough for every read. Lists equal tuples in it."""
    visit_counts: dict[int, int] = {}

    def describe_leaf(leaf: object) -> object:
        visit_counts[id(leaf)] = count = visit_counts.get(id(leaf), 0) + 1
        if count > _MAX_SAMPLED_ITEMS:
            # This is probably a cycle, which MessagePack would follow until the stack overflows.
            raise RecursionError
        return _describe_for_fingerprint(leaf)

    try:
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode(value, enc_hook=describe_leaf))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return digest_value(value)[0]


def _describe_for_fingerprint(value: Any) -> object:
    if issubclass(type(value), os.PathLike):
        return os.fsencode(value)
    content = np.asarray(value) if isinstance(value, (np.ndarray, np.generic)) else get_buffer_view(value)
    if content is None or content.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
        return digest_value(value)[0]
    return content.dtype.str, content.shape, xxhash.xxh3_128_digest(content.tobytes())


def is_random_generator(value: object) -> bool:
    return issubclass(type(value), _GENERATOR_TYPES) or type(value) is get_loaded_type("torch", "Generator")


def get_attributes(value: object) -> dict[str, Any]:
    """Return the attributes in the `__dict__` and `__slots__` of `value`, without running its code."""
    attributes: dict[str, object] = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if type(member).__name__ == "member_descriptor":
                    with suppress(AttributeError):
                        attributes[name] = member.__get__(value)
    return {**attributes, **get_instance_dict(value)}


def get_instance_dict(value: object) -> dict[str, Any]:
    """Return the `__dict__` of `value`, or an empty dict if it has none or hides it, as TypeVar does."""
    with suppress(AttributeError):
        attributes: dict[str, object] = object.__getattribute__(value, "__dict__")
        return attributes
    return {}


def get_cell_content(cell: CellType, _: object = None) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is unbound.
        return None


def iterate_items(mapping: dict[object, object]) -> Iterator[tuple[object, object]]:
    """Iterate over the items of `mapping` in order, without running the code of a subclass."""
    return iter(OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping))


def get_buffer_view(value: Any) -> NDArray[np.generic] | None:
    """Return a view of the memory of an array, a tensor or a shared value, or None for any other `value`."""
    cls = type(value)
    if issubclass(cls, SynchronizedBase):
        return get_buffer_view(value.get_obj())
    if issubclass(cls, _CTYPES_TYPES):
        return np.frombuffer(value, np.uint8)
    if issubclass(cls, get_loaded_type("torch", "Tensor")):
        # NumPy cannot view a tensor that is sparse, is not on the CPU, or has an unsupported dtype.
        with suppress(TypeError, RuntimeError):
            return np.asarray(value.detach().numpy())
    return np.asarray(value) if issubclass(cls, np.ndarray) and not _get_mapped_file(value) else None


def reduce_as_pickle(value: object) -> Any:
    """Reduce `value` as pickle does. Patterns and ufuncs can only be reduced through `copyreg`."""
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(4)


def select_spaced_indices(count: int, max_count: int) -> range:
    """Return at most `max_count` evenly spaced indices in `range(count)`."""
    return range(0, count, -(-count // max_count) or 1)


def _digest_items(container: Any, base: Any, hasher: xxhash.xxh3_128, references: FoundReferences) -> None:
    def iterate_container() -> Iterator[object]:
        # Use the methods of the built-in type, because a subclass may be a dataset whose methods load
        # samples.
        return iterate_items(container) if base is dict else iter(base.__iter__(container))

    count, sample = base.__len__(container), _BuiltinAwareDigester(hasher, references)
    sample.dump(
        list(islice(iterate_container(), 0, None, select_spaced_indices(count, _MAX_SAMPLED_ITEMS).step))
    )
    if count <= _MAX_SAMPLED_ITEMS:
        return
    # Annotations can hold tens of millions of numbers, which MessagePack encodes several times faster than
    # pickle.
    is_plain, remaining = sample.visited_types <= _MSGPACK_TYPES, iterate_container()
    digester_class = _BuiltinAwareDigester if sample.visited_types & {set, frozenset} else _Digester
    while chunk := list(islice(remaining, _CHUNK_ITEM_COUNT)):
        if is_plain:
            with suppress(TypeError, ValueError, OverflowError, RecursionError):
                hasher.update(msgspec.msgpack.encode(chunk))
                continue
        digester_class(hasher, references).dump(chunk)


class _Digester(pickle.Pickler):
    """A pickler whose output is only hashed and is never loaded."""

    def __init__(self, hasher: xxhash.xxh3_128, references: FoundReferences) -> None:
        super().__init__(SimpleNamespace(write=hasher.update), protocol=5)
        self._references = references

    def reducer_override(self, value: object) -> Any:
        # The description is the state of an empty object, so that pickle's memo terminates a cycle.
        return NotImplemented if value is object else (object, (), self._describe(value))

    def _describe(self, value: Any) -> object:
        cls = type(value)
        if cls is np.ndarray:
            return self._describe_array(value)
        if issubclass(cls, get_loaded_type("torch", "Tensor")):
            return self._describe_tensor(value)
        if issubclass(cls, (type, FunctionType, ModuleType)):
            self._references.definitions[id(value)] = value
            if cls is FunctionType:
                return analyze_code(value.__code__).digest, value.__defaults__, _get_closure_values(value)
            return value.__name__
        if is_random_generator(value):
            self._references.generators.append(value)
            return cls.__name__
        if issubclass(cls, os.PathLike):
            return self._record_path(value)
        if issubclass(cls, np.generic):
            return value.dtype.str, value.item()
        if (content := get_buffer_view(value)) is not None:
            return cls.__name__, self._describe_array(content), get_attributes(value).get("_mask")
        if issubclass(cls, np.ndarray):
            return (
                self._record_path(_get_mapped_file(value) or ""),
                str(value.dtype),
                value.shape,
                _get_file_layout(value),
            )
        if issubclass(cls, BaseProxy):
            return [value._getvalue()]
        if is_pure_python(cls) and is_user_defined(cls):
            return cls, get_attributes(value)
        return self._describe_by_pickle(value)

    def _describe_tensor(self, tensor: Any) -> object:
        try:
            array = tensor.numpy(force=True)
        except TypeError:  # The tensor is sparse, or NumPy does not support its dtype.
            array = tensor.detach().to_dense().double().numpy(force=True)
        return type(tensor).__name__, tensor.dtype, vars(tensor) or None, self._describe_array(array)

    def _describe_array(self, array: NDArray[np.generic]) -> object:
        if array.dtype.kind in "OSUT" and array.size:
            sample = array.flat[:: select_spaced_indices(array.size, _MAX_SAMPLED_ITEMS).step].tolist()
            self._references.texts.update(
                os.fsdecode(item) for item in sample if isinstance(item, (str, bytes))
            )
        if array.dtype.hasobject:
            return array.shape, array.tolist()
        # A large array is hashed in parts, because `ravel` may copy it.
        parts = np.array_split(array, array.nbytes >> 26) if array.nbytes >> 27 else [array]
        content = [xxhash.xxh3_128_digest(part.ravel().view(np.uint8).data) for part in parts]
        return array.dtype.descr if array.dtype.names else array.dtype.str, array.shape, content

    def _describe_by_pickle(self, value: object) -> object:
        try:
            if read := _UNPICKLABLE_READERS.get(type(value).__name__):
                return type(value).__name__, read(value)
            parts = reduce_as_pickle(value)
        except Exception:
            self._references.is_opaque = True
            return type(value).__name__, self._find_file_path(value)
        if isinstance(parts, str):
            return parts
        return [list(part) if isinstance(part, Iterator) else part for part in parts]

    def _find_file_path(self, handle: object) -> str | None:
        """Return the path of a Python file, an HDF5 object or an LMDB environment, or None."""
        for attribute in ("file.filename", "path", "name"):
            with suppress(Exception):
                if isinstance(handle, io.IOBase) and not handle.readable():
                    return None
                path = attrgetter(attribute)(handle)
                return self._record_path(path() if callable(path) else path)
        return None

    def _record_path(self, path: str | bytes | os.PathLike[str]) -> str:
        self._references.texts.add(text := os.fsdecode(path))
        return text


class _BuiltinAwareDigester(_Digester):
    """A digester that also visits values of built-in types, at the cost of one call per value.

    Sets require it, because their iteration order differs between processes.
    """

    def __init__(self, hasher: xxhash.xxh3_128, references: FoundReferences) -> None:
        super().__init__(hasher, references)
        self.visited_types: set[type] = set()

    def persistent_id(self, value: Any) -> object:
        self.visited_types.add(cls := type(value))
        if cls is str:
            self._references.texts.add(value)
            # Encoding creates a new object, so that string interning cannot affect the digest.
            return value.encode(errors="surrogatepass")
        if cls is set or cls is frozenset:
            return sorted(
                repr(item) if type(item) in (int, str) else self._digest_set_member(item) for item in value
            )
        return None

    def _digest_set_member(self, item: object) -> str:
        hasher = xxhash.xxh3_128()
        _BuiltinAwareDigester(hasher, self._references).dump(item)
        return hasher.hexdigest()


def _get_closure_values(function: FunctionType) -> list[object]:
    return [get_cell_content(cell) for cell in function.__closure__ or ()]


def _get_mapped_file(array: NDArray[np.generic]) -> str | None:
    """Return the path of a memory-mapped `array`, which is tracked as a file because it may exceed memory."""
    return array.filename if isinstance(array, np.memmap) else None


def _get_file_layout(array: Any) -> tuple[int, tuple[int, ...]]:
    root_array = array
    while isinstance(root_array.base, np.ndarray):
        root_array = root_array.base
    return array.offset + array.ctypes.data - root_array.ctypes.data, array.strides
