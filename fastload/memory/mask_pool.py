"""Expands masks into reused dense buffers, without clearing the whole buffer for each batch.

Dense masks are mostly zeros, and clearing them takes as long as resizing the image. If the previous user did
not write to a buffer, only the regions drawn last need clearing. To detect writes, the buffer is a memfd that
the pool draws on through a shared mapping and the user accesses through a copy-on-write mapping. Any write by
the user creates a private page, which `/proc/self/pagemap` shows.
"""

import math
import mmap
import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fastload.core.mask_windows import Region
from fastload.core.masks import InstanceMasks
from fastload.memory.buffer_pool import MIN_POOLED_BYTES, Block, BufferPool, FreeList
from fastload.system.memfd import create_memory_file

__all__ = ["MaskPool", "expand_masks", "find_source_masks"]

_MAX_BUFFERS = 96  # Each holds two file descriptors, of a usual limit of 1,024.
# The top three bits of a pagemap entry mean present, swapped out and file-backed. An unwritten page is either
# absent or file-backed.
_UNWRITTEN_TOP_BYTES = bytes(top for top in range(256) if top >> 5 in (0b000, 0b001, 0b011, 0b101))
_TOP_BYTES = slice(7 if sys.byteorder == "little" else 0, None, 8)


class DrawableMasks(Protocol):
    """The part of `InstanceMasks` that the pool uses."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def draw(self, zeros: NDArray[np.uint8], /) -> list[Region]: ...

    def to_numpy(self, out: NDArray[np.uint8], /) -> NDArray[np.uint8]: ...


class _CopyOnWriteBuffer(Block):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._drawn_regions: list[Region] = []
        self._used_bytes = 0
        pages = np.frombuffer(self.memory, np.uint8)[:: mmap.PAGESIZE]
        pages.max()  # This takes the page faults now, and not on the training thread.
        self._pagemap_offset = pages.ctypes.data // mmap.PAGESIZE * 8
        self.fork_generation = _fork_generation
        self.masks: InstanceMasks | None = None
        _buffers_by_address[pages.ctypes.data] = self

    def _map_memory(self) -> mmap.mmap:
        with open(create_memory_file("fastload-masks"), "r+b", buffering=0) as file:
            file.truncate(self.size)
            self._shared_view = np.frombuffer(mmap.mmap(file.fileno(), self.size), np.uint8)
            return mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_COPY)

    def was_written(self) -> bool:
        length = 8 * -(-self._used_bytes // mmap.PAGESIZE)
        entries = os.pread(_open_pagemap(os.getpid()), length, self._pagemap_offset)
        return len(entries) < length or bool(entries[_TOP_BYTES].translate(None, _UNWRITTEN_TOP_BYTES))

    def draw(self, masks: DrawableMasks) -> None:
        for array, index in self._drawn_regions:
            array[index] = 0
        self.masks = masks if isinstance(masks, InstanceMasks) else None
        self._used_bytes = math.prod(masks.shape)
        self._drawn_regions = masks.draw(self._shared_view[: self._used_bytes].reshape(masks.shape))


class MaskPool:
    def __init__(self, fallback_pool: BufferPool) -> None:
        self._fallback_pool = fallback_pool
        self._free_list: FreeList[_CopyOnWriteBuffer] = FreeList()
        self._has_seen_user_write = False

    def expand(self, masks: DrawableMasks) -> NDArray[np.uint8]:
        """Return an array equal to `masks.to_numpy()`, whose memory is not reused while it is referenced."""
        buffer = self._acquire_unwritten_buffer(math.prod(masks.shape))
        if buffer is None:
            return masks.to_numpy(self._fallback_pool.allocate(masks.shape, np.uint8))
        buffer.draw(masks)
        return self._free_list.lease_array(buffer, masks.shape, np.uint8)

    def _acquire_unwritten_buffer(self, size: int) -> _CopyOnWriteBuffer | None:
        if size < MIN_POOLED_BYTES or self._has_seen_user_write or not _kernel_reports_writes():
            return None
        with suppress(OSError):  # For example, no file descriptor is free. The fallback pool needs none.
            buffer = self._free_list.acquire_block(size)
            # After a fork, the other process may still use a buffer that is free in this one.
            if buffer is None or buffer.fork_generation != _fork_generation:
                return _CopyOnWriteBuffer(size) if len(_buffers_by_address) < _MAX_BUFFERS else None
            if not buffer.was_written():
                return buffer
            # Copy-on-write is slower than clearing, so a loop that modifies its masks uses the fallback pool.
            self._has_seen_user_write, self._free_list = True, FreeList()
        return None


def find_source_masks(dense: NDArray[np.generic]) -> InstanceMasks | None:
    """Return the masks that a pool expanded into `dense`, or None if there are none or it was modified."""
    if dense.ndim != 3 or dense.dtype not in (np.uint8, bool) or not dense.flags.c_contiguous:
        return None
    buffer = _buffers_by_address.get(dense.ctypes.data)
    if buffer is None or buffer.masks is None or buffer.masks.shape != dense.shape or buffer.was_written():
        return None
    return buffer.masks


@cache
def _open_pagemap(pid: int) -> int:
    """Return a descriptor that is cached by `pid`, because an inherited one describes the parent process."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)


@cache
def _kernel_reports_writes() -> bool:
    """Probe whether pagemap shows writes, since some sandboxes emulate Linux only in part."""
    try:
        buffer = _CopyOnWriteBuffer(MIN_POOLED_BYTES)
        buffer.draw(InstanceMasks.from_numpy([[[1]]]))
        is_drawing_visible = buffer.memory[0] == 1 and not buffer.was_written()
        buffer.memory[0] = 2
        return is_drawing_visible and buffer.was_written()
    except OSError:
        return False


def _advance_fork_generation() -> None:
    global _fork_generation
    _fork_generation += 1


_fork_generation = 0
_buffers_by_address: weakref.WeakValueDictionary[int, _CopyOnWriteBuffer] = weakref.WeakValueDictionary()
expand_masks = MaskPool(BufferPool()).expand
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_advance_fork_generation,
        after_in_parent=_advance_fork_generation,
        after_in_child=_advance_fork_generation,
    )
