"""Small generated samples for the tests of recipes: coloured polygons on a coloured background."""

import cv2
import numpy as np

from fastload import InstanceMasks, Sample

IMAGE_SIZES = [(72, 96), (96, 72), (64, 96), (96, 96), (48, 96), (60, 80), (90, 120)]


def generate_polygons(rng, height, width):
    """Return one to five convex polygons inside the image, each as (x, y) vertices."""
    polygons = []
    for _ in range(rng.integers(1, 6)):
        sides = np.rint(rng.uniform(0.12, 0.6, 2) * (width, height))
        # Most boxes are on the left, so that a wrong flip probability changes the distribution of centres.
        origin = np.floor(rng.random(2) ** (3, 1) * ((width, height) - sides))
        octagon = [(0.2, 0), (0.8, 0), (1, 0.2), (1, 0.8), (0.8, 1), (0.2, 1), (0, 0.8), (0, 0.2)]
        polygons.append(origin + sides * octagon)
    return polygons


def generate_samples(count=48):
    """Return `count` samples, and the polygons of each."""
    rng, samples, all_polygons = np.random.default_rng(0), [], []
    for index in range(count):
        height, width = IMAGE_SIZES[index % len(IMAGE_SIZES)]
        polygons = generate_polygons(rng, height, width)
        # No colour is near grey, so that padding can be told from content.
        colors = rng.uniform((150, 60, 20), (240, 140, 70), (len(polygons) + 1, 3))
        image = np.full((height, width, 3), colors[0], np.uint8)
        masks = np.zeros((len(polygons), height, width), np.uint8)
        for mask, polygon, color in zip(masks, polygons, colors[1:], strict=True):
            corners = np.minimum(np.rint(polygon), polygon.max(0) - 1).astype(np.int32)
            image[cv2.fillConvexPoly(mask, corners, 1) > 0] = color
        boxes = np.array([[*polygon.min(0), *polygon.max(0)] for polygon in polygons], np.float32)
        labels = np.ones(len(boxes), np.int64)
        samples.append(
            Sample(
                image=image,
                boxes=boxes,
                labels=labels,
                category_ids=labels,
                iscrowd=np.zeros(len(boxes), bool),
                masks=InstanceMasks.from_numpy(masks),
                image_id=index,
                file_name=f"{index}.png",
            )
        )
        all_polygons.append(polygons)
    return samples, all_polygons
