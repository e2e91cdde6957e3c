"""The built-in transforms. Each draws its parameters and edits a plan."""

from fastload.augmentation.transforms.color import Normalize, PhotometricDistort, RandomHSV, ToFloat
from fastload.augmentation.transforms.control import RandomApply, RandomChoice, UntilEpoch
from fastload.augmentation.transforms.cropping import (
    FilterInstances,
    Pad,
    RandomCrop,
    RandomIoUCrop,
    RandomSizeCrop,
    ZoomOut,
)
from fastload.augmentation.transforms.external import FromAlbumentations, FromTorchvision
from fastload.augmentation.transforms.mixing import CopyPaste, MixUp, Mosaic
from fastload.augmentation.transforms.recipes import build_recipe
from fastload.augmentation.transforms.resizing import (
    Letterbox,
    RandomBatchResize,
    Resize,
    ResizeExact,
    ScaleJitter,
)
from fastload.augmentation.transforms.warping import RandomAffine, RandomFlip

__all__ = [
    "CopyPaste",
    "FilterInstances",
    "FromAlbumentations",
    "FromTorchvision",
    "Letterbox",
    "MixUp",
    "Mosaic",
    "Normalize",
    "Pad",
    "PhotometricDistort",
    "RandomAffine",
    "RandomApply",
    "RandomBatchResize",
    "RandomChoice",
    "RandomCrop",
    "RandomFlip",
    "RandomHSV",
    "RandomIoUCrop",
    "RandomSizeCrop",
    "Resize",
    "ResizeExact",
    "ScaleJitter",
    "ToFloat",
    "UntilEpoch",
    "ZoomOut",
    "build_recipe",
]
