"""Fetches batches and copies them to the device ahead of the training step."""

import copy
import pickle
import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch

from fastload.system.threads import join_with_timeout
from fastload.torch_utils.devices import resolve_device
from fastload.torch_utils.proxy import LoaderProxy
from fastload.transfer.upload import Upload, Uploader

__all__ = ["DevicePrefetcher"]


class _FetchedBatch(NamedTuple):
    upload: Upload
    state: object
    """The loader's `state_dict()` just after this batch, the exception that it raised, or None."""


_Request = Future[_FetchedBatch | None]


class DevicePrefetcher(LoaderProxy):
    """Wraps a loader and yields its batches on `device`, copying the next ones during the training step.

    Tensors in mappings, lists, tuples and dataclasses are moved, and the containers keep their types.
    `InstanceMasks` stay compact. An object with a `to` method is replaced by the result of `to(device)`.
    Other values, including NumPy arrays, are unchanged.

    A background thread fetches the batches. They are fetched on the caller's thread instead if the loader has
    `num_workers=0`, and until the first batch whose loading leaves the global random generators unchanged, so
    that a seeded run stays reproducible.

    `len` and public attributes are forwarded to the loader. So are `state_dict()` and `load_state_dict()`, if
    it has them; the state is that of the last batch delivered, not the last one fetched.

    Args:
        loader: Any iterable of batches, such as a `DataLoader`.
        device: The CPU or a CUDA device. None selects the current CUDA device, or the CPU if there is none.
        depth: The number of batches to fetch ahead.

    Raises:
        ValueError: `depth` is less than 1, or `device` does not exist or is neither the CPU nor a CUDA
            device.
    """

    def __init__(
        self, loader: Iterable[object], device: torch.device | str | int | None = None, *, depth: int = 2
    ) -> None:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, got {depth}")
        super().__init__(loader)
        self._uploader = Uploader(resolve_device(device))
        self._depth = depth
        self._requests: WeakSet[_Request] = WeakSet()
        self._delivered_state: object = None

    @property
    def device(self) -> torch.device:
        """The device that receives the batches. A CUDA device always has an index."""
        return self._uploader.device

    def __iter__(self) -> Iterator[Any]:
        """Start a pass over the loader.

        Returns:
            An iterator of batches in the loader's order, which are safe to use on the current stream.

        Raises:
            Exception: The iterator re-raises an exception from the loader after the batches before it.
        """
        # Persistent workers share one iterator, so an earlier pass must not take this one's batches.
        wait(list(self._requests))
        self._delivered_state = None
        # iter() stays on the caller's thread, because a DataLoader draws its seeds there.
        return self._deliver_batches(map(self._start_upload, iter(self._loader)))

    def __getattr__(self, name: str) -> Any:
        # This raises AttributeError unless the loader has the attribute.
        attribute = super().__getattr__(name)
        return {"state_dict": self._get_state_dict, "load_state_dict": self._load_state_dict}.get(
            name, attribute
        )

    def _get_state_dict(self) -> object:
        if isinstance(state := self._delivered_state, Exception):
            raise state
        return self._loader.state_dict() if state is None else copy.deepcopy(state)

    def _load_state_dict(self, *args: object, **kwargs: object) -> object:
        wait(list(self._requests))
        self._delivered_state = None
        return self._loader.load_state_dict(*args, **kwargs)

    def _start_upload(self, batch: object) -> _FetchedBatch:
        try:
            state = copy.deepcopy(self._loader.state_dict()) if hasattr(self._loader, "state_dict") else None
        # Some loaders have a `state_dict` that raises, which must not stop training.
        except Exception as error:
            state = error.with_traceback(None)
        return _FetchedBatch(self._uploader.start(batch), state)

    def _deliver_batches(self, batches: Iterator[_FetchedBatch]) -> Iterator[object]:
        with closing(self._fetch_batches(batches)) as fetched:
            for upload, state in fetched:
                self._delivered_state = state
                yield self._uploader.finish(upload)
        self._delivered_state = None

    def _fetch_batches(self, batches: Iterator[_FetchedBatch]) -> Generator[_FetchedBatch, None, None]:
        """Fetch on this thread while the loader uses global generators, to avoid a race with the model."""
        # A transform with a low probability may not have used a generator yet.
        if getattr(self._loader, "num_workers", None) == 0:
            yield from batches
            return
        # A local variable would keep its batch alive for the whole pass.
        ready: deque[_FetchedBatch] = deque()
        while True:
            rng_states = _serialize_rng_states()
            ready.extend(islice(batches, 1))
            if not ready:
                return
            if _serialize_rng_states() == rng_states:
                yield from self._fetch_in_background(ready, batches)
                return
            yield ready.pop()

    def _fetch_in_background(
        self, ready: deque[_FetchedBatch], batches: Iterator[_FetchedBatch]
    ) -> Iterator[_FetchedBatch]:
        requests: SimpleQueue[_Request | None] = SimpleQueue()
        pending: deque[_Request] = deque()
        # An executor's threads would keep the program from exiting if the loader hung.
        args = (batches, requests, self._uploader.copy_stream.prepare_thread)
        thread = Thread(target=_serve_requests, args=args, name="fastload-prefetch", daemon=True)
        thread.start()

        def submit_request() -> None:
            pending.append(Future())
            self._requests.add(pending[-1])
            requests.put(pending[-1])

        try:
            for _ in range(self._depth):
                submit_request()
            yield ready.pop()
            while (fetched := pending.popleft().result()) is not None:
                submit_request()
                yield fetched
        finally:
            for future in pending:
                future.cancel()
            requests.put(None)
            join_with_timeout([thread])


def _serialize_rng_states() -> bytes:
    # The tuple of CUDA generators is empty until CUDA is initialised, and reading them creates no context.
    generators = (torch.default_generator, *torch.cuda.default_generators)
    torch_states = [generator.get_state().numpy() for generator in generators]
    return pickle.dumps((random.getstate(), np.random.get_state(), torch_states))


def _serve_requests(
    batches: Iterator[_FetchedBatch],
    requests: SimpleQueue[_Request | None],
    prepare_thread: Callable[[], None],
) -> None:
    has_ended = False
    while (future := requests.get()) is not None:
        if future.set_running_or_notify_cancel():
            try:
                prepare_thread()
                fetched = None if has_ended else next(batches, None)
                has_ended = fetched is None
                future.set_result(fetched)
            except BaseException as error:
                has_ended = True
                future.set_exception(error)
