"""Generated datasets, and reference results from Pillow and pycocotools."""

import json
import re
import threading
from importlib.util import find_spec

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image, features
from pycocotools import mask as coco_mask

from fastload import InstanceMasks, Sample
from fastload.cli import main
from fastload.detection.building.build import build_cache

CATEGORIES = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}, {"id": 90, "name": "brush"}]


class CocoSource:
    """Noisy JPEGs with polygons, both kinds of RLE, crowds, and a third image without objects."""

    def __init__(self, directory, count=10):
        self.directory, self.json_path, self.cache = (
            directory,
            directory / "instances.json",
            directory.parent / "cache",
        )
        self.content = {
            "images": [],
            "annotations": [],
            "categories": [dict(category) for category in CATEGORIES],
        }
        (directory / "images").mkdir(parents=True)
        rng = np.random.default_rng(0)
        for index in range(count):
            height, width = rng.integers(60, 130, 2).tolist()
            image = {"id": 1000 - 7 * index, "file_name": f"{index}.jpg", "height": height, "width": width}
            self.content["images"].append(image)
            Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(
                self.get_image_path(index)
            )
            for instance_index in range(0 if index == 2 else 4):
                self._annotate(image, instance_index, rng)
        self.save()

    def _annotate(self, image, instance_index, rng):
        size = image["height"], image["width"]
        corner = rng.uniform(0, 0.6, 2) * size[::-1]
        outline = corner + (np.array([[0, 0], [20, 3], [16, 19], [2, 14]]) + rng.uniform(0, 4, (4, 2)))
        segmentation = [outline.round(2).ravel().tolist()]
        mask = rasterize_reference_mask(segmentation, size)
        rle = coco_mask.encode(np.asfortranarray(mask))
        if instance_index == 2:
            segmentation = {"size": list(size), "counts": rle["counts"].decode()}
        elif instance_index == 3:
            segmentation = {"size": list(size), "counts": encode_run_lengths(mask)}
        annotation = {
            "id": len(self.content["annotations"]) + 1,
            "image_id": image["id"],
            "category_id": CATEGORIES[rng.integers(3)]["id"],
            "bbox": coco_mask.toBbox(rle).tolist(),
            "area": int(mask.sum()),
            "segmentation": segmentation,
            "iscrowd": int(instance_index == 3),
        }
        self.content["annotations"].append(annotation)

    def get_image_path(self, index):
        return self.directory / "images" / f"{index}.jpg"

    def save(self):
        self.json_path.write_text(json.dumps(self.content))

    def build(self, **kwargs):
        self.summary = build_cache(self.json_path, self.cache, **kwargs)
        return self.cache

    def run(self, *args):
        return run_command("build-cache", self.json_path, "-o", self.cache, *args)


def run_command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def assert_command_fails(result, *phrases):
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    for phrase in phrases:
        assert str(phrase) in line


def list_real_images(real_data):
    """List the real image files, omitting AVIF if Pillow cannot decode it, as is usual for Pillow-SIMD."""
    files = sorted(path for path in (real_data / "image_files").glob("*/*") if "LICENSE" not in path.name)
    return [path for path in files if path.suffix != ".avif" or "avif" in features.get_supported_modules()]


def encode_run_lengths(mask):
    flat = mask.ravel("F")
    return np.diff([0, *np.flatnonzero(np.diff(flat, prepend=0)), flat.size]).tolist()


def rasterize_reference_mask(segmentation, size):
    if isinstance(segmentation, list):
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(segmentation, *size)))
    return coco_mask.decode(
        coco_mask.frPyObjects(segmentation, *size)
        if isinstance(segmentation["counts"], list)
        else segmentation
    )


def assert_matches_source(dataset, json_path, images):
    content = json.loads(json_path.read_text())
    ids = sorted(category["id"] for category in content["categories"])
    assert len(dataset) == len(content["images"])
    for sample, image in zip(dataset, content["images"], strict=True):
        annotations = [
            annotation for annotation in content["annotations"] if annotation["image_id"] == image["id"]
        ]
        size = image["height"], image["width"]
        assert (sample.image_id, sample.file_name) == (image["id"], image["file_name"])
        assert np.array_equal(sample.image, Image.open(images / image["file_name"]).convert("RGB"))
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (annotation["bbox"] for annotation in annotations)]
        assert np.array_equal(sample.boxes, np.array(boxes, np.float32).reshape(-1, 4))
        assert sample.category_ids.tolist() == [annotation["category_id"] for annotation in annotations]
        assert sample.labels.tolist() == [
            ids.index(annotation["category_id"]) + 1 for annotation in annotations
        ]
        assert sample.iscrowd.tolist() == [annotation["iscrowd"] for annotation in annotations]
        masks = [rasterize_reference_mask(annotation["segmentation"], size) for annotation in annotations]
        assert np.array_equal(sample.masks.to_numpy(), np.array(masks).reshape(-1, *size))


def make_random_masks(rng, count, height, width):
    """Return overlapping rectangles of random pixels, some of which are empty."""
    masks = np.zeros((count, height, width), np.uint8)
    for mask in masks:
        top, bottom = sorted(rng.integers(0, height + 1, 2))
        left, right = sorted(rng.integers(0, width + 1, 2))
        mask[top:bottom, left:right] = rng.random((bottom - top, right - left)) < 0.7
    return masks


def make_sample(image, masks):
    packed = InstanceMasks.from_numpy(masks)
    labels = np.arange(1, len(masks) + 1)
    return Sample(
        image=image,
        boxes=packed.boxes(),
        labels=labels,
        category_ids=labels * 10,
        iscrowd=np.zeros(len(masks), bool),
        masks=packed,
        image_id=1,
        file_name="made.png",
    )


def resize_masks_by_center(masks, size):
    """Resize dense masks by repeating each pixel on a common grid and reading the pixel centres."""
    for axis, output_length in zip((1, 2), size, strict=True):
        source_length = masks.shape[axis]
        masks = masks.take(
            np.arange(source_length).repeat(2 * output_length)[source_length :: 2 * source_length], axis
        )
    return masks


def snapshot_batch(value):
    """Return a deep copy of a batch that compares with ==."""
    if isinstance(value, dict):
        return {key: snapshot_batch(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [snapshot_batch(item) for item in value]
    if isinstance(value, (torch.Tensor, InstanceMasks, np.ndarray)):
        array = value.cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        return array.shape, array.dtype.str, array.tobytes()
    return value


def is_dali_installed():
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def list_fastload_threads():
    """Return fastload's threads, except the trace writer, which runs until the process exits."""
    pattern = "fastload(?!-trace-writer)"
    return [thread for thread in threading.enumerate() if re.match(pattern, thread.name)]
