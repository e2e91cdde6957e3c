"""Estimates the size of a cache, and chooses the images to store as decoded pixels."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fastload.core.errors import SourceError
from fastload.readers.geometry import compute_downscaled_size
from fastload.readers.limits import MAX_PIXELS
from fastload.readers.reader import Reader
from fastload.system.resources import format_bytes

__all__ = ["DecodedMode", "SizePlan", "plan_size"]

DecodedMode = Literal["auto", "all", "none"]

# Decoded pixels load faster only while they stay in the page cache, and training needs memory too.
_MAX_MEMORY_FRACTION, _MAX_FREE_DISK_FRACTION = 0.5, 0.8
_PAGE_BYTES = 4096  # LMDB rounds large records up to whole pages.
_TYPICAL_MASK_BYTES = 2500


@dataclass(frozen=True, eq=False)
class SizePlan:
    is_decoded: NDArray[np.bool_]
    original_bytes: int
    """The size of the image files and the annotations."""
    decoded_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.original_bytes + self.decoded_bytes

    def __str__(self) -> str:
        return (
            f"Estimated size: {format_bytes(self.total_bytes)} ({format_bytes(self.original_bytes)} of "
            f"original images and annotations, {format_bytes(self.decoded_bytes)} of decoded pixels for "
            f"{self.is_decoded.sum():,} of {len(self.is_decoded):,} images)"
        )


def plan_size(reader: Reader, mode: DecodedMode, memory_bytes: int, free_disk_bytes: int) -> SizePlan:
    """Choose the decoded images in source order. A downscaled image is always stored, and only as pixels."""
    stored_sizes = [_read_size_or_zero(reader, index) for index in range(len(reader))]
    sizes = [compute_downscaled_size(size, reader.options.max_size) for size in stored_sizes]
    is_downscaled = np.array([new != old for new, old in zip(sizes, stored_sizes, strict=True)], bool)
    pixel_bytes = np.array([3.0 * height * width + _PAGE_BYTES / 2 for height, width in sizes])
    file_bytes = np.array([entry.file_bytes for entry in reader.entries], np.int64)
    mask_count = sum(len(entry.labels or entry.files) for entry in reader.entries) * reader.has_masks
    annotation_bytes = len(reader) * _PAGE_BYTES + mask_count * _TYPICAL_MASK_BYTES
    original_bytes = int(file_bytes[~is_downscaled].sum()) + annotation_bytes
    max_bytes = min(memory_bytes * _MAX_MEMORY_FRACTION, free_disk_bytes * _MAX_FREE_DISK_FRACTION)
    available_bytes = max_bytes - original_bytes - pixel_bytes[is_downscaled].sum()
    budget_bytes = {"auto": available_bytes, "all": np.inf, "none": -np.inf}[mode]
    is_decoded = is_downscaled | ((pixel_bytes * ~is_downscaled).cumsum() <= budget_bytes)
    return SizePlan(is_decoded, original_bytes, int(pixel_bytes[is_decoded].sum()))


def _read_size_or_zero(reader: Reader, index: int) -> tuple[int, int]:
    """Return (0, 0) for an invalid image, which the build reports later."""
    with suppress(OSError, SourceError):
        if math.prod(size := reader.read_stored_size(index)) <= MAX_PIXELS:
            return size
    return 0, 0
