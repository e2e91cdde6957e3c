"""Base classes for wrappers that forward attribute access to the object that they wrap."""

from typing import Any, ClassVar

__all__ = ["AttributeProxy", "LoaderProxy", "WriteThroughProxy"]


class AttributeProxy:
    """Forwards reads of attributes that the proxy does not have to the wrapped object."""

    __slots__ = ()

    _proxy_target: ClassVar[str] = "__wrapped__"
    """The name of the instance attribute that holds the wrapped object."""
    _proxy_local_prefixes: ClassVar[tuple[str, ...]] = ("__",)
    """Reads of names with these prefixes are not forwarded, so `copy` does not use the target's hooks."""

    def __getattr__(self, name: str) -> Any:
        # The target is missing while `copy` or `pickle` restores a proxy, and looking it up would recurse.
        if name == self._proxy_target or name.startswith(self._proxy_local_prefixes):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(getattr(self, self._proxy_target), name)


class WriteThroughProxy(AttributeProxy):
    """Also forwards all attribute writes. A subclass sets its own attributes through `vars(self)`."""

    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        setattr(getattr(self, self._proxy_target), name, value)


class LoaderProxy(WriteThroughProxy):
    """Forwards `len`, `bool`, and reads and writes of public attributes to the wrapped loader."""

    _proxy_target = "_loader"
    _proxy_local_prefixes = ("_",)

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """Return the length of the wrapped loader. Raise TypeError if it has none."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return bool(self._loader)  # Otherwise `if loader:` would call `len` on a generator.

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith(self._proxy_local_prefixes) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)
