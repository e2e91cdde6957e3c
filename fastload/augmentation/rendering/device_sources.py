"""Brings the sources of a job to the device, and keeps them there up to a byte budget."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.augmentation import affine
from fastload.augmentation.affine import Integers
from fastload.augmentation.rendering.render_job import RenderJob
from fastload.augmentation.sources import Source

__all__ = ["DeviceCache", "SourceLocations", "locate_sources", "upload_arrays"]

_ALIGNMENT_BYTES = 64
_ALLOCATION_GRANULARITY_BYTES = 2 << 20  # torch rounds large CUDA allocations up to this.


class SourceLocations(NamedTuple):
    pixels: Integers
    """For each source, the address of pixel (0, 0), the row stride and the plane stride."""
    mask_bits: Integers
    transient_tensors: list[torch.Tensor]
    """The memory behind the addresses, which must be kept until the kernels are queued."""


def upload_arrays(
    arrays: Sequence[NDArray[np.generic]], device: torch.device
) -> tuple[torch.Tensor, list[int]]:
    """Queue one copy of all `arrays` on the current stream. Return the uint8 tensor and the byte offsets."""
    offsets = [0]
    for array in arrays:
        offsets.append(offsets[-1] + array.nbytes + -array.nbytes % _ALIGNMENT_BYTES)
    # torch reuses pinned memory only after the copies from it have finished.
    staging = torch.empty(offsets.pop(), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    memory = staging.numpy()
    for array, offset in zip(arrays, offsets, strict=True):
        memory[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return staging.to(device, non_blocking=True), offsets


class DeviceCache:
    """Sources whose pixels and packed masks are on the device. It fills once and never evicts."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0
        self.sources: dict[int, Source] = {}
        """By dataset index. Planning threads read it, and rendering adds to it."""
        self._tensors: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return DeviceCache, (self.max_bytes,)

    def admit_on_host(self, source: Source) -> None:
        """Keep `source` and its pixels if they fit the budget, for a loader whose device is the CPU."""
        if (index := source.dataset_index) is None or index in self.sources:
            return
        byte_count = _count_bytes(source)
        if self.used_bytes + byte_count <= self.max_bytes:
            source.hold_pixels(source.read_pixels())
            with self._lock:
                if index not in self.sources and self.used_bytes + byte_count <= self.max_bytes:
                    self.sources[index] = source
                    self.used_bytes += byte_count

    def admit(
        self, sources: Sequence[Source], decoded: Mapping[Source, torch.Tensor], device: torch.device
    ) -> None:
        """Upload those of `sources` that fit the budget. `decoded` has the pixels that DALI has decoded."""
        admitted: dict[int, Source] = {}
        byte_count = 0
        for source in sources:
            index = source.dataset_index
            if index is None or index in self.sources or index in admitted:
                continue
            new_count = byte_count + _count_bytes(source)
            if self.used_bytes + _round_allocation(new_count) <= self.max_bytes:
                admitted[index], byte_count = source, new_count
        if not admitted:
            return
        arrays: list[NDArray[np.generic]] = []
        for source in admitted.values():
            arrays += [np.empty(0, np.uint8) if source in decoded else source.read_pixels(), source.mask_bits]
        tensor, offsets = upload_arrays(arrays, device)
        self._tensors.append(tensor)
        self.used_bytes += _round_allocation(byte_count)
        for position, source in enumerate(admitted.values()):
            pixels, bits = (tensor.data_ptr() + offset for offset in offsets[2 * position : 2 * position + 2])
            if source in decoded:
                self._tensors.append(decoded[source])
                pixels = decoded[source].data_ptr()
            source.device_addresses = pixels, bits
            source.hold_pixels(None)
        self.sources.update(admitted)


def locate_sources(
    job: RenderJob, cache: DeviceCache, decoded: Mapping[Source, torch.Tensor], device: torch.device
) -> SourceLocations:
    """Return the device addresses of the job's sources, after uploading what is needed and not resident."""
    sources = job.sources
    if not job.is_resident():
        cache.admit([sources[index] for index in job.list_painted_sources()], decoded, device)
        # An earlier batch may have admitted a source after this one was planned.
        sources = [cache.sources.get(source.dataset_index, source) for source in sources]  # type: ignore
    table = np.array([(*(source.device_addresses or (0, 0)), *source.size) for source in sources], np.int64)
    pixels = np.array([table[:, 0], table[:, 3], table[:, 2] * table[:, 3]]).T
    mask_bits, is_missing = table[:, 1], table[:, 0] == 0
    if not is_missing.any():
        return SourceLocations(pixels, mask_bits, [])
    regions, origins, targets = [], [], []
    for index, (left, top, right, bottom) in _find_read_regions(job).items():
        if not is_missing[index]:
            continue
        if (tensor := decoded.get(sources[index])) is not None:
            pixels[index, 0] = tensor.data_ptr()
            continue
        region = sources[index].read_pixels()[:, top:bottom, left:right]
        pixels[index, 1:] = region.shape[2], region[0].size
        regions.append(region)
        origins.append((top * region.shape[2] + left) * region.itemsize)
        targets.append(index)
    masked = np.flatnonzero(is_missing).tolist() if len(job.mask_jobs) else []
    tensor, offsets = upload_arrays([*regions, *(sources[index].mask_bits for index in masked)], device)
    addresses = np.array(offsets, np.int64) + tensor.data_ptr()
    pixels[targets, 0] = addresses[: len(targets)] - np.array(origins, np.int64)
    mask_bits[masked] = addresses[len(targets) :]
    return SourceLocations(pixels, mask_bits, [tensor, *decoded.values()])


def _find_read_regions(job: RenderJob) -> dict[int, list[int]]:
    """Return the xyxy region that the filter reads, for each painted source."""
    commands = job.commands
    rows = np.flatnonzero(commands.source >= 0)
    inverses, corners = commands.inverse[rows], np.zeros((len(rows), 4))
    corners[:, 2:] = commands.box[rows, 2:] - commands.box[rows, :2] - 1
    margins = np.hypot(inverses[:, :, 0], inverses[:, :, 1]).clip(1) + 3
    extents = affine.transform_boxes(corners, inverses) + np.concatenate([-margins, margins], 1)
    regions = affine.intersect_boxes(extents, commands.window[rows].astype(np.float64)).astype(np.int64)
    return dict(zip(commands.source[rows].tolist(), regions.tolist(), strict=True))


def _count_bytes(source: Source) -> int:
    return 3 * source.size[0] * source.size[1] + len(source.mask_bits) + 2 * _ALIGNMENT_BYTES


def _round_allocation(byte_count: int) -> int:
    return byte_count + -byte_count % _ALLOCATION_GRANULARITY_BYTES
