"""Samples whose pixels tell which instance they belong to, and random chains of transforms."""

import cv2
import numpy as np
from generated_coco import make_random_masks, make_sample

from fastload import transforms as T

SHAPE_COLORS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)


def make_noise_sample(height, width, count=3, seed=0):
    rng = np.random.default_rng(seed)
    return make_sample(
        rng.integers(0, 256, (height, width, 3), np.uint8), make_random_masks(rng, count, height, width)
    )


def make_shape_sample(rng):
    """Return a black image with an ellipse, a triangle and an L, each in the channel `label - 1`."""
    height, width = rng.integers(60, 140, 2).tolist()
    masks, third = np.zeros((3, height, width), np.uint8), width // 3
    cv2.ellipse(masks[0], (third // 2, height // 2), (third // 2 - 2, height // 3), 0, 0, 360, 1, -1)
    cv2.fillPoly(
        masks[1], [np.array([[third + 2, 4], [2 * third - 2, height // 2], [third + 2, height - 5]])], 1
    )
    masks[2, 8:-4, 2 * third + 2 : 2 * third + 10] = masks[2, -14:-4, 2 * third + 2 : -1] = 1
    return make_sample(masks.transpose(1, 2, 0) * 255, masks)


def draw_geometric_step(rng, low=1, high=48, fill=114):
    def draw_size():
        return rng.integers(low, high, 2).tolist()

    factories = [
        lambda: T.Resize(draw_size()[0], max_size=2 * high, fuse=bool(rng.integers(2))),
        lambda: T.ScaleJitter(draw_size(), (0.6, 1.5), fuse=True),
        lambda: T.ResizeExact(draw_size()),
        lambda: T.RandomBatchResize([draw_size(), draw_size()]),
        lambda: T.Letterbox(draw_size(), fill),
        lambda: T.RandomFlip(0.7, str(rng.choice(["horizontal", "vertical"]))),
        lambda: T.RandomCrop(draw_size(), fit_boxes=True),
        lambda: T.RandomSizeCrop(low, high),
        lambda: T.RandomIoUCrop((0.6, 1)),
        lambda: T.Pad(draw_size(), fill=fill),
        lambda: T.ZoomOut((1, 1.5), fill),
        lambda: T.RandomAffine(draw_size(), scale=(0.6, 1.5), translate=0.2, fill=fill),
        lambda: T.RandomAffine(draw_size(), degrees=180, scale=(0.6, 1.5), shear=10, fill=fill),
        lambda: T.RandomAffine(degrees=10, translate=0.1, center=False, fill=fill),
        lambda: T.Mosaic(draw_size(), fill=fill),
        lambda: T.RandomApply(draw_geometric_step(rng, low, high, fill)),
        lambda: T.RandomChoice([draw_geometric_step(rng, low, high, fill) for _ in range(2)]),
    ]
    return factories[rng.integers(len(factories))]()
