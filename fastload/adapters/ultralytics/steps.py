"""The steps of Ultralytics' training pipeline that no built-in transform reproduces."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from fastload.augmentation import affine
from fastload.augmentation.affine import Floats, Integers
from fastload.augmentation.box_fitting import resolve_pending_boxes
from fastload.augmentation.pipeline import StepContext, Transform
from fastload.augmentation.plan import Plan
from fastload.augmentation.random_stream import RandomStream
from fastload.augmentation.tables import COLOR_MATRIX, FIT_TO_MASK
from fastload.core.sample import Sample

if TYPE_CHECKING:
    from albumentations import ImageOnlyTransform

__all__ = ["PixelTransform", "RandomChannelSwap", "RandomWarp"]

_FILL_COLOR = (114, 114, 114)
_MIN_BOX_SIDE, _MAX_ASPECT_RATIO = 2, 100


@dataclass(eq=False)
class RandomWarp(Transform):
    """`RandomAffine` with an output size for each image, followed by Ultralytics' selection of instances.

    That selection compares a box with its area before this step, times the square of the drawn scale. So it
    ignores what a mosaic has already clipped, which `FilterInstances` counts.
    """

    output_sizes: Integers
    """The (height, width) for each dataset index, which is the sample's `image_id`."""
    degrees: float
    scale: tuple[float, float]
    translate: float
    shear: float
    min_area_ratio: float

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        indices = [plan.sources[source].annotations.image_id for source in plan.main_sources.tolist()]
        sizes, scales = self.output_sizes[np.array(indices)], random.draw_uniform(*self.scale)
        keys = _compute_instance_keys(plan)
        reference_areas = affine.compute_areas(plan.instances.boxes) * scales[plan.instances.sample, 0] ** 2
        plan.transform(self._draw_matrices(plan.sizes, sizes, scales, random), sizes)
        transformed_boxes = plan.instances.boxes.copy()
        plan.clip_to_canvas(FIT_TO_MASK)
        resolve_pending_boxes(plan)
        order = keys.argsort()
        rows = order[keys.searchsorted(_compute_instance_keys(plan), sorter=order)]
        # A box that was fitted to whole mask pixels can exceed the polygon's own box.
        boxes = plan.instances.boxes = affine.intersect_boxes(plan.instances.boxes, transformed_boxes[rows])
        short, long = np.sort(boxes[:, 2:] - boxes[:, :2]).T
        is_large = (short > _MIN_BOX_SIDE) & (short * long > reference_areas[rows] * self.min_area_ratio)
        plan.keep_instances(is_large & (long < short * _MAX_ASPECT_RATIO))
        plan.fill_background(_FILL_COLOR)
        return plan

    def _draw_matrices(
        self, input_sizes: Integers, sizes: Integers, scales: Floats, random: RandomStream
    ) -> Floats:
        angles = np.radians(random.draw_uniform(-self.degrees, self.degrees))
        rotations = affine.build_matrices(len(sizes), scales * np.cos(angles))
        sines = (scales * np.sin(angles))[:, 0]
        rotations[:, 0, 1], rotations[:, 1, 0] = sines, -sines
        shearings = affine.build_matrices(len(sizes))
        slopes = np.tan(np.radians(random.draw_uniform(-self.shear, self.shear, 2)))
        shearings[:, 0, 1], shearings[:, 1, 0] = slopes.T
        matrices = affine.compose_matrices(shearings, rotations)
        centers = sizes[:, ::-1] * (0.5 + random.draw_uniform(-self.translate, self.translate, 2))
        matrices[:, :, 2] = centers - (matrices[:, :, :2] @ (input_sizes[:, ::-1, None] / 2))[:, :, 0]
        return matrices


@dataclass
class RandomChannelSwap(Transform):
    """Turn RGB into BGR with probability `p`."""

    p: float

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        samples = np.flatnonzero(random.draw_flags(self.p))
        plan.append_operation(COLOR_MATRIX, np.eye(3, 4)[::-1].ravel(), samples)
        return plan


@dataclass
class PixelTransform:
    """Always applies an Albumentations transform. It gets a BGR image, as it does in Ultralytics."""

    transform: "ImageOnlyTransform"

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        transform = copy.deepcopy(self.transform)  # Threads must not share its generators.
        transform.set_random_seed(int(rng.integers(2**32)))
        image = transform(image=cv2.cvtColor(sample.image, cv2.COLOR_RGB2BGR), force_apply=True)["image"]
        return sample.with_image(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))


def _compute_instance_keys(plan: Plan) -> Integers:
    """Return a number that identifies each instance, even after others are dropped."""
    return plan.instances.source << 32 | plan.instances.row
