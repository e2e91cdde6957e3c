"""The result of `load_image_gt`, computed from a resized sample with compact masks."""

import random
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.adapters.matterport.protocols import Array, Augmenter, Config, Dataset, ImageId
from fastload.adapters.matterport.recognition import get_original_function, read_mask_augmenters
from fastload.adapters.matterport.stages import Resized, build_mini_masks, extract_patches
from fastload.core.masks import InstanceMasks

__all__ = ["GroundTruth", "build_ground_truth"]


class GroundTruth(NamedTuple):
    image: Array
    image_meta: NDArray[np.float64]
    class_ids: Array
    boxes: NDArray[np.int32]
    masks: Array


def build_ground_truth(
    model: ModuleType,
    dataset: Dataset,
    config: Config,
    image_id: ImageId,
    sample: Resized,
    may_flip: bool,
    augmentation: Augmenter | None,
    mini_shape: tuple[int, ...],
) -> GroundTruth:
    """Crop and augment `sample`. This draws the same random numbers as the original, in the same order."""
    image, masks, foreground, dense = sample.image, sample.masks, sample.foreground, None
    if config.IMAGE_RESIZE_MODE == "crop":
        side = config.IMAGE_MIN_DIM
        top, left = (random.randint(0, length - side) for length in image.shape[:2])
        image, masks = image[top : top + side, left : left + side].copy(), masks.crop(top, left, side, side)
    if may_flip and random.randint(0, 1):
        image, masks = image[:, ::-1], masks.flip()
    if augmentation:
        class_names = read_mask_augmenters(get_original_function(model, "load_image_gt"))
        dense = _expand_instances_last(masks, foreground.astype(np.uint8))
        image, dense = _apply_augmentation(augmentation, image, dense, class_names)
        patches, foreground = extract_patches(dense), np.True_
    else:
        patches = list(masks.patches())
    is_kept = np.array([pixels.size > 0 for _, _, pixels in patches])
    patches = [(top, left, pixels) for top, left, pixels in patches if pixels.size]
    corners = [(top, left, top + pixels.shape[0], left + pixels.shape[1]) for top, left, pixels in patches]
    output_masks: Array
    if sample.mini_masks is not None:
        output_masks = sample.mini_masks
    elif mini_shape:
        output_masks = build_mini_masks(patches, foreground, mini_shape, model.utils.minimize_mask)
    elif dense is None:
        output_masks = _expand_instances_last(masks[is_kept], foreground)
    else:
        output_masks = dense.compress(is_kept, axis=2) != 0
    active_classes = np.zeros(dataset.num_classes, np.int32)
    active_classes[dataset.source_class_ids[dataset.image_info[image_id]["source"]]] = 1
    image_meta = model.compose_image_meta(
        image_id, sample.original_shape, image.shape, sample.window, sample.scale, active_classes
    )
    boxes = np.array(corners, np.int32).reshape(-1, 4)
    return GroundTruth(image, image_meta, sample.class_ids[is_kept], boxes, output_masks)


def _expand_instances_last(masks: InstanceMasks, foreground: np.generic) -> Array:
    """Return an array of shape (height, width, instances) in which mask pixels equal `foreground`."""
    dense: Array = np.zeros((*masks.size, len(masks)), foreground.dtype)
    for index, (top, left, pixels) in enumerate(masks.patches()):
        region = dense[top : top + pixels.shape[0], left : left + pixels.shape[1], index]
        region[...] = pixels if foreground == 1 else np.multiply(pixels, foreground)
    return dense


def _apply_augmentation(
    augmentation: Augmenter, image: Array, masks: Array, mask_augmenters: list[str]
) -> tuple[Array, Array]:
    import imgaug

    deterministic = augmentation.to_deterministic()
    hooks = imgaug.HooksImages(
        activator=lambda images, augmenter, parents, default: type(augmenter).__name__ in mask_augmenters
    )
    new_image, new_masks = deterministic.augment_image(image), deterministic.augment_image(masks, hooks=hooks)
    if (new_image.shape, new_masks.shape) != (image.shape, masks.shape):
        raise AssertionError(
            f"the augmentation must keep the shapes {image.shape} and {masks.shape} of the image and its "
            f"masks, but returned {new_image.shape} and {new_masks.shape}"
        )
    return new_image, new_masks
