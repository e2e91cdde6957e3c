"""Recipes against torchvision's references, DETR and RT-DETR, each composed from v2 transforms."""

from functools import partial

import pytest
import torch
from PIL import Image
from recipe_distributions import (
    IMAGENET_MEAN,
    SAMPLES_WITHOUT_MASKS,
    SIZE,
    check_recipe,
    collect_upstream_statistics,
)
from torchvision import tv_tensors
from torchvision.transforms import v2

from fastload import transforms as T

# Upstream's lengths, for a shorter side of 96 instead of 800.
SHORTER_SIDES, MAX_SIDE = [58, 61, 65, 69, 73, 77, 81, 84, 88, 92, 96], 160
DETR_SIDES, DETR_CROP_RANGE = [48, 60, 72], (46, 72)


def crop_and_pad(image, target):
    """The references' fixed-size crop, which uses one random number for the offsets along both axes."""
    height, width = min(image.height, SIZE), min(image.width, SIZE)
    top, left = (torch.rand(1) * torch.tensor([image.height - height, image.width - width])).int().tolist()
    image, boxes = (v2.functional.crop(item, top, left, height, width) for item in (image, target["boxes"]))
    return v2.Pad([0, 0, SIZE - width, SIZE - height], IMAGENET_MEAN)(image, {"boxes": boxes})


def crop_random_size(image, target):
    low, high = DETR_CROP_RANGE
    size = [torch.randint(low, min(length, high) + 1, ()).item() for length in (image.height, image.width)]
    return v2.RandomCrop(size)(image, target)


def drop_empty_boxes(image, target):
    boxes = target["boxes"]
    return image, {"boxes": tv_tensors.wrap(boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)], like=boxes)}


def build_upstream_steps(name):
    flip, square_resize = v2.RandomHorizontalFlip(), v2.Resize((SIZE, SIZE))
    distort, sanitize = v2.RandomPhotometricDistort(), v2.SanitizeBoundingBoxes(labels_getter=None)
    multiscale = v2.RandomShortestSize(SHORTER_SIDES, MAX_SIDE)
    cropping = v2.Compose([v2.RandomShortestSize(DETR_SIDES), crop_random_size, drop_empty_boxes, multiscale])
    optional_crop = v2.RandomApply([v2.RandomIoUCrop()], 0.8)
    return {
        "mask-rcnn": [v2.Resize(SIZE, max_size=MAX_SIDE), flip],
        "multiscale": [multiscale, flip],
        "lsj": [v2.ScaleJitter((SIZE, SIZE)), crop_and_pad, drop_empty_boxes, flip],
        "detr": [flip, v2.RandomChoice([multiscale, cropping])],
        "ssd": [distort, v2.RandomZoomOut(IMAGENET_MEAN), v2.RandomIoUCrop(), flip, sanitize, square_resize],
        "rt-detr": [distort, v2.RandomZoomOut(), optional_crop, sanitize, flip, square_resize, sanitize],
    }[name]


def load_upstream_output(transform, index):
    sample = SAMPLES_WITHOUT_MASKS[index]
    boxes = tv_tensors.BoundingBoxes(sample.boxes.copy(), format="XYXY", canvas_size=sample.image.shape[:2])
    image, target = transform(Image.fromarray(sample.image), {"boxes": boxes})
    return image, target["boxes"].numpy()


MUTATIONS = {
    "mask-rcnn": [(T.RandomFlip, {"p": 0.2}, "box centre x")],
    "multiscale": [(T.Resize, {"size": SHORTER_SIDES[3:]}, "image height")],
    "lsj": [(T.ScaleJitter, {"scale_range": (0.5, 2.0)}, "padding fraction")],
    "detr": [(T.RandomSizeCrop, {"min_size": (24, 46), "max_size": (46, 72)}, "image width")],
    "ssd": [(T.ZoomOut, {"side_range": (1, 2)}, "square root of box area")],
    "rt-detr": [(T.PhotometricDistort, {"p": 0.1}, "mean blue")],
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_recipe_matches_the_torchvision_pipeline(name):
    transform = v2.Compose(build_upstream_steps(name))
    expected = collect_upstream_statistics(partial(load_upstream_output, transform))
    build_steps = partial(T.build_recipe, name, SIZE, multiscale=False if name == "rt-detr" else None)
    check_recipe(build_steps, SAMPLES_WITHOUT_MASKS, expected, MUTATIONS[name])
