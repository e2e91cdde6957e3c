"""Users' own classes around pycocotools' COCO are cached whole, and equal the unwrapped dataset."""

import numpy as np
import pytest
from cacheable_datasets import assert_same_samples
from generated_coco import CocoSource
from PIL import Image
from pycocotools.coco import COCO

from fastload import CachedDataset

pytestmark = pytest.mark.usefixtures("no_checks")


@pytest.fixture(scope="module")
def large_source(tmp_path_factory):
    """A COCO dataset that is large enough to be tracked per image and not as a whole."""
    return CocoSource(tmp_path_factory.mktemp("coco") / "data", count=150)


class CustomCocoDataset:
    def __init__(self, source):
        self.coco, self.directory = COCO(source.json_path), source.directory / "images"
        self.image_ids = sorted(self.coco.imgs)

    def __len__(self):
        return len(self.image_ids)

    def __getitem__(self, index):
        coco, image_id = self.coco, self.image_ids[index]
        annotations = coco.loadAnns(coco.getAnnIds(imgIds=image_id, iscrowd=False))
        return {
            "image": np.array(Image.open(self.directory / coco.loadImgs(image_id)[0]["file_name"])),
            "masks": [coco.annToMask(annotation) for annotation in annotations],
            "boxes": np.array([annotation["bbox"] for annotation in annotations]),
            "names": [coco.cats[annotation["category_id"]]["name"] for annotation in annotations],
            "extra": self.read_extra(image_id),
        }

    def read_extra(self, image_id):
        return None


class CrossImageDataset(CustomCocoDataset):
    def read_extra(self, image_id):
        return list(self.coco.imgToAnns[1000][0]["bbox"]) if image_id == 965 else None


class AllAnnotationsDataset(CustomCocoDataset):
    def read_extra(self, image_id):
        return sum(annotation["bbox"][0] for annotation in self.coco.anns.values())


class AliasedLookupDataset(CustomCocoDataset):
    def __init__(self, source):
        super().__init__(source)
        self.lookup = self.coco.loadAnns

    def read_extra(self, image_id):
        return list(self.lookup(1)[0]["bbox"])


class BoundMethodDataset(CustomCocoDataset):
    def __init__(self, source):
        super().__init__(source)
        self.read_extra = self.read_first_box

    def read_first_box(self, image_id):
        return list(self.coco.anns[1]["bbox"])


def edit_box(coco):
    coco.anns[1]["bbox"][0] += 1


def edit_polygon(coco):
    coco.anns[1]["segmentation"][0][3] += 9


def remove_annotation(coco):
    coco.imgToAnns[1000].pop(1)


def replace_annotation(coco):
    coco.anns[2] = {**coco.anns[2], "bbox": [1, 2, 3, 4]}


def rename_categories(coco):
    for category in coco.cats.values():
        category["name"] += "s"


@pytest.mark.parametrize(
    ("dataset_class", "mode"),
    [
        (CustomCocoDataset, "sample"),
        (CrossImageDataset, "sample"),
        (AllAnnotationsDataset, "call"),
        (AliasedLookupDataset, "call"),
        (BoundMethodDataset, "call"),
    ],
)
def test_every_edit_is_detected_at_the_next_read(dataset_class, mode, large_source):
    dataset = dataset_class(large_source)
    assert_same_samples(cached := CachedDataset(dataset), dataset)
    assert cached.stats().mode == mode
    assert cached.stats().hits >= len(dataset) - 1
    for edit in (edit_polygon, edit_box, remove_annotation, replace_annotation, rename_categories):
        edit(dataset.coco)
        assert_same_samples(cached, dataset, epochs=1)


def test_an_edit_reloads_only_its_own_sample(large_source, path):
    dataset = CustomCocoDataset(large_source)
    assert_same_samples(cached := CachedDataset(dataset, path), dataset)
    edit_polygon(dataset.coco)
    assert_same_samples(cached, dataset)
    assert cached.stats().misses == len(dataset) + 1
