"""Datasets to cache, and the floors of caching them."""

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from fastload.cache.counters import HITS
from fastload.system.memfd import create_memory_file


def lower_spot_check_rate(cached):
    """Lower the spot-check rate to the 1% of a long training run, which a few epochs would not reach."""
    for _ in range(10_000):
        cached._router.storage.counters.add(HITS)
    return cached


class CocoArrays:
    """An image with its dense instance masks, as most Mask R-CNN datasets load them."""

    def __init__(self, directory):
        self.coco = COCO(directory / "instances.json")
        self.images, self.ids = directory / "images", sorted(self.coco.imgs)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        entry, instances = self.coco.imgs[self.ids[index]], self.coco.imgToAnns.get(self.ids[index], [])
        image = np.array(Image.open(self.images / entry["file_name"]).convert("RGB"))
        masks = [self.coco.annToMask(instance) for instance in instances]
        return {
            "image": image,
            "masks": np.stack(masks) if masks else np.zeros((0, *image.shape[:2]), np.uint8),
            "boxes": np.array([instance["bbox"] for instance in instances], np.float32).reshape(-1, 4),
            "labels": np.array([instance["category_id"] for instance in instances], np.int64),
        }


class TinyDataset:
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        return np.full(16, index, np.float32), index % 10


class FileDataset:
    def __init__(self, directory):
        self.paths = sorted(map(str, directory.glob("*/*.bin")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return file.read()


class HitFloor:
    """A lower bound for a hit: it copies the image and allocates zeroed masks, and validates nothing."""

    def __init__(self, source):
        samples = map(source.__getitem__, range(len(source)))
        self.samples = [(sample["image"], sample["masks"].shape) for sample in samples]

    def __getitem__(self, index):
        image, shape = self.samples[index]
        return image.copy(), np.full(shape, 0, np.uint8)


class FillingFloor:
    """A lower bound for a miss: it writes each image to new memory, and does not store the masks."""

    def __init__(self, source):
        self.source, self.file = source, open(create_memory_file("floor"), "ab", buffering=0)  # noqa: SIM115

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        sample = self.source[index]
        self.file.write(sample["image"].data)
        return sample
