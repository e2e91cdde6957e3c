"""Checks the samples that users' datasets and functions return."""

import numpy as np

from fastload.core.masks import InstanceMasks
from fastload.core.sample import Sample

__all__ = ["validate_sample"]


def validate_sample(sample: object, origin: str) -> Sample:
    """Return `sample` with the standard dtypes and with label arrays of its own. Errors name `origin`."""
    if not isinstance(sample, Sample):
        raise TypeError(f"{origin} must give a fastload.Sample, but gave {type(sample).__name__}")
    image = np.asarray(sample.image)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ValueError(f"{origin} gave an image of shape {image.shape}, not (H, W, 3)")
    if image.dtype not in (np.uint8, np.float32):
        raise ValueError(
            f"{origin} gave a {image.dtype} image; convert it to uint8, or to float32 from 0 to 1"
        )
    result = sample.with_image(image)
    result.boxes = np.array(sample.boxes, np.float32).reshape(len(sample.boxes), 4)
    result.labels = np.array(sample.labels, np.int64)
    result.category_ids = np.array(sample.category_ids)
    result.iscrowd = np.array(sample.iscrowd, bool)
    counts = {name: len(getattr(result, name)) for name in ("boxes", "labels", "category_ids", "iscrowd")}
    if result.masks is not None:
        if not isinstance(result.masks, InstanceMasks):
            result.masks = InstanceMasks.from_numpy(result.masks)
        if result.masks.size != image.shape[:2]:
            raise ValueError(
                f"{origin} gave an image of size {image.shape[:2]} with masks of size {result.masks.size}; "
                "change the masks and boxes along with the image"
            )
        counts["masks"] = len(result.masks)
    if result.keypoints is not None:
        result.keypoints = np.array(result.keypoints, np.float32)
        if result.keypoints.ndim != 3 or result.keypoints.shape[2] != 3:
            raise ValueError(f"{origin} gave keypoints of shape {result.keypoints.shape}, not (N, K, 3)")
        counts["keypoints"] = len(result.keypoints)
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"{origin} gave different numbers of instances, {counts}; drop them with sample.keep()"
        )
    return result
