"""Shared memory that a worker fills and the trainer reads, and that is reused once both have released it.

A worker allocates blocks from a few memfds (slabs), each of which the trainer maps once. They are not in
/dev/shm, and the kernel frees them with their last reference. A block's first byte is 1 while the trainer
holds the block.
"""

import math
import mmap
import os
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import DupFd
from typing import NamedTuple, Protocol

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from fastload.system.memfd import create_memory_file, has_memory_files

__all__ = ["BufferHandles", "allocate_array", "receive_buffers", "release_exited_workers", "send_buffers"]

_HEADER_BYTES = 64
_FIRST_SLAB_BYTES = 1 << 26
_MAX_BLOCKS_TO_SCAN = 64


class _SlabId(NamedTuple):
    worker_pid: int
    random_suffix: str


class _SharedDescriptor(Protocol):
    def detach(self) -> int: ...


class _BufferLocation(NamedTuple):
    slab_id: _SlabId
    offset: int
    length: int


class BufferHandles(NamedTuple):
    locations: list[_BufferLocation]
    new_slabs: dict[_SlabId, _SharedDescriptor]
    """The file descriptors of the slabs that the trainer has not mapped yet."""


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[np.generic]:
    """In a worker, return an uninitialised array that `send_buffers` does not need to copy."""
    return (
        _get_arena(os.getpid())
        .allocate_array(math.prod(shape) * np.dtype(dtype).itemsize)
        .view(dtype)
        .reshape(shape)
    )


def send_buffers(buffers: Sequence[NDArray[np.uint8]]) -> BufferHandles:
    """In a worker, return handles to `buffers`. Handles must be received in the order of their creation."""
    return _get_arena(os.getpid()).send_buffers(buffers)


def receive_buffers(handles: BufferHandles) -> list[NDArray[np.uint8]]:
    """In the trainer, return the buffers. None is reused while a view or tensor of it is referenced."""
    if handles.new_slabs:
        release_exited_workers()
    for slab_id, descriptor in handles.new_slabs.items():
        with open(descriptor.detach(), "r+b", buffering=0) as file:
            _slabs[slab_id] = mmap.mmap(file.fileno(), 0)
    with suppress(IndexError):  # Another loader's thread has emptied the queue.
        for _ in range(len(_deferred_leases)):
            _deferred_leases.popleft().release_block()
    return [
        _BlockLease(_slabs[slab_id], offset).create_array(length)
        for slab_id, offset, length in handles.locations
    ]


def release_exited_workers() -> None:
    for slab_id in list(_slabs):
        if not psutil.pid_exists(slab_id.worker_pid):
            _slabs.pop(slab_id, None)


class _Slab:
    def __init__(self, size: int) -> None:
        self.slab_id, self.used_bytes = _SlabId(os.getpid(), uuid.uuid4().hex), 0
        with open(create_memory_file("fastload-batches"), "r+b", buffering=0) as file:
            file.truncate(size)
            self.memory = mmap.mmap(file.fileno(), size)
            self.unsent_descriptor: _SharedDescriptor | None = DupFd(file.fileno())


class _Block:
    def __init__(self, slab: _Slab, size: int) -> None:
        self.slab, self.offset = slab, slab.used_bytes
        slab.used_bytes += size
        self.get_array: Callable[[], object] = lambda: None

    @property
    def is_sent(self) -> bool:
        return bool(self.slab.memory[self.offset])


class _Arena:
    """A worker's allocator. Block sizes are powers of two, which wastes only untouched address space."""

    def __init__(self) -> None:
        self._slab: _Slab | None = None
        self._blocks_by_size: dict[int, deque[_Block]] = defaultdict(deque)
        self._blocks_by_address: dict[int, _Block] = {}

    def allocate_array(self, length: int) -> NDArray[np.uint8]:
        size = 1 << (length + _HEADER_BYTES - 1).bit_length()
        blocks = self._blocks_by_size[size]
        # The scan is bounded, since the trainer may hold thousands of batches.
        for _ in range(min(len(blocks), _MAX_BLOCKS_TO_SCAN)):
            blocks.rotate(-1)
            if blocks[-1].get_array() is None and not blocks[-1].is_sent:
                break
        else:
            blocks.append(self._allocate_block(size))
        block = blocks[-1]
        array = np.frombuffer(block.slab.memory, np.uint8, length, block.offset + _HEADER_BYTES)
        block.get_array, self._blocks_by_address[array.ctypes.data] = weakref.ref(array), block
        return array

    def send_buffers(self, buffers: Sequence[NDArray[np.uint8]]) -> BufferHandles:
        handles = BufferHandles([], {})
        for buffer in buffers:
            block = self._blocks_by_address.get(buffer.ctypes.data)
            if block is None or block.is_sent:
                copy = self.allocate_array(len(buffer))
                copy[:] = buffer
                block = self._blocks_by_address[copy.ctypes.data]
            slab = block.slab
            slab.memory[block.offset] = 1
            handles.locations.append(_BufferLocation(slab.slab_id, block.offset, len(buffer)))
            if slab.unsent_descriptor:
                handles.new_slabs[slab.slab_id], slab.unsent_descriptor = slab.unsent_descriptor, None
        return handles

    def _allocate_block(self, size: int) -> _Block:
        if self._slab is None or self._slab.used_bytes + size > len(self._slab.memory):
            self._slab = _Slab(max(2 * len(self._slab.memory) if self._slab else _FIRST_SLAB_BYTES, size))
        return _Block(self._slab, size)


@cache
def _get_arena(pid: int) -> _Arena:
    """Return an arena that is cached by `pid`, so that a forked process does not write to its parent's."""
    return _Arena()


class _ForkMonitor:
    """A pipe that reaches end of file when a forked child and all its descendants have exited."""

    def __init__(self) -> None:
        self._read_descriptor, self.write_descriptor = os.pipe()
        os.set_blocking(self._read_descriptor, False)
        weakref.finalize(self, os.close, self._read_descriptor).atexit = False

    def has_ended(self) -> bool:
        with suppress(BlockingIOError):
            return not os.read(self._read_descriptor, 1)
        return False


class _BlockLease:
    """The trainer's lease on a block. It lasts until any process forked during the lease has exited."""

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory, self._offset, self._pid = memory, offset, os.getpid()
        self.forks: list[_ForkMonitor] = []

    def create_array(self, length: int) -> NDArray[np.uint8]:
        array = np.frombuffer(self._memory, np.uint8, length, self._offset + _HEADER_BYTES)
        _leases.add(self)
        weakref.finalize(array, self.release_block).atexit = False
        return array

    def release_block(self) -> None:
        _leases.discard(self)
        if self._pid != os.getpid():
            return
        self.forks = [fork for fork in self.forks if not fork.has_ended()]
        if self.forks:
            _deferred_leases.append(self)
        else:
            self._memory[self._offset] = 0


def _before_fork() -> None:
    _pending_forks.append(fork := _ForkMonitor() if _leases else None)
    if fork:
        for lease in _leases.copy():
            lease.forks = [*(monitor for monitor in lease.forks if not monitor.has_ended()), fork]


def _after_fork_in_parent() -> None:
    if fork := _pending_forks.pop():
        os.close(fork.write_descriptor)


def _after_fork_in_child() -> None:
    for inherited in (_pending_forks, _leases, _deferred_leases, _slabs):
        inherited.clear()


_slabs: dict[_SlabId, mmap.mmap] = {}
_leases: set[_BlockLease] = set()
_deferred_leases: deque[_BlockLease] = deque()
_pending_forks: list[_ForkMonitor | None] = []
if has_memory_files():
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
