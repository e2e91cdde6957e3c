"""Estimates of the GPU memory needed to match the most crowded images to anchors."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastload.system.resources import format_bytes
from fastload.torch_utils.instance_counts import count_max_instances

__all__ = [
    "AnchorMemoryEstimate",
    "count_dataset_instances",
    "estimate_anchor_memory",
    "estimate_matching_bytes",
]

_BYTES_PER_PAIR = 37  # The IoU of boxes and anchors holds nine float32 values per pair at once.
_RETINANET_ANCHORS, _RPN_ANCHORS = 201_600, 268_569  # The anchor counts at 800 x 1344.
_DEFAULT_ALLOWED_BYTES = 2_000_000_000
_MAX_SAMPLES_WITHOUT_BOXES, _LOADING_TIME_LIMIT_SECONDS = 50, 10


@dataclass(frozen=True)
class AnchorMemoryEstimate:
    images_checked: int
    most_crowded: dict[int, int]
    """The instance counts of the three most crowded images, by index."""
    retinanet_bytes: int
    rpn_bytes: int
    threshold: int
    images_over_threshold: int
    allowed_bytes: int

    def __str__(self) -> str:
        largest_counts = ", ".join(f"{count:,} (index {index})" for index, count in self.most_crowded.items())
        return (
            f"Of {self.images_checked:,} images, the most crowded have {largest_counts} instances. "
            "Matching the "
            f"first to anchors at 800 x 1344 takes {format_bytes(self.retinanet_bytes)} on the GPU for "
            f"RetinaNet, and {format_bytes(self.rpn_bytes)} for an RPN. In mmdet, "
            f"gpu_assign_thr={self.threshold} keeps that under {format_bytes(self.allowed_bytes)}, by "
            f"matching {self.images_over_threshold:,} images on the CPU."
        )


def estimate_matching_bytes(instances: int) -> int:
    """Return the peak bytes that matching `instances` boxes to an RPN's anchors takes."""
    return _BYTES_PER_PAIR * _RPN_ANCHORS * instances


def estimate_anchor_memory(
    counts: dict[int, int], allowed_bytes: int = _DEFAULT_ALLOWED_BYTES
) -> AnchorMemoryEstimate | None:
    """Estimate from `counts`, the instance count by index. Return None if all fit `allowed_bytes`."""
    threshold = max(1, allowed_bytes // estimate_matching_bytes(1) // 10 * 10)
    crowded_indices = sorted(
        (index for index in counts if counts[index] > threshold), key=lambda index: -counts[index]
    )
    if not crowded_indices:
        return None
    bytes_per_anchor = _BYTES_PER_PAIR * counts[crowded_indices[0]]
    largest_counts = {index: counts[index] for index in crowded_indices[:3]}
    return AnchorMemoryEstimate(
        len(counts),
        largest_counts,
        bytes_per_anchor * _RETINANET_ANCHORS,
        bytes_per_anchor * _RPN_ANCHORS,
        threshold,
        len(crowded_indices),
        allowed_bytes,
    )


def count_dataset_instances(dataset: Any) -> dict[int, int]:
    """Return the instance count by index, from annotations alone if `dataset` exposes them.

    Otherwise, load random samples for at most `_LOADING_TIME_LIMIT_SECONDS`.
    """
    ids = getattr(dataset, "ids", None)
    if ids is not None and hasattr(getattr(dataset, "coco", None), "imgToAnns"):
        return {index: len(dataset.coco.imgToAnns.get(image_id, ())) for index, image_id in enumerate(ids)}
    for name in ("annotations", "get_data_info", "get_ann_info"):
        if callable(read := getattr(dataset, name, None)):
            with suppress(Exception):  # An unrelated method may have the same name.
                return {index: count_max_instances(read(index)) for index in range(len(dataset))}
    counts, max_count, deadline = {}, 0, time.monotonic() + _LOADING_TIME_LIMIT_SECONDS
    for index in np.random.default_rng(0).permutation(len(dataset)).tolist():
        with suppress(Exception):  # One corrupt sample must not abort the profile.
            counts[index] = count_max_instances(dataset[index])
            max_count = max(max_count, counts[index])
        if time.monotonic() > deadline or (len(counts) >= _MAX_SAMPLES_WITHOUT_BOXES and not max_count):
            break
    return counts
