"""Reusable memory for batches. The page faults of a new multi-megabyte array cost more than filling it."""

import bisect
import math
import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

__all__ = ["MIN_POOLED_BYTES", "Block", "BufferPool", "FreeList"]

MIN_POOLED_BYTES = 1 << 16
_HEADROOM_FACTOR = 1.125  # A block can then serve later requests that are slightly larger.
_REQUESTS_PER_SWEEP = 1024
_get_size = attrgetter("size")


class Block:
    """An anonymous memory mapping of at least `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = int(size * _HEADROOM_FACTOR)
        self.memory = self._map_memory()
        self.last_needed_sweep = 0

    def _map_memory(self) -> mmap.mmap:
        # malloc's per-thread arenas would retain freed memory. The mapping is private, so a forked process
        # gets its own copy.
        memory = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory


B = TypeVar("B", bound=Block)


class FreeList(Generic[B]):
    """A thread-safe list of blocks. A leased block is released when its last view or tensor is freed.

    It holds no more blocks than were in use at once, and drops those not needed in the last two sweeps.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._request_count = 0
        self._free_blocks: list[B] = []
        # Finalisers can run on any thread at any time, even under the lock, so they only append here.
        self._released_blocks: deque[B] = deque()

    def __reduce__(self) -> tuple[object, ...]:
        return FreeList, ()

    def acquire_block(self, size: int) -> B | None:
        """Remove and return the smallest free block of at least `size` bytes, or None if there is none."""
        with self._lock:
            self._request_count += 1
            sweep, request_index = divmod(self._request_count, _REQUESTS_PER_SWEEP)
            if not request_index:
                self._released_blocks.extend(self._free_blocks)
                self._free_blocks.clear()
            while self._released_blocks:
                if (block := self._released_blocks.popleft()).last_needed_sweep >= sweep - 1:
                    bisect.insort(self._free_blocks, block, key=_get_size)
            index = bisect.bisect_left(self._free_blocks, size, key=_get_size)
            if index < len(self._free_blocks):
                return self._free_blocks.pop(index)
            del self._free_blocks[-1:]  # The caller's new block replaces one that is too small.
            return None

    def lease_array(self, block: B, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        # Every view has this array as its base, and every tensor holds a view.
        base_array = np.frombuffer(block.memory, dtype, math.prod(shape))
        weakref.finalize(base_array, self._released_blocks.append, block).atexit = False
        # Only a request that nearly fills the block renews it, so that a block allocated for one outlier
        # expires.
        if block.size <= 1.25 * base_array.nbytes:
            block.last_needed_sweep = self._request_count // _REQUESTS_PER_SWEEP
        return base_array.reshape(shape)


class BufferPool:
    def __init__(self) -> None:
        self._free_list: FreeList[Block] = FreeList()

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialised contiguous array, whose memory is not reused while it is referenced."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        return self._free_list.lease_array(self._free_list.acquire_block(size) or Block(size), shape, dtype)
