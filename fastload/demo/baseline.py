"""The usual way to load COCO: Pillow, pycocotools and torchvision's transforms in DataLoader workers."""

import json
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as coco_mask
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from fastload.readers.reader import Reader

__all__ = ["make_baseline_loader"]

Item = tuple[torch.Tensor, dict[str, torch.Tensor]]


class _BaselineDataset(Dataset[Item]):
    """The equivalent of `CocoDetection` with its v2 wrapper, which fail on files that have only boxes."""

    def __init__(self, reader: Reader, transform: Callable[..., Item]) -> None:
        annotations_by_image = defaultdict(list)
        for annotation in json.loads(reader.source.read_bytes()).get("annotations", ()):
            if not annotation.get("iscrowd"):
                annotations_by_image[annotation["image_id"]].append(annotation)
        self._items = [
            (reader.get_image_path(index), annotations_by_image[entry.image_id])
            for index, entry in enumerate(reader.entries)
        ]
        self._has_masks, self._transform = reader.has_masks, transform

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Item:
        path, annotations = self._items[index]
        image = v2.functional.to_image(Image.open(path).convert("RGB"))
        height, width = image.shape[1:]
        boxes = torch.tensor(
            [annotation.get("bbox") or [0] * 4 for annotation in annotations], dtype=torch.float32
        )
        boxes = boxes.reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        target = {"boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width))}
        if self._has_masks:
            masks = np.zeros((len(annotations), height, width), np.uint8)
            for mask, annotation in zip(masks, annotations, strict=True):
                _rasterize_segmentation(annotation.get("segmentation"), mask)
            target["masks"] = tv_tensors.Mask(masks)
        image, target = self._transform(image, target)
        return image, target


def _rasterize_segmentation(
    segmentation: dict[str, object] | list[list[float]] | None, mask: NDArray[np.uint8]
) -> None:
    if not isinstance(segmentation, dict):
        if polygons := [polygon for polygon in segmentation or () if len(polygon) >= 6]:
            mask[:] = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *mask.shape)))
    elif isinstance(segmentation["counts"], list):
        mask[:] = coco_mask.decode(coco_mask.frPyObjects(segmentation, *mask.shape))
    else:
        mask[:] = coco_mask.decode(segmentation)


def _collate_tuples(items: list[Item]) -> tuple[object, ...]:
    return tuple(zip(*items, strict=True))


def make_baseline_loader(
    reader: Reader, batch_size: int, size: int, max_size: int, worker_count: int, pin_memory: bool
) -> DataLoader[Item]:
    transform = v2.Compose([v2.Resize(size, max_size=max_size, antialias=True), v2.RandomHorizontalFlip()])
    return DataLoader(
        _BaselineDataset(reader, transform),
        batch_size,
        shuffle=True,
        num_workers=worker_count,
        collate_fn=_collate_tuples,
        pin_memory=pin_memory,
        persistent_workers=True,
    )
