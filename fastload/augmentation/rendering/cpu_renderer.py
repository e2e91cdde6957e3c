"""Renders a job into pooled host memory. Different samples may be rendered on different threads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastload.augmentation.rendering.cpu_images import render_image
from fastload.augmentation.rendering.cpu_masks import SampleMasks
from fastload.augmentation.rendering.render_job import RenderJob
from fastload.augmentation.sources import Planes
from fastload.core.masks import InstanceMasks
from fastload.core.sample import Sample
from fastload.memory.buffer_pool import BufferPool
from fastload.memory.mask_pool import MaskPool

if TYPE_CHECKING:
    import torch

__all__ = ["CpuRendering", "RenderedBatch", "render_samples"]


class RenderedBatch(NamedTuple):
    images: torch.Tensor | list[torch.Tensor]
    masks: list[torch.Tensor | InstanceMasks | None]
    """The dense or compact masks of each sample."""
    index_masks: torch.Tensor | None = None


class CpuRendering:
    """The output buffers of one job."""

    def __init__(self, job: RenderJob, pool: BufferPool, mask_pool: MaskPool) -> None:
        self.job, self._pool, self._mask_pool = job, pool, mask_pool
        self._images: dict[int, Planes] = {}
        self._masks: dict[int, NDArray[np.uint8] | InstanceMasks] = {}
        self._stack = self._index_masks = None
        if job.layout.is_stacked:
            self._stack = pool.allocate((len(job), 3, *job.canvas_sizes[0].tolist()), _get_dtype(job, 0))
        if job.layout.mask_format == "index" and any(job.has_masks):
            self._index_masks = pool.allocate((len(job), *job.mask_sizes[0].tolist()), job.index_dtype)

    def render(self, samples: Iterable[int]) -> None:
        job = self.job
        for sample in samples:
            height, width = job.plan.sizes[sample].tolist()
            if self._stack is None:
                image = self._images[sample] = self._pool.allocate(
                    (3, height, width), _get_dtype(job, sample)
                )
            else:
                image = self._stack[sample]
                image[:, height:] = image[:, :height, width:] = 0
            render_image(job.commands, sample, job.sources, image, self._pool)
            if self._index_masks is not None:
                SampleMasks(job, sample).draw_indices(self._index_masks[sample])
            elif job.has_masks[sample]:
                masks = SampleMasks(job, sample)
                is_dense = job.layout.mask_format == "dense"
                self._masks[sample] = self._mask_pool.expand(masks) if is_dense else masks.compact()

    def collect(self) -> RenderedBatch:
        import torch

        samples = range(len(self.job))
        masks = [self._masks.get(sample) for sample in samples]
        return RenderedBatch(
            [torch.from_numpy(self._images[sample]) for sample in samples]
            if self._stack is None
            else torch.from_numpy(self._stack),
            [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in masks],
            None if self._index_masks is None else torch.from_numpy(self._index_masks),
        )


def render_samples(job: RenderJob, pool: BufferPool) -> list[Sample]:
    """Return the samples of a job with the default layout, each with arrays of its own."""
    samples, keypoints, instances = [], job.transform_keypoints(), job.instances
    for index, source in enumerate(job.main_sources):
        size, rows = job.plan.sizes[index].tolist(), job.get_instance_range(index)
        planes = pool.allocate((3, *size), _get_dtype(job, index))
        render_image(job.commands, index, job.sources, planes, pool)
        origins = zip(instances.source[rows].tolist(), instances.row[rows].tolist(), strict=True)
        category_ids = [job.sources[origin].annotations.category_ids[row] for origin, row in origins]
        sample = Sample(
            image=cv2.merge(list(planes), pool.allocate((*size, 3), planes.dtype)),
            boxes=job.boxes[rows].copy(),
            labels=instances.labels[rows].copy(),
            category_ids=np.array(category_ids) if category_ids else source.annotations.category_ids[:0],
            iscrowd=instances.iscrowd[rows].copy(),
            masks=SampleMasks(job, index).compact() if job.has_masks[index] else None,
            image_id=source.annotations.image_id,
            file_name=source.annotations.file_name,
            keypoints=None if keypoints is None else keypoints[rows].copy(),
            keypoint_flip_indices=source.annotations.keypoint_flip_indices,
        )
        samples.append(sample)
    return samples


def _get_dtype(job: RenderJob, sample: int) -> type[np.uint8 | np.float32]:
    return np.float32 if job.plan.is_float[sample] else np.uint8
