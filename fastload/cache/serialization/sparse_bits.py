"""Compression of arrays that contain only zero and one other value, as masks do.

The array is divided into 64-byte blocks in memory order. Only the nonzero blocks are stored, at one bit per
element, so the format does not depend on the order of the axes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

__all__ = ["PackedArray", "pack_array", "unpack_array"]

_BLOCK_BYTES = 64
_BLOCK_DTYPE = np.dtype((np.void, _BLOCK_BYTES))
_MIN_BYTES = 1024
_SAMPLED_ELEMENT_COUNT = 61


class PackedArray(NamedTuple):
    value: int
    """The bit pattern of the nonzero elements."""
    block_flags: NDArray[np.uint8]
    """One bit per block, which is set if the block is stored."""
    bits: NDArray[np.uint8]
    tail: bytes
    """The bytes after the last whole block."""


def pack_array(flat: NDArray[np.generic]) -> PackedArray | None:
    """Compress the one-dimensional array `flat`. Return None if it is small or has other values."""
    if flat.nbytes < _MIN_BYTES or flat.dtype.kind not in "biuf" or flat.itemsize > 8:
        return None
    unsigned_dtype = f"u{flat.itemsize}"
    if len({0, *flat[:: len(flat) // _SAMPLED_ELEMENT_COUNT].view(unsigned_dtype).tolist()}) > 2:
        return None
    raw = flat.view(np.uint8)
    end = len(raw) - len(raw) % _BLOCK_BYTES
    # The eight flags of a block form one uint64, so this equals any() per block and is many times faster.
    block_flags = (raw[:end].view(np.uint64) != 0).view(np.uint64) != 0
    elements = raw[:end].view(_BLOCK_DTYPE).compress(block_flags).view(unsigned_dtype)
    value = int(elements.max(initial=0))
    is_nonzero = elements if value <= 1 and flat.itemsize == 1 else elements == value
    if value > 1 and np.count_nonzero(is_nonzero) != np.count_nonzero(elements):
        return None
    return PackedArray(value, np.packbits(block_flags), np.packbits(is_nonzero), raw[end:].tobytes())


def unpack_array(
    byte_count: int,
    itemsize: int,
    value: int,
    block_flags: NDArray[np.uint8],
    bits: NDArray[np.uint8],
    tail: bytes,
) -> NDArray[np.uint8]:
    """Return the `byte_count` bytes of the array that `pack_array` compressed."""
    elements = np.unpackbits(bits)
    if value != 1 or itemsize != 1:
        elements = elements * np.array([value], f"u{itemsize}")
    raw = np.zeros(byte_count, np.uint8)
    end = byte_count - len(tail)
    raw[:end].view(_BLOCK_DTYPE)[np.unpackbits(block_flags, count=end // _BLOCK_BYTES).view(bool)] = (
        elements.view(_BLOCK_DTYPE)
    )
    raw[end:].data[:] = tail
    return raw
