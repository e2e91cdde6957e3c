"""Decides, once for each device, whether the Triton renderer works there."""

import logging
from functools import cache

import numpy as np
import torch

from fastload.augmentation import affine
from fastload.augmentation.plan import Plan
from fastload.augmentation.rendering.cpu_renderer import CpuRendering
from fastload.augmentation.rendering.device_sources import DeviceCache
from fastload.augmentation.rendering.render_job import OutputLayout, RenderJob
from fastload.augmentation.sources import Source, SourceList
from fastload.augmentation.tables import FIT_TO_MASK, HSV
from fastload.core.masks import InstanceMasks
from fastload.core.sample import Sample
from fastload.memory.buffer_pool import BufferPool
from fastload.memory.mask_pool import MaskPool

__all__ = ["can_render_on"]

_log = logging.getLogger("fastload")
_MAX_DIFFERENCE_LEVELS = 4  # Two for resampling, which the colour operation may amplify.


@cache
def can_render_on(device: torch.device) -> bool:
    """Compare two generated samples with the CPU's rendering, and log the reason if that fails."""
    try:
        problem = _compare_with_cpu(device)
    except Exception as error:  # Triton raises many types, also when it lacks a C compiler.
        problem = f"{type(error).__name__}: {str(error).strip()[-300:]}"
    if problem:
        _log.warning("fastload: rendering on the CPU, since Triton does not work on %s (%s)", device, problem)
    return not problem


def _compare_with_cpu(device: torch.device) -> str | None:
    from fastload.augmentation.rendering.triton_renderer import render_on_device

    pool = BufferPool()
    job = RenderJob(_build_test_plan(pool), OutputLayout(is_stacked=True, mask_format="dense"))
    rendering = CpuRendering(job, pool, MaskPool(pool))
    rendering.render(range(len(job)))
    expected, actual = rendering.collect(), render_on_device(job, device, DeviceCache(0), {})
    difference = int(
        (torch.as_tensor(actual.images).cpu().int() - torch.as_tensor(expected.images)).abs().max()
    )
    if difference > _MAX_DIFFERENCE_LEVELS:
        return f"pixels differ from the CPU's by {difference} levels"
    for actual_masks, expected_masks in zip(actual.masks, expected.masks, strict=True):
        if not np.array_equal(torch.as_tensor(actual_masks).cpu(), torch.as_tensor(expected_masks)):
            return "masks differ from the CPU's"
    return None


def _build_test_plan(pool: BufferPool) -> Plan:
    """One sample shrinks, and the other rotates."""
    rows, columns = np.mgrid[:24, :32]
    masks = InstanceMasks.from_numpy([(rows - 12) ** 2 + (columns - 14) ** 2 < 90])
    sample = Sample(
        image=np.dstack([rows * 10, columns * 8, (rows + columns) * 4]).astype(np.uint8),
        boxes=masks.boxes(),
        labels=np.ones(1, np.int64),
        category_ids=np.ones(1, np.int64),
        iscrowd=np.zeros(1, bool),
        masks=masks,
        image_id=0,
        file_name="",
    )
    plan = Plan.from_sources([Source.from_sample(sample, pool) for _ in range(2)], SourceList())
    matrices = affine.build_matrices(2, 0.73, 2.3)
    matrices[1, :, :2] = [[1.13, 0.31], [-0.29, 1.07]]
    plan.transform(matrices, plan.sizes)
    plan.clip_to_canvas(FIT_TO_MASK)
    plan.fill_background([114, 114, 114])
    plan.append_operation(HSV, [0.1, 0.8, 0, 0.9, 0])
    return plan
