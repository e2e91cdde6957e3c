"""Transforms that change pixel values."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import NDArray

from fastload.augmentation.affine import Floats
from fastload.augmentation.pipeline import StepContext, Transform
from fastload.augmentation.plan import Plan
from fastload.augmentation.random_stream import RandomStream
from fastload.augmentation.sources import GRAY_WEIGHTS
from fastload.augmentation.tables import COLOR_MATRIX, HSV
from fastload.augmentation.transforms.arguments import (
    Color,
    Range,
    check_non_negative,
    check_probability,
    parse_channel_values,
    parse_range,
)

__all__ = ["Normalize", "PhotometricDistort", "RandomHSV", "ToFloat", "require_uint8"]

_IDENTITY = np.eye(3, 4)


@dataclass
class RandomHSV(Transform):
    """Change hue, saturation and value by amounts that are drawn uniformly in both directions.

    The defaults are YOLO's.

    Args:
        hue: The largest shift, as a share of the colour circle.
        saturation: The largest difference of the saturation's gain from 1.
        value: The same for the value.
        additive: Add the amounts, as shares of the full range, instead of multiplying, as YOLOX does.
        p: The probability that each of the three is changed.
    """

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4
    _: KW_ONLY
    additive: bool = False
    p: float = 1.0

    def __post_init__(self) -> None:
        check_non_negative(hue=self.hue, saturation=self.saturation, value=self.value)
        check_probability("p", self.p)

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        require_uint8(plan, self)
        amounts = random.draw_uniform(-1, 1, 3) * np.array([self.hue, self.saturation, self.value])
        amounts *= random.draw_uniform(count=3) < self.p
        parameters = np.tile([0.0, 1.0, 0.0, 1.0, 0.0], (len(plan), 1))
        parameters[:, 0] = amounts[:, 0]
        if self.additive:
            parameters[:, 2::2] = amounts[:, 1:] * np.array([1, 255])
        else:
            parameters[:, 1::2] += amounts[:, 1:]
        _append_where(plan, amounts.any(1), HSV, parameters)
        return plan


@dataclass
class PhotometricDistort(Transform):
    """SSD's colour distortion, with the distribution of torchvision's `RandomPhotometricDistort`.

    It changes brightness, saturation and hue, changes contrast before or after the last two, and permutes the
    channels. Contrast pivots on the mean luminance of the sample's source image.

    Args:
        brightness: The range of the brightness factor.
        contrast: The range of the contrast factor.
        saturation: The range of the saturation factor.
        hue: The largest shift of the hue, as a share of the colour circle.
        p: The probability of each of the five changes.
    """

    brightness: Range = (0.875, 1.125)
    contrast: Range = (0.5, 1.5)
    saturation: Range = (0.5, 1.5)
    hue: float = 0.05
    p: float = 0.5

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            parse_range(name, getattr(self, name))
        check_non_negative(hue=self.hue)
        check_probability("p", self.p)

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        require_uint8(plan, self)
        lows, highs = np.array([self.brightness, self.contrast, self.saturation]).T
        flags = random.draw_uniform(count=5) < self.p
        factors = np.where(flags[:, :3], random.draw_uniform(lows, highs, 3), 1)
        brightness, contrast, saturation = factors.T[:, :, None, None]
        hue_parameters = np.tile([0.0, 1.0, 0.0, 1.0, 0.0], (len(plan), 1))
        hue_parameters[:, :1] = random.draw_uniform(-self.hue, self.hue)
        is_contrast_first = random.draw_flags(0.5)
        permutations = random.draw_uniform(count=3).argsort(1)
        contrast_matrices = contrast * _IDENTITY
        for sample in np.flatnonzero(flags[:, 1]).tolist():
            mean = plan.sources[plan.main_sources[sample]].get_mean_gray() * factors[sample, 0]
            contrast_matrices[sample, :, 3] = (1 - factors[sample, 1]) * mean
        saturation_matrices = saturation * _IDENTITY + (1 - saturation) * np.append(GRAY_WEIGHTS, 0)
        _append_where(plan, flags[:, 0], COLOR_MATRIX, brightness * _IDENTITY)
        _append_where(plan, flags[:, 1] & is_contrast_first, COLOR_MATRIX, contrast_matrices)
        _append_where(plan, flags[:, 2], COLOR_MATRIX, saturation_matrices)
        _append_where(plan, flags[:, 3], HSV, hue_parameters)
        _append_where(plan, flags[:, 1] & ~is_contrast_first, COLOR_MATRIX, contrast_matrices)
        _append_where(plan, flags[:, 4], COLOR_MATRIX, _IDENTITY[permutations])
        return plan


@dataclass
class ToFloat(Transform):
    """Convert uint8 to float32 from 0 to 1. A float32 image is unchanged."""

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        plan.convert_to_float()
        return plan


@dataclass
class Normalize(Transform):
    """Compute `(value - mean) / std`, after `ToFloat`. The defaults are ImageNet's.

    Args:
        mean: One value for each channel, or one for all.
        std: The same, and positive.
    """

    mean: Color = (0.485, 0.456, 0.406)
    std: Color = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        parse_channel_values("mean", self.mean)
        if min(parse_channel_values("std", self.std)) <= 0:
            raise ValueError(f"std must be positive, got {self.std}")

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        if not plan.is_float.all():
            raise ValueError("Normalize needs values from 0 to 1: put ToFloat() before it")
        gains = 1 / np.array(parse_channel_values("std", self.std))
        plan.map_float_values(gains, -gains * parse_channel_values("mean", self.mean))
        return plan


def require_uint8(plan: Plan, transform: Transform) -> None:
    if plan.is_float.any():
        raise ValueError(
            f"{type(transform).__name__} needs a uint8 image, got float32: put ToFloat() after it"
        )


def _append_where(plan: Plan, flags: NDArray[np.bool_], kind: int, parameters: Floats) -> None:
    samples = np.flatnonzero(flags)
    plan.append_operation(kind, parameters.reshape(len(plan), -1)[samples], samples)
