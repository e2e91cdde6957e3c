"""Executes the mask jobs of one output image on the CPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastload.augmentation.affine import TIE_EPSILON, Integers, find_covered_pixels
from fastload.augmentation.rendering.kernel_selection import Bytes, load_kernels
from fastload.augmentation.rendering.mask_jobs import BOX, OFFSET, PLANE
from fastload.augmentation.rendering.render_job import RenderJob
from fastload.core.index_maps import IndexMap, pad_map
from fastload.core.mask_windows import Region
from fastload.core.masks import InstanceMasks, Patch

__all__ = ["SampleMasks"]


class SampleMasks:
    """The masks of one sample of a job. `MaskPool` can expand them as it does `InstanceMasks`."""

    def __init__(self, job: RenderJob, sample: int) -> None:
        self._job, self._rows = job, job.get_instance_range(sample)
        self._bits, offsets = job.sources.concatenate_mask_bits()
        self._sources = job.instances.source[self._rows]
        self._jobs = job.mask_jobs[self._rows].copy()
        self._jobs[:, OFFSET] += offsets[self._sources]
        height, width = job.mask_sizes[sample].tolist()
        self.shape = len(self._jobs), height, width

    def draw(self, zeros: NDArray[np.uint8]) -> list[Region]:
        """Write the masks into an (N, H, W) array of zeros, and return the regions that were written."""
        kernels = load_kernels()
        if not kernels.IS_COMPILED and (masks := self._map_rows_and_columns()) is not None:
            return masks.draw(zeros)
        kernels.draw_masks(self._bits, self._jobs, zeros)
        boxes = enumerate(self._jobs[:, BOX].tolist())
        return [(zeros[index, top:bottom, left:right], ...) for index, (left, top, right, bottom) in boxes]

    def to_numpy(self, out: NDArray[np.uint8]) -> NDArray[np.uint8]:
        out.fill(0)
        self.draw(out)
        return out

    def draw_indices(self, output: NDArray[np.uint8 | np.int32]) -> None:
        """Write the position of each instance, counted from 1, into the (H, W) array `output`."""
        output.fill(0)
        load_kernels().draw_masks(self._bits, self._jobs, output[None])

    def compact(self) -> InstanceMasks:
        masks = self._map_rows_and_columns()
        return InstanceMasks.from_patches(self._draw_patches(), self.shape[1:]) if masks is None else masks

    def _draw_patches(self) -> Iterator[Patch]:
        for job in self._jobs:
            left, top, right, bottom = job[BOX].tolist()
            pixels: Bytes = np.zeros((1, bottom - top, right - left), np.uint8)
            moved_job: Integers = job.copy()
            moved_job[PLANE], moved_job[BOX] = 0, (0, 0, right - left, bottom - top)
            load_kernels().draw_masks(self._bits, moved_job[None], pixels)
            yield top, left, pixels[0]

    def _map_rows_and_columns(self) -> InstanceMasks | None:
        """Return the masks as a view of their source's, if they have one source and are not rotated."""
        if not len(self._sources) or (self._sources != self._sources[0]).any():
            return None
        job, stride = self._job, self._job.layout.mask_stride
        (layer,) = np.flatnonzero(job.plan.operations.source == self._sources[0])
        (x_scale, x_skew, x_offset), (y_skew, y_scale, y_offset) = job.plan.operations.matrix[layer].tolist()
        left, top, right, bottom = job.plan.operations.clip[layer].tolist()
        if x_skew or y_skew:
            return None
        rows = _build_index_map(
            y_scale / stride, y_offset / stride, top / stride, bottom / stride, self.shape[1]
        )
        columns = _build_index_map(
            x_scale / stride, x_offset / stride, left / stride, right / stride, self.shape[2]
        )
        table = job.instances.mask_table[self._rows].copy()
        return InstanceMasks(job.sources[self._sources[0]].mask_bits, table, rows, columns)


def _build_index_map(scale: float, offset: float, low: float, high: float, length: int) -> IndexMap:
    """Return the source index of each output pixel, where the source covers [`low`, `high`) of the output."""
    start, stop = find_covered_pixels(np.array([low, high])).tolist()
    indices = np.floor((np.arange(start, stop) + (0.5 - offset)) / scale + TIE_EPSILON).astype(np.intp)
    return pad_map(indices, start, length - stop)
