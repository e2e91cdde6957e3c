"""The graph of the state, code and globals that loading a sample can depend on."""

import argparse
import functools
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from multiprocessing.managers import BaseProxy
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from fastload.core.optional import is_torch_dataset
from fastload.introspection.code import (
    analyze_code,
    get_library_identity,
    import_user_modules,
    is_pure_python,
    is_user_defined,
)
from fastload.introspection.digests import (
    CONTAINERS,
    digest_value,
    get_attributes,
    get_buffer_view,
    get_cell_content,
    get_instance_dict,
    is_random_generator,
    iterate_items,
    select_spaced_indices,
)
from fastload.introspection.replacements import Binding, unwrap_replacement

__all__ = ["COMPUTED_LOOKUPS", "CONTENT", "MISSING", "DependencyGraph", "Path", "Reference", "describe_path"]

Path = tuple[Any, ...]
"""The steps from the dataset to a value. A string is an attribute name, and a 1-tuple holds a key."""

CONTENT = ("*",)
"""The last step of the path of a value that is digested whole, because it is too large to list."""
MISSING = object()

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
_MAX_LISTED_ITEMS, _MAX_ITEMS_PER_ATTRIBUTE, _MAX_DEPTH = 32, 512, 8
_MAX_WATCHED_ITEMS = 8
_MAX_VALUE_COUNT = 5000
_MAX_COUNTER_BYTES = 16
_ENTRY_POINTS = {"__getitem__", "__len__", "__getattr__", "__getattribute__", "__missing__"}
COMPUTED_LOOKUPS = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "eval"}
_IGNORED_CLASS_MEMBERS = {"_abc_impl", "__annotate_func__"}
_LRU_CACHE = type(functools.cache(len))
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    _LRU_CACHE: ("__wrapped__",),
}


class Reference(NamedTuple):
    """An assignable attribute, item or closure cell. `read(owner, key)` returns its current value."""

    path: Path
    read: Callable[[Any, Any], Any]
    owner: Any
    key: Any
    value: object


class _Scope(NamedTuple):
    max_item_count: int = _MAX_ITEMS_PER_ATTRIBUTE
    depth: int = 0
    is_dataset_code: bool = False
    """Whether a function is analysed even if it belongs to a library, as the dataset's methods are."""


