"""Transforms for `DetectionLoader`."""

from fastload.augmentation.transforms import *  # noqa: F403
from fastload.augmentation.transforms import __all__ as __all__
