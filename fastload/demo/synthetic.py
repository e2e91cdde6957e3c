"""A generated dataset in COCO's format, with about COCO's image sizes, file sizes and instance counts."""

import json
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

__all__ = ["write_dataset"]

_SIZES = ((480, 640), (427, 640), (640, 480), (375, 500))
_CLASSES = {"leaf": (70, 150, 60), "stone": (130, 130, 145), "petal": (215, 90, 130)}


def write_dataset(directory: Path, count: int, seed: int = 0) -> Path:
    """Write `images/` and `instances.json`, and return the path of the latter."""
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id in range(1, count + 1):
        height, width = _SIZES[rng.integers(len(_SIZES))]
        pixels = 120 + _generate_texture(rng, height, width, grain_size=160, amplitude=45)
        for _ in range(rng.integers(1, 15)):
            outline, category = _generate_outline(rng, height, width), int(rng.integers(len(_CLASSES)))
            colour = rng.normal(list(_CLASSES.values())[category], 15).tolist()
            cv2.fillPoly(pixels, [outline.round().astype(np.int32)], colour)
            corner = outline.min(axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category + 1,
                    "bbox": [*corner, *(outline.max(axis=0) - corner)],
                    "area": cv2.contourArea(outline.astype(np.float32)),
                    "segmentation": [outline.ravel().tolist()],
                    "iscrowd": 0,
                }
            )
        pixels += _generate_texture(rng, height, width, grain_size=20, amplitude=12)
        pixels += _generate_texture(rng, height, width, grain_size=2, amplitude=7)
        name = f"{image_id:06}.jpg"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / "images" / name, quality=92)
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(_CLASSES, 1)]
    path = directory / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def _generate_texture(
    rng: np.random.Generator, height: int, width: int, grain_size: int, amplitude: float
) -> NDArray[np.float32]:
    noise = amplitude * rng.standard_normal(
        (height // grain_size + 2, width // grain_size + 2, 3), np.float32
    )
    return np.asarray(cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC), np.float32)


def _generate_outline(rng: np.random.Generator, height: int, width: int) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    lobes = 1 + 0.25 * np.sin(rng.integers(2, 6) * angles + rng.uniform(0, np.pi))
    radii = np.exp(rng.uniform(np.log(10), np.log(150))) * lobes
    points = (
        rng.uniform(0.1, 0.9, 2) * (width, height) + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    )
    return np.asarray(points.clip(0, (width, height)).round(2))