class DependencyGraph:
    """A traversal from `dataset` that skips the references in `excluded`, given as `(id(owner), key)`.

    Attributes of the dataset, of an `argparse.Namespace` and of modules are included only if code that is
    reachable from `__getitem__` names them, so that a rank or an output directory does not change the cache
    key. With `entry`, the traversal starts from that method, and includes `__getitem__` only if
    `includes_getitem` is true.
    """

    def __init__(
        self,
        dataset: object,
        excluded: Collection[tuple[int, object]] = (),
        entry: FunctionType | None = None,
        includes_getitem: bool = False,
        max_value_count: float = _MAX_VALUE_COUNT,
    ) -> None:
        self.parts: dict[Path, Any] = {}
        """A description of each value, which is equal for equal values in any process.

        The descriptions and their paths are part of cache keys, so changing either invalidates caches.
        """
        self.references: list[Reference] = []
        self.sized: dict[Path, Any] = {}
        """The containers whose length can change, including instance dicts."""
        self.ordered_dicts: dict[Path, dict[object, object]] = {}
        """The small dicts. Neither their length nor their values reveal reordered or replaced keys."""
        self.class_dicts: dict[Path, Mapping[str, object]] = {}
        """The members of user classes. A new one may shadow an inherited one or a `getattr` default."""
        self.samplers: dict[Path, Callable[[], object]] = {}
        """Functions that return a cheap sample of each value that can change in place."""
        self.digested_values: dict[Path, object] = {}
        """The values that are described by a digest of their whole content."""
        self.generators: dict[Path, object] = {}
        self.memoized_functions: list[Any] = []
        self.opaque: set[Path] = set()
        self.texts: set[str] = set()
        self.functions: list[tuple[Path, FunctionType]] = []
        """The functions whose code was analysed."""
        self.names, self.assigned = set(_ENTRY_POINTS), set[str]()
        self._dataset, self._excluded = dataset, excluded
        self._visited: dict[int, tuple[Path, object]] = {}
        self._queue: deque[tuple[Path, object, _Scope]] = deque([((), dataset, _Scope())])
        self._deferred: list[tuple[Reference, _Scope]] = []
        if entry is not None:
            self.names -= set() if includes_getitem else {"__getitem__"}
            self._queue.append((("<entry>",), entry, _Scope(is_dataset_code=True)))
        while self._queue and len(self.parts) < max_value_count:
            while self._queue and len(self.parts) < max_value_count:
                self._visit(*self._queue.popleft())
            self._follow_named_references()
        self.is_complete = not self._queue
        if not self.names.isdisjoint(("environ", "getenv")):
            names = sorted(text for text in self.texts if text.isidentifier())
            self.samplers["os", "environ"] = lambda: list(map(os.environ.get, names))
            self.parts["os", "environ"] = [(name, os.environ.get(name)) for name in names]

    def get_objects(self) -> Iterable[tuple[Path, Any]]:
        return self._visited.values()

    def get_bindings(self) -> list[Binding]:
        return [(reference.owner, reference.key, reference.value) for reference in self.references]

    def _follow_named_references(self) -> None:
        has_computed_lookups = not self.names.isdisjoint(COMPUTED_LOOKUPS)
        deferred, self._deferred = self._deferred, []
        for reference, scope in deferred:
            if reference.key in self.names or (has_computed_lookups and not reference.key.startswith("__")):
                self._follow_reference(reference, scope)
            else:
                self._deferred.append((reference, scope))

    def _follow_reference(self, reference: Reference, scope: _Scope) -> None:
        if type(reference.value).__name__ == "lazy_import":  # Python 3.15 resolves it on first use.
            reference = reference._replace(value=eval(reference.key, reference.owner))
        if callable(reference.value) and reference.read is dict.get:
            reference = reference._replace(read=_read_unwrapped, value=unwrap_replacement(reference.value))
        self.references.append(reference)
        if (id(reference.owner), reference.key) in self._excluded:
            self.parts[reference.path] = "transform"
        else:
            self._queue.append((reference.path, reference.value, scope))

    def _visit(self, path: Path, value: Any, scope: _Scope) -> None:
        cls = type(value := unwrap_replacement(value))
        if cls in _SCALAR_TYPES and not (cls in (str, bytes) and len(value) > 4096):
            self.parts[path] = repr(value)
            if cls is str:
                self.texts.add(value)
        elif id(value) in self._visited and cls is not tuple:  # Equal tuples may or may not be one object.
            self.parts[path] = ("as", self._visited[id(value)][0])
        else:
            self._visited[id(value)] = path, value
            self._visit_object(path, value, scope._replace(depth=scope.depth + 1))

    def _visit_object(self, path: Path, value: Any, scope: _Scope) -> None:
        cls = type(value)
        if cls is FunctionType:
            self._visit_function(path, value, scope)
        elif issubclass(cls, (type, ModuleType)):
            self._visit_namespace(path, value)
        elif cls in _WRAPPER_ATTRIBUTES:
            self.parts[path] = cls.__name__
            self._queue += [((*path, name), getattr(value, name), scope) for name in _WRAPPER_ATTRIBUTES[cls]]
            if cls is _LRU_CACHE:
                self.memoized_functions.append(value)
        elif cls is BuiltinFunctionType:
            self.parts[path] = get_library_identity(value)
            self._queue.append(((*path, "__self__"), value.__self__, scope))
        elif is_random_generator(value):
            self.parts[path], self.generators[path] = "generator", value
        elif (content := get_buffer_view(value)) is not None:
            # A tiny array may be a counter that loading advances. A large one is data.
            self._add_digest(path if content.nbytes <= _MAX_COUNTER_BYTES else (*path, CONTENT), value)
            if content.flags.c_contiguous:
                self.samplers[path] = content.reshape(-1)[
                    :: select_spaced_indices(content.size, 64).step
                ].tobytes
        elif issubclass(cls, BaseProxy):
            self._add_digest(path, value)
            if not hasattr(value, "__len__") or len(value) <= _MAX_LISTED_ITEMS:
                self.samplers[path] = lambda: digest_value(value)[0]
        elif issubclass(cls, (*CONTAINERS, deque)):
            self._visit_container(path, value, scope)
            if cls not in CONTAINERS:
                self._visit_instance(path, value, scope)
        elif scope.depth <= _MAX_DEPTH and (
            _is_defined_by_attributes(value) or self._is_plain_dataset(value)
        ):
            self._visit_instance(path, value, scope)
        else:
            self._add_digest((*path, CONTENT), value)
            self.references += [
                reference
                for reference in _list_attribute_references(path, value)
                if not reference.key.startswith("_")
            ]
            if value is self._dataset:
                self._visit_instance(path, value, scope)

    def _is_plain_dataset(self, value: object) -> bool:
        return value is self._dataset and is_pure_python(type(value))

    def _visit_container(self, path: Path, container: Any, scope: _Scope) -> None:
        # Use the methods of the built-in type, because a subclass may be a dataset whose methods load
        # samples.
        base: Any = next(cls for cls in (*CONTAINERS, deque) if isinstance(container, cls))
        count = base.__len__(container)
        self.parts[path] = (base.__name__, count)
        if base not in (tuple, frozenset) and type(container).__len__ is base.__len__:
            self.sized[path] = container
        if isinstance(container, defaultdict):
            self._queue.append(((*path, "default_factory"), container.default_factory, scope))
        is_listed = count <= min(_MAX_LISTED_ITEMS, scope.max_item_count) and scope.depth <= _MAX_DEPTH
        if base in (set, frozenset) or not is_listed:
            self._add_digest((*path, CONTENT), container)
            if base is list:
                self.references += _list_item_references(
                    path, container, base, select_spaced_indices(count, _MAX_WATCHED_ITEMS)
                )
            return
        keys = [key for key, _ in iterate_items(container)] if base is dict else list(range(count))
        if path[-1:] == ("_key2func",):  # albumentations fills it from a set, in another order in each run.
            keys.sort(key=repr)
        if base is dict:
            self._add_digest((*path, "keys"), keys)
            del self.digested_values[(*path, "keys")]  # `keys` is a copy, so it cannot reflect later edits.
            if type(container) in (dict, defaultdict, OrderedDict):
                self.ordered_dicts[path] = container
        for reference in _list_item_references(path, container, base, keys):
            self._follow_reference(reference, scope._replace(max_item_count=scope.max_item_count // count))

    def _visit_instance(self, path: Path, value: object, scope: _Scope) -> None:
        self._queue.append(((*path, "__class__"), type(value), _Scope()))
        if type(value).__dictoffset__:
            self.sized[(*path, "__dict__")] = get_instance_dict(value)
        for reference in _list_attribute_references(path, value):
            if value is self._dataset or type(value) is argparse.Namespace:
                self._deferred.append((reference, scope))
            else:
                self._follow_reference(reference, scope)

    def _visit_namespace(self, path: Path, namespace: Any) -> None:
        """Visit `namespace`, which is a class or a module."""
        is_dataset_class = any(namespace is cls for cls in type(self._dataset).__mro__)
        is_user_code = is_user_defined(namespace)
        # The description of a user's class omits its module, because a script is named `__main__` only when
        # it is run.
        self.parts[path] = (
            getattr(namespace, "__qualname__", "module") if is_user_code else get_library_identity(namespace)
        )
        if not (is_user_code or is_dataset_class) or namespace is object:
            return
        is_module = isinstance(namespace, ModuleType)
        for index, base in enumerate(() if is_module else namespace.__bases__):
            self._queue.append(((*path, "__bases__", (index,)), base, _Scope()))
        members = vars(namespace)
        if is_user_code and not is_module:
            self.class_dicts[(*path, "__dict__")] = members
        for name in sorted(members):
            reference = Reference(
                (*path, name), _read_member, members, name, unwrap_replacement(members[name])
            )
            if is_module or is_dataset_class:
                self._deferred.append((reference, _Scope(is_dataset_code=is_dataset_class)))
            elif name not in _IGNORED_CLASS_MEMBERS and (
                not name.startswith("__") or callable(reference.value)
            ):
                self._follow_reference(reference, _Scope())

    def _visit_function(self, path: Path, function: FunctionType, scope: _Scope) -> None:
        facts, is_user_code = analyze_code(function.__code__), is_user_defined(function)
        self.parts[path] = facts.digest if is_user_code else (facts.digest, get_library_identity(function))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            reference = Reference((*path, name), get_cell_content, cell, name, get_cell_content(cell))
            self._follow_reference(reference, _Scope(is_dataset_code=scope.is_dataset_code))
        if not (is_user_code or scope.is_dataset_code):
            return
        self.names |= facts.names
        self.functions.append((path, function))
        self.names.update(*(text.replace("{", ".").replace("}", ".").split(".") for text in facts.texts))
        self.assigned |= facts.assigned
        self._deferred += [(reference, _Scope()) for reference in _list_attribute_references(path, function)]
        self.texts.update(text for text in facts.texts if text.strip("./"))
        self._queue.append(
            ((*path, "__defaults__"), (function.__defaults__, function.__kwdefaults__), _Scope())
        )
        self._queue += [
            ((*path, "import", module.__name__), module, _Scope()) for module in import_user_modules(function)
        ]
        namespace = function.__globals__
        for name in sorted(facts.names & namespace.keys()):
            if is_user_code or isinstance(namespace[name], FunctionType):
                # A library's helper may receive the dataset, and read attributes that no other code names.
                is_same_module = not is_user_code and namespace[name].__globals__ is namespace
                reference = Reference((*path, name), dict.get, namespace, name, namespace[name])
                self._follow_reference(reference, _Scope(is_dataset_code=is_same_module))

    def _add_digest(self, path: Path, value: object) -> None:
        self.parts[path], found_references = digest_value(value)
        self.digested_values[path] = value
        self.texts |= found_references.texts
        if found_references.is_opaque:
            self.opaque.add(path)
        for index, generator in enumerate(found_references.generators):
            self.generators[(*path, (index,))] = generator
        for index, definition in enumerate(found_references.definitions.values()):
            self._queue.append(((*path, "code", (index,)), definition, _Scope()))


def describe_path(path: Path) -> str:
    steps = (
        f".{step}" if isinstance(step, str) else f"[{step[0]}]"
        for step in path
        if step not in ("__class__", "<entry>")
    )
    return "dataset" + "".join(steps)


def _is_defined_by_attributes(value: object) -> bool:
    """Return whether the attributes of `value` are its complete state."""
    cls: Any = type(value)
    if cls is SimpleNamespace:
        return True
    if not is_pure_python(cls):
        return False
    pickle_methods = ("__reduce__", "__reduce_ex__", "__getstate__")
    has_custom_pickling = any(
        getattr(cls, name, None) is not getattr(object, name, None) for name in pickle_methods
    )
    return not has_custom_pickling or is_user_defined(cls) or is_torch_dataset(value)


def _list_attribute_references(path: Path, value: object) -> list[Reference]:
    instance_dict = get_instance_dict(value)
    return [
        Reference((*path, name), dict.get, instance_dict, name, item)
        if name in instance_dict
        else Reference((*path, name), _read_slot, value, name, item)
        for name, item in sorted(get_attributes(value).items())
    ]


def _list_item_references(
    path: Path, container: object, base: Any, keys: Iterable[object]
) -> list[Reference]:
    read: Callable[..., object] = dict.get if base is dict else base.__getitem__
    return [
        Reference(
            (*path, (key if type(key) in _SCALAR_TYPES else digest_value(key)[0],)),
            read,
            container,
            key,
            item,
        )
        for key in keys
        for item in [read(container, key)]
    ]


def _read_member(members: Mapping[str, object], name: str) -> object:
    return unwrap_replacement(members.get(name, MISSING))


def _read_unwrapped(items: dict[object, object], key: object) -> object:
    return unwrap_replacement(dict.get(items, key))


def _read_slot(value: object, name: str) -> object:
    return getattr(value, name, MISSING)
