"""Changing how a runner's `DataLoader` iterates, without replacing the object.

A proxy would not work, since hooks read the loader's samplers and assign to its private attributes.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastload.starvation.detector import StarvationDetector
from fastload.torch_utils.proxy import LoaderProxy
from fastload.transfer.prefetcher import DevicePrefetcher
from fastload.transfer.transport import SharedCollate

__all__ = ["LoaderPatch"]

_IteratorFactory = Callable[[], Iterator[object]]


class _BatchSource(LoaderProxy):
    """A proxy of the loader whose next `__iter__` returns the result of `_create_iterator`."""

    _create_iterator: _IteratorFactory

    def __iter__(self) -> Iterator[object]:
        create_iterator: _IteratorFactory = vars(self).pop("_create_iterator")
        return create_iterator()


class LoaderPatch:
    """Adds shared-memory transport, prefetching and measuring to one loader at a time.

    `prepare_dataset` receives the dataset at the start of each epoch, which is after all hooks have run.
    """

    def __init__(
        self,
        prepare_dataset: Callable[[object], object],
        device: torch.device | None,
        is_measured: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        self._prepare_dataset, self._source = prepare_dataset, _BatchSource(None)
        prefetched = self._source if device is None else DevicePrefetcher(self._source, device)
        self.detector = StarvationDetector(prefetched, trace=trace) if is_measured else None
        self._batches: Iterable[object] = prefetched if self.detector is None else self.detector
        self.is_bypassed = False
        """While this is true, the loader returns torch's own iterator, without prefetching or measuring."""

    def patch_loader(self, loader: object) -> None:
        """Patch `loader`, and restore the loader that was patched before it."""
        if isinstance(loader, DataLoader) and vars(loader).get("_fastload_patch") is not self:
            self._restore_loader()
            self._source._loader, vars(loader)["_fastload_patch"] = loader, self
            loader.__class__ = _get_patched_class(loader.__class__)  # type: ignore[arg-type]

    def _restore_loader(self) -> None:
        if getattr(loader := self._source._loader, "_fastload_patch", None) is self:
            del loader._fastload_patch
            loader.__class__ = type(loader).__base__
        self._source._loader = None

    def start_epoch(self, loader: DataLoader[object]) -> Iterator[object]:
        # Persistent workers that have already started would not see changes to the dataset.
        if getattr(loader, "_iterator", None) is None:
            self._prepare_dataset(loader.dataset)
        create_iterator = partial(_create_base_iterator, loader)
        return create_iterator() if self.is_bypassed else self.wrap_iterator(create_iterator)

    def wrap_iterator(self, create_iterator: _IteratorFactory) -> Iterator[object]:
        """Return the batches of `create_iterator()`, passed through the prefetcher and the detector."""
        self._source._create_iterator = create_iterator
        return iter(self._batches)


def _create_base_iterator(loader: DataLoader[object]) -> Iterator[object]:
    base_class: Any = type(loader).__base__
    collate, loader.collate_fn = loader.collate_fn, SharedCollate(loader.collate_fn)
    try:
        iterator: Iterator[object] = base_class.__iter__(loader)
        return iterator
    finally:
        loader.collate_fn = collate


@cache
def _get_patched_class(cls: type) -> type:
    if "_is_patched" in vars(cls):  # One loader may serve two loops.
        return cls
    namespace = {"__iter__": _iterate_loader, "__reduce__": _reduce_loader, "_is_patched": True}
    return type(cls.__name__, (cls,), namespace)


def _iterate_loader(loader: DataLoader[object]) -> Iterator[object]:
    # A loader that was created with `type(loader)(...)` has the patched class, but no patch.
    patch: LoaderPatch | None = vars(loader).get("_fastload_patch")
    return patch.start_epoch(loader) if patch else _create_base_iterator(loader)


def _reduce_loader(loader: DataLoader[object]) -> tuple[object, ...]:
    """Pickle and copy `loader` as an unpatched loader."""
    state = {key: value for key, value in vars(loader).items() if key != "_fastload_patch"}
    return object.__new__, (type(loader).__base__,), state
