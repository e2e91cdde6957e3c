"""Transforms that mirror, rotate and shear images."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from fastload.augmentation import affine
from fastload.augmentation.pipeline import StepContext, Transform, flatten_samples
from fastload.augmentation.plan import Plan
from fastload.augmentation.random_stream import RandomStream
from fastload.augmentation.tables import FIT_TO_MASK
from fastload.augmentation.transforms.arguments import (
    Color,
    Range,
    Size,
    check_non_negative,
    check_probability,
    parse_channel_values,
    parse_range,
    parse_size,
    repeat_size,
)

__all__ = ["RandomAffine", "RandomFlip"]

_MAX_SHEAR_DEGREES = 45  # Two shears of this angle collapse the image to a line.


@dataclass
class RandomFlip(Transform):
    """Mirror the image. Left and right keypoints are swapped.

    Args:
        p: The probability that a sample is mirrored.
        direction: "horizontal" or "vertical".
    """

    p: float = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"

    def __post_init__(self) -> None:
        check_probability("p", self.p)
        if self.direction not in ("horizontal", "vertical"):
            raise ValueError(f"direction must be 'horizontal' or 'vertical', got {self.direction!r}")

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        if (flags := random.draw_flags(self.p)).any():
            flips = flags[:, None] * np.array([1, 0] if self.direction == "horizontal" else [0, 1])
            matrices = affine.build_matrices(len(plan), 1 - 2 * flips, flips * plan.sizes[:, ::-1])
            plan.transform(matrices, plan.sizes)
        return plan


@dataclass
class RandomAffine(Transform):
    """Scale, rotate, shear and translate the image, in that order. Each parameter is drawn uniformly.

    The boxes of rotated or clipped instances are taken from their masks, if they have masks.

    Args:
        size: The output's (height, width), or one number for both. By default, the input's.
        degrees: The largest rotation in either direction.
        scale: The range of the scale factor.
        translate: The largest shift along each axis, as a share of the output's size.
        shear: The largest shear angle along each axis, in degrees.
        fill: The colour where there is no image, in the image's units at this step.
        center: Map the input's centre to the output's. Otherwise the top left corner stays, as in YOLOX.
    """

    size: Size | None = None
    _: KW_ONLY
    degrees: float = 0.0
    scale: Range = (1.0, 1.0)
    translate: float = 0.0
    shear: float = 0.0
    fill: Color = 114
    center: bool = True

    def __post_init__(self) -> None:
        if self.size is not None:
            parse_size("size", self.size)
        check_non_negative(degrees=self.degrees, translate=self.translate, shear=self.shear)
        if self.shear >= _MAX_SHEAR_DEGREES:
            raise ValueError(f"shear must be below {_MAX_SHEAR_DEGREES} degrees, got {self.shear}")
        parse_range("scale", self.scale)
        parse_channel_values("fill", self.fill)

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        count, sizes = len(plan), plan.sizes if self.size is None else repeat_size(self.size, len(plan))
        units = random.draw_uniform(-1, 1, 5)
        matrices = affine.build_matrices(count, random.draw_uniform(self.scale[0], self.scale[1]))
        if self.degrees or self.shear:
            is_rotated = plan.find_samples(affine.has_rotation(plan.operations.matrix))
            plan = flatten_samples(plan, is_rotated, context.pool)
            angles, shears = np.radians(units[:, 0] * self.degrees), np.radians(units[:, 1:3] * self.shear)
            rotations = affine.build_matrices(count, np.cos(angles)[:, None])
            rotations[:, 0, 1], rotations[:, 1, 0] = np.sin(angles), -np.sin(angles)
            shearings = affine.build_matrices(count)
            shearings[:, 0, 1], shearings[:, 1, 0] = np.tan(shears).T
            matrices = affine.compose_matrices(shearings, affine.compose_matrices(rotations, matrices))
        offsets = units[:, 3:] * self.translate * sizes[:, ::-1]
        if self.center:
            offsets += sizes[:, ::-1] / 2 - (matrices[:, :, :2] @ (plan.sizes[:, ::-1, None] / 2))[:, :, 0]
        matrices[:, :, 2] = offsets
        plan.transform(matrices, sizes)
        plan.clip_to_canvas(FIT_TO_MASK)
        plan.fill_background(parse_channel_values("fill", self.fill))
        return plan
