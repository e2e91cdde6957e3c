"""Renders a job on a device, with one launch for its images and one for its masks. Nothing is read back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.augmentation import affine
from fastload.augmentation.affine import Integers
from fastload.augmentation.rendering import triton_kernels
from fastload.augmentation.rendering.cpu_masks import SampleMasks
from fastload.augmentation.rendering.cpu_renderer import RenderedBatch
from fastload.augmentation.rendering.device_sources import DeviceCache, locate_sources, upload_arrays
from fastload.augmentation.rendering.mask_jobs import OFFSET
from fastload.augmentation.rendering.render_job import RenderJob
from fastload.augmentation.sources import Source
from fastload.core.masks import InstanceMasks

__all__ = ["render_on_device"]

_IMAGE_TILE, _MASK_TILE = (8, 32), (16, 64)
_UNBOUNDED = np.array([-1, -1, 1, 1]) << 62


def render_on_device(
    job: RenderJob, device: torch.device, cache: DeviceCache, decoded: Mapping[Source, torch.Tensor]
) -> RenderedBatch:
    """Queue the work on the current stream. `decoded` has the pixels of sources that are on the device."""
    locations = locate_sources(job, cache, decoded, device)
    has_float_sources = any(source.is_float for source in job.sources)
    image_groups = [np.flatnonzero(job.plan.is_float == flag) for flag in set(job.plan.is_float.tolist())]
    starts = np.array(job.commands.starts)
    image_outputs = [
        _build_outputs(job.canvas_sizes[group], 3, starts[group], starts[group + 1]) for group in image_groups
    ]
    mask_jobs, mask_outputs = _build_mask_tables(job, locations.mask_bits)
    arrays: list[NDArray[np.generic]] = [
        *_pack_commands(job, locations.pixels, has_float_sources),
        mask_jobs,
        mask_outputs,
        *image_outputs,
    ]
    memory, offsets = upload_arrays(arrays, device)
    commands, command_floats, device_mask_jobs, device_mask_outputs, *device_image_outputs = [
        memory[offset : offset + array.nbytes].view(
            torch.float32 if array.dtype == np.float32 else torch.int64
        )
        for array, offset in zip(arrays, offsets, strict=True)
    ]
    images: dict[int, torch.Tensor] = {}
    for group, outputs, device_outputs in zip(image_groups, image_outputs, device_image_outputs, strict=True):
        sizes, tile_count = outputs[:, :2], _count_tiles(outputs, _IMAGE_TILE)
        dtype = torch.float32 if job.plan.is_float[group[0]] else torch.uint8
        pixels = torch.empty(3 * int(sizes.prod(1).sum()), dtype=dtype, device=device)
        triton_kernels.render_images[(len(group) * tile_count,)](
            device_outputs, commands, command_floats, pixels, tile_count, has_float_sources, *_IMAGE_TILE
        )
        if not job.layout.is_stacked:
            shapes = [(3, height, width) for height, width in sizes.tolist()]
            images.update(zip(group.tolist(), _split_storage(pixels, shapes), strict=True))
    dtype = torch.int32 if job.layout.mask_format == "index" and job.index_dtype != np.uint8 else torch.uint8
    mask_pixels = torch.empty(int(mask_outputs[:, :2].prod(1).sum()), dtype=dtype, device=device)
    if len(mask_outputs):
        tile_count = _count_tiles(mask_outputs, _MASK_TILE)
        triton_kernels.render_masks[(len(mask_outputs) * tile_count,)](
            device_mask_outputs, device_mask_jobs, mask_pixels, tile_count, *_MASK_TILE
        )
    has_indices = job.layout.mask_format == "index" and any(job.has_masks)
    return RenderedBatch(
        pixels.view(len(job), 3, *job.canvas_sizes[0].tolist())
        if job.layout.is_stacked
        else [images[sample] for sample in range(len(job))],
        _collect_masks(job, mask_pixels),
        mask_pixels.view(len(job), *job.mask_sizes[0].tolist()) if has_indices else None,
    )


def _pack_commands(
    job: RenderJob, pixel_locations: Integers, has_float_sources: bool
) -> tuple[Integers, NDArray[np.float32]]:
    """Return the two tables whose columns `triton_kernels` lists."""
    commands = job.commands
    # The box of an axis-aligned command is its whole region.
    bounds = np.where(
        commands.is_rotated[:, None], affine.convert_to_fixed_point(commands.bounds), _UNBOUNDED
    )
    is_float = np.zeros(len(bounds), bool)
    if has_float_sources:
        is_float = np.array([source.is_float for source in job.sources])[commands.source]
    integers = np.column_stack(
        [
            *(commands.kind, commands.buffer, commands.box),
            *(affine.convert_to_fixed_point(commands.inverse.reshape(-1, 6)), bounds, commands.window),
            *(commands.is_rotated, pixel_locations[commands.source], is_float),
        ]
    )
    radii = np.hypot(commands.inverse[:, :, 0], commands.inverse[:, :, 1]).clip(1)
    return integers, np.column_stack([commands.parameters, radii]).astype(np.float32)


def _build_mask_tables(job: RenderJob, bit_addresses: Integers) -> tuple[Integers, Integers]:
    """Return the jobs, and the output planes: one per sample for index masks, and else one per instance."""
    jobs, samples = job.mask_jobs.copy(), job.instances.sample
    if job.layout.mask_format == "compact" or not any(job.has_masks):
        return jobs[:0], np.empty((0, 5), np.int64)
    jobs[:, OFFSET] += bit_addresses[job.instances.source]
    if job.layout.mask_format == "index":
        starts = np.array(job.instance_starts)
        return jobs, _build_outputs(job.mask_sizes, 1, starts[:-1], starts[1:])
    rows = np.flatnonzero(np.array(job.has_masks)[samples])
    return jobs, _build_outputs(job.mask_sizes[samples[rows]], 1, rows, rows + 1)


def _build_outputs(sizes: Integers, channel_count: int, starts: Integers, stops: Integers) -> Integers:
    element_counts = channel_count * sizes[:, 0] * sizes[:, 1]
    return np.column_stack([sizes, element_counts.cumsum() - element_counts, starts, stops])


def _count_tiles(outputs: Integers, tile_size: tuple[int, int]) -> int:
    """Return the number of tiles of the output that has the most."""
    counts = -(-outputs[:, :2] // np.array(tile_size))
    return int((counts[:, 0] * counts[:, 1]).max())


def _collect_masks(job: RenderJob, pixels: torch.Tensor) -> list[torch.Tensor | InstanceMasks | None]:
    samples = [sample for sample, flag in enumerate(job.has_masks) if flag]
    masks: dict[int, torch.Tensor | InstanceMasks] = {}
    if job.layout.mask_format == "compact":
        masks.update({sample: SampleMasks(job, sample).compact() for sample in samples})
    elif job.layout.mask_format == "dense":
        counts, sizes = np.diff(job.instance_starts).tolist(), job.mask_sizes.tolist()
        shapes = [(counts[sample], *sizes[sample]) for sample in samples]
        masks.update(zip(samples, _split_storage(pixels, shapes), strict=True))
    return [masks.get(sample) for sample in range(len(job))]


def _split_storage(flat: torch.Tensor, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """`data` gives each part its own version counter, so editing one spoils no backward pass of another."""
    parts = flat.split([count * height * width for count, height, width in shapes]) if shapes else []
    return [part.view(shape).data for part, shape in zip(parts, shapes, strict=True)]
