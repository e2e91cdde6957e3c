"""Expansion of packed masks with torch, on any device, in five kernel launches for any mask count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.core.index_maps import IndexMap

if TYPE_CHECKING:
    import torch

__all__ = ["BitAddresses", "MaskPlan", "PackedMasks", "compute_bit_addresses", "plan_masks"]


class PackedMasks(NamedTuple):
    """The arrays of an `InstanceMasks`."""

    bits: NDArray[np.uint8]
    table: NDArray[np.int64]
    rows: IndexMap
    columns: IndexMap


class MaskPlan(NamedTuple):
    """The address of each pixel's bit, factored into a per-column part and a per-row part."""

    bits: torch.Tensor
    column_starts: torch.Tensor
    """(N, W): the offset of each packed column. Columns outside the box point at zeros that end `bits`."""
    row_bytes: torch.Tensor
    """(N, H): the byte offset of each row within a packed column."""
    row_bits: torch.Tensor
    """(N, H): the bit mask of each row within that byte, or 0 for a row outside the box."""
    max_column_bytes: int

    def to(self, device: torch.device | str) -> MaskPlan:
        tensors = (self.bits, self.column_starts, self.row_bytes, self.row_bits)
        bits, column_starts, row_bytes, row_bits = (tensor.to(device) for tensor in tensors)
        return MaskPlan(bits, column_starts, row_bytes, row_bits, self.max_column_bytes)

    def expand(self) -> torch.Tensor:
        """Return dense (N, H, W) uint8 masks.

        This uses two gathers, because indexing with two broadcast indices allocates 16 bytes per pixel on
        CUDA.
        """
        columns = self.bits.unfold(0, self.max_column_bytes, 1)[self.column_starts].transpose(1, 2)
        rows = self.row_bytes.long()[:, :, None].expand(-1, -1, columns.shape[2])
        return columns.gather(1, rows).bitwise_and_(self.row_bits[:, :, None]).clamp_(max=1)


class BitAddresses(NamedTuple):
    """The address of each output pixel in the `bits` of one `PackedMasks`. See `MaskPlan` for the fields."""

    column_starts: NDArray[np.int64]
    is_column_in_box: NDArray[np.bool_]
    """(N, W): `column_starts` is valid only where this is true."""
    row_bytes: NDArray[np.int32]
    row_bits: NDArray[np.uint8]
    max_column_bytes: int


def compute_bit_addresses(masks: PackedMasks) -> BitAddresses:
    rows, columns = masks.rows, masks.columns
    top, bottom, left, right, offset = masks.table.T[:, :, None]
    column_bytes = (bottom - top + 7) // 8
    is_row_in_box = (top <= rows) & (rows < bottom)
    row_offsets = ((rows - top) * is_row_in_box).astype(np.int32)
    return BitAddresses(
        column_starts=offset + (columns - left) * column_bytes,
        is_column_in_box=(left <= columns) & (columns < right),
        row_bytes=row_offsets >> 3,
        row_bits=((128 >> (row_offsets & 7)) * is_row_in_box).astype(np.uint8),
        max_column_bytes=int(column_bytes.max(initial=0)),
    )


def plan_masks(images: Sequence[PackedMasks]) -> MaskPlan:
    """Build one plan in host memory for all instances of `images`, which must have the same size."""
    import torch

    total_bytes = sum(len(masks.bits) for masks in images)
    column_starts, row_bytes, row_bits = [], [], []
    offset, max_column_bytes = 0, 1
    for masks in images:
        addresses = compute_bit_addresses(masks)
        starts = np.where(addresses.is_column_in_box, offset + addresses.column_starts, total_bytes)
        column_starts.append(starts)
        row_bytes.append(addresses.row_bytes)
        row_bits.append(addresses.row_bits)
        offset += len(masks.bits)
        max_column_bytes = max(max_column_bytes, addresses.max_column_bytes)
    bits = np.concatenate([*(masks.bits for masks in images), np.zeros(max_column_bytes, np.uint8)])
    index_dtype = np.int32 if total_bytes < 1 << 31 else np.int64
    return MaskPlan(
        bits=torch.from_numpy(bits),
        column_starts=torch.from_numpy(np.concatenate(column_starts).astype(index_dtype)),
        row_bytes=torch.from_numpy(np.concatenate(row_bytes)),
        row_bits=torch.from_numpy(np.concatenate(row_bits)),
        max_column_bytes=max_column_bytes,
    )
