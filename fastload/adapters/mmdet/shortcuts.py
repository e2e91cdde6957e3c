"""Faster equivalents of three pipeline steps.

Each is used only while `recognition` finds no edit to the code that it replaces.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from pycocotools import mask as coco_mask

from fastload.adapters.mmdet.framework import IS_VERSION_2, BitmapMasks, LoadAnnotations, Results, Transform
from fastload.adapters.mmdet.masks import to_bitmap_masks
from fastload.adapters.mmdet.recognition import Edits, find_mask_edits, find_step_edits
from fastload.adapters.mmdet.steps import get_qualified_name
from fastload.core.masks import InstanceMasks, Patch
from fastload.readers.coco_masks import decode_rle_patch
from fastload.transfer.transport import allocate_outgoing_array

__all__ = ["find_edits", "run_step"]

_LEVELS = np.arange(256)[:, None, None]


def run_step(step: Transform, results: Results) -> Results | None:
    """Return the result of `step(results)`, with any bitmap masks that it loads in compact form."""
    shortcut = _SHORTCUTS.get(get_qualified_name(type(step)))
    if shortcut and not find_step_edits(step):
        return shortcut(step, results)
    output = step(results)
    if output and isinstance(step, LoadAnnotations) and _is_convertible(output.get("gt_masks")):
        output["gt_masks"] = to_bitmap_masks(InstanceMasks.from_numpy(output["gt_masks"].masks))
    return output


def find_edits(step: Transform) -> dict[str, Edits]:
    """Return the faster equivalents that are switched off for `step`, by the name of the replaced class."""
    # A subclass may create masks whatever `with_mask` is.
    loads_masks = (
        vars(step)["with_mask"] if type(step) is LoadAnnotations else isinstance(step, LoadAnnotations)
    )
    edits = {"BitmapMasks": find_mask_edits()} if loads_masks else {}
    if get_qualified_name(type(step)) in _SHORTCUTS:
        edits[type(step).__name__] = find_step_edits(step)
    return {class_name: class_edits for class_name, class_edits in edits.items() if class_edits}


def _is_convertible(dense: Any) -> bool:
    """Return whether `CompactMasks` can represent `dense` without loss."""
    if type(dense) is not BitmapMasks or vars(dense).keys() != {"masks", "height", "width"}:
        return False
    is_binary = dense.masks.dtype == np.uint8 and dense.masks.size and dense.masks.max() <= 1
    return bool(is_binary) and not find_mask_edits()


def _load_annotations(step: LoadAnnotations, results: Results) -> Any:
    if step.with_mask and step.poly2mask:
        original, step = step, copy.copy(step)
        step._load_masks = partial(_load_masks, original)
    return step(results)


def _load_masks(step: LoadAnnotations, results: Results) -> Results:
    if IS_VERSION_2:
        size = results["img_info"]["height"], results["img_info"]["width"]
        shapes = results["ann_info"]["masks"]
    else:
        size, shapes = results["ori_shape"], step._process_masks(results)
    try:
        patches = (_rasterize_mask(shape, *size) for shape in shapes)
        results["gt_masks"] = to_bitmap_masks(InstanceMasks.from_patches(patches, size))
    except (TypeError, ValueError):  # mmdet's code handles invalid masks, such as an RLE of another size.
        step._load_masks(results)
        return results
    if IS_VERSION_2:
        results["mask_fields"].append("gt_masks")
    return results


def _rasterize_mask(shape: Any, height: int, width: int) -> Patch:
    if isinstance(shape, list):
        shape = coco_mask.merge(coco_mask.frPyObjects(shape, height, width))
    return decode_rle_patch(shape["counts"], tuple(shape["size"]), (height, width))


def _pack_inputs(step: Any, results: Results) -> Any:
    """Split the channels with OpenCV, directly into the shared memory that the training process reads."""
    image = results.get("img")
    is_supported = (
        type(image) is np.ndarray and image.shape[2:] == (3,) and image.dtype in (np.uint8, np.float32)
    )
    if image is None or not (is_supported and image.size) or "img" in step.meta_keys:
        return step(results)
    packed = step({key: value for key, value in results.items() if key != "img"})
    planes = allocate_outgoing_array((3, *image.shape[:2]), image.dtype)
    if image.strides[1] < 0:  # OpenCV would make NumPy copy a flipped view, which is many times slower.
        image = cv2.flip(image[:, ::-1], 1)
    cv2.split(image, list(planes))
    return {"inputs": torch.from_numpy(planes), **packed}


def _shift_hsv(step: Any, results: Results) -> Any:
    """Apply the HSV gains through a lookup table, instead of by arithmetic on every pixel."""
    image = results["img"]
    if image.dtype != np.uint8 or not (image.flags.c_contiguous and image.flags.writeable):
        return step(results)
    shifted = _LEVELS + step._get_hsv_gains()
    table = np.where([True, False, False], shifted % 180, shifted.clip(0, 255)).astype(np.uint8)
    cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), table), cv2.COLOR_HSV2BGR, image)
    return results


_SHORTCUTS: dict[str, Callable[[Any, Results], Results | None]] = {
    get_qualified_name(LoadAnnotations): _load_annotations,
    "mmdet.datasets.transforms.formatting.PackDetInputs": _pack_inputs,
    "mmdet.datasets.transforms.transforms.YOLOXHSVRandomAug": _shift_hsv,
}
