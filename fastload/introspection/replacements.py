"""Temporary wrappers around functions and methods."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import setitem
from types import MethodType
from typing import Any

from fastload.torch_utils.proxy import AttributeProxy

__all__ = ["Binding", "Replacements", "Wrapper", "unwrap_replacement"]

Binding = tuple[object, str, object]
"""A namespace, a name in it, and the function that the name refers to."""


class Wrapper(AttributeProxy):
    """A wrapper that compares equal to `function`, so that `os.stat in os.supports_follow_symlinks` holds."""

    __slots__ = ("__wrapped__", "_handler")
    _proxy_local_prefixes = ()  # Callers read `__name__` and similar attributes of the function.

    def __init__(self, function: object, handler: Callable[..., object]) -> None:
        self.__wrapped__, self._handler = function, handler

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._handler(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, _: object = None) -> object:
        is_bound = instance is not None and hasattr(self.__wrapped__, "__get__")
        return MethodType(self, instance) if is_bound else self

    def __eq__(self, other: object) -> bool:
        return unwrap_replacement(self) is unwrap_replacement(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        """Reduce to the wrapped function, since a module imported during a load may keep a wrapper."""
        return unwrap_replacement, (self.__wrapped__,)


def unwrap_replacement(value: object) -> Any:
    while type(value) is Wrapper:
        value = value.__wrapped__
    return value


class _Patch:
    """An item of a dict or a member of a class, and the wrapper that last replaced it."""

    __slots__ = ("members", "name", "owner", "set_member", "wrapper")

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name
        self.members: Mapping[str, object] = owner if type(owner) is dict else owner.__dict__
        self.set_member: Callable[..., None] = setitem if type(owner) is dict else type.__setattr__
        self.wrapper: Wrapper | None = None


class Replacements:
    """A set of patches that turn `function(*args, **kwargs)` into `handler(function, args, kwargs)`.

    `names` are pairs of a module name and a function name or `Class.method`. The patches apply to all
    threads between `install` and `uninstall`, so `handler` must forward the calls of other threads
    unchanged.
    """

    def __init__(self, names: Sequence[tuple[str, str]], handler: Callable[..., object]) -> None:
        self._names, self._handler = names, handler
        self._applied_patches: list[tuple[_Patch, Wrapper]] = []
        self._patches: list[_Patch] = []
        self._module_count = self._user_count = 0
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def find_aliases(self, bindings: Iterable[Binding]) -> list[Binding]:
        """Select the dict items that hold one of the functions, as after `from cv2 import imread`."""
        targets = (unwrap_replacement(patch.members.get(patch.name)) for patch in self._find_patches())
        function_ids = {id(function) for function in targets if function is not None}
        return [
            (owner, name, value)
            for owner, name, value in bindings
            if type(owner) is dict and id(value) in function_ids
        ]

    def apply_temporarily(self, aliases: Sequence[Binding] = ()) -> "_ReplacementScope":
        """Return a context manager that replaces the functions, and also `aliases`."""
        return _ReplacementScope(self, aliases)

    def install(self, aliases: Sequence[Binding]) -> None:
        with self._lock:
            self._user_count += 1
            patches = self._find_patches() if self._user_count == 1 and self._names else ()
            for patch in patches:
                if (function := patch.members.get(patch.name)) is not None:
                    self._apply_patch(patch, function)
            for owner, name, function in aliases:
                patch = _Patch(owner, name)
                if (current := patch.members.get(name)) is function or unwrap_replacement(
                    current
                ) is function:
                    self._apply_patch(patch, current)

    def uninstall(self) -> None:
        with self._lock:
            if self._user_count > 1:
                self._user_count -= 1
            else:
                self._restore_functions()

    def _apply_patch(self, patch: _Patch, function: object) -> None:
        inner = function
        while type(inner) is Wrapper:
            if inner._handler is self._handler:
                return
            inner = inner.__wrapped__
        if (wrapper := patch.wrapper) is None or wrapper.__wrapped__ is not function:
            wrapper = patch.wrapper = Wrapper(function, self._handler)
        self._applied_patches.append((patch, wrapper))
        patch.set_member(patch.owner, patch.name, wrapper)

    def _find_patches(self) -> list[_Patch]:
        if self._module_count != len(sys.modules):
            self._module_count, patches = len(sys.modules), []
            for module, qualified_name in self._names:
                class_name, _, name = qualified_name.rpartition(".")
                with suppress(KeyError, TypeError):  # The module is not imported.
                    namespace = vars(sys.modules[module])
                    patches.append(_Patch(namespace[class_name] if class_name else namespace, name))
            self._patches = patches
        return self._patches

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._restore_functions()

    def _restore_functions(self) -> None:
        self._user_count = 0
        while self._applied_patches:
            patch, wrapper = self._applied_patches.pop()
            current = patch.members.get(patch.name)
            if current is wrapper:
                patch.set_member(patch.owner, patch.name, wrapper.__wrapped__)
                continue
            # Another instance has wrapped this wrapper, or the program has assigned its own function.
            while type(current) is Wrapper:
                if current.__wrapped__ is wrapper:
                    current.__wrapped__ = wrapper.__wrapped__
                current = current.__wrapped__


class _ReplacementScope:
    def __init__(self, replacements: Replacements, aliases: Sequence[Binding]) -> None:
        self._replacements, self._aliases = replacements, aliases

    def __enter__(self) -> None:
        self._replacements.install(self._aliases)

    def __exit__(self, *_: object) -> None:
        self._replacements.uninstall()
