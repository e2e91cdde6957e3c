"""Stubs of the classes of maskrcnn-benchmark and detectron2, with the behaviour that fastload relies on."""

import random
import sys
from itertools import cycle
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, IterableDataset
from torchvision.datasets import CocoDetection
from torchvision.transforms.functional import to_tensor


class Polygons:
    def __init__(self, polygons):
        self.polygons = [torch.tensor(parts[0]) for parts in polygons]

    def to(self, *_, **__):
        return self


class BoxList:
    def __init__(self, bbox, size, extra_fields):
        self.bbox, self.size, self.extra_fields = bbox, size, extra_fields

    def to(self, device):
        fields = {name: value.to(device) for name, value in self.extra_fields.items()}
        return BoxList(self.bbox.to(device), self.size, fields)


class ImageList:
    def __init__(self, tensors, image_sizes):
        self.tensors, self.image_sizes = tensors, image_sizes

    def to(self, *args, **kwargs):
        return ImageList(self.tensors.to(*args, **kwargs), self.image_sizes)


class COCODataset(CocoDetection):
    def __init__(self, ann_file, root, remove_images_without_annotations, transforms=None):
        super().__init__(root, ann_file)
        self.ids = [image_id for image_id in sorted(self.ids) if self.coco.imgToAnns[image_id]]
        self.id_to_img_map, self._transforms = dict(enumerate(self.ids)), transforms
        self.contiguous_category_id_to_json_id = dict(enumerate(self.coco.getCatIds(), 1))

    def __getitem__(self, idx):
        image, objects = super().__getitem__(idx)
        fields = {"labels": torch.tensor([annotation["category_id"] for annotation in objects])}
        fields["masks"] = Polygons([annotation["segmentation"] for annotation in objects])
        target = BoxList(torch.tensor([annotation["bbox"] for annotation in objects]), image.size, fields)
        if self._transforms is not None:
            image, target = self._transforms(image, target)
        return image, target, idx

    def get_img_info(self, index):
        return self.coco.imgs[self.id_to_img_map[index]]


def make_maskrcnn_benchmark_stub():
    def build_augmentation(sizes, max_size):
        def augment(image, target):
            target.bbox *= (size := random.choice(sizes)) / image.width
            return to_tensor(image.resize((size, size))), target

        return augment

    def collate(samples):
        images, targets, indices = zip(*samples, strict=True)
        padded = torch.nested.as_nested_tensor(list(images)).to_padded_tensor(0)
        return ImageList(padded, [image.shape[1:] for image in images]), targets, indices

    return SimpleNamespace(
        COCODataset=COCODataset, BatchCollator=lambda _: collate, augmentation=build_augmentation
    )


class Boxes:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Boxes(self.tensor.to(device=device))


class Instances:
    def __init__(self, fields):
        self._fields = fields

    def __getattr__(self, name):
        if name == "_fields" or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]

    def __iter__(self):
        raise NotImplementedError

    def to(self, *args, **kwargs):
        return Instances({name: value.to(*args, **kwargs) for name, value in self._fields.items()})


def read_image(file_name, format=None):
    pixels = np.asarray(
        ImageOps.exif_transpose(Image.open(file_name)).convert("L" if format == "L" else "RGB")
    )
    return {"BGR": lambda: pixels[:, :, ::-1], "L": lambda: pixels[:, :, None]}.get(format, lambda: pixels)()


class InfiniteDataset(IterableDataset):
    def __init__(self, dicts, mapper):
        self.dicts, self.mapper = dicts, mapper

    def __iter__(self):
        return map(self.mapper, cycle(self.dicts))


class GroupedLoader:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        samples = iter(self.dataset)
        return ([first, next(samples)] for first in samples)


def make_detectron2_stub():
    data, utils = ModuleType("detectron2.data"), ModuleType("detectron2.data.detection_utils")
    data.detection_utils, utils.read_image, read_image.__module__ = utils, read_image, utils.__name__
    sys.modules.update({"detectron2": ModuleType("detectron2"), data.__name__: data, utils.__name__: utils})

    class Mapper:
        def __init__(self, sizes, max_size, mask_format="polygon", image_format="BGR"):
            self.sizes, self.image_format = sizes, image_format

        def __call__(self, record):
            image = utils.read_image(record["file_name"], format=self.image_format)[
                : np.random.choice(self.sizes)
            ]
            fields = {
                "gt_boxes": Boxes(torch.tensor([annotation["bbox"] for annotation in record["annotations"]]))
            }
            fields["gt_classes"] = torch.tensor(
                [annotation["category_id"] for annotation in record["annotations"]]
            )
            return {
                "image": torch.from_numpy(image.transpose(2, 0, 1).copy()),
                "instances": Instances(fields),
            }

    def build_loader(dicts, mapper, workers):
        def seed_worker(worker):
            np.random.seed(torch.initial_seed() % 2**31)

        return GroupedLoader(
            DataLoader(
                InfiniteDataset(dicts, mapper),
                None,
                collate_fn=dict,
                num_workers=workers,
                worker_init_fn=seed_worker,
            )
        )

    return SimpleNamespace(utils=utils, mapper=Mapper, loader=build_loader)
