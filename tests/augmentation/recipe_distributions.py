"""Compares the output distributions of a recipe and its upstream pipeline. docs/recipes.md has the method."""

import dataclasses
import math
import os
import random
from collections import defaultdict
from contextlib import contextmanager

import cv2
import numpy as np
import torch
from recipe_samples import generate_samples

from fastload import DetectionLoader
from fastload.augmentation.transforms.control import list_all_steps

SIZE = 96
SAMPLES, POLYGONS = generate_samples()
SAMPLES_WITHOUT_MASKS = [dataclasses.replace(sample, masks=None) for sample in SAMPLES]
IMAGENET_MEAN = (123, 117, 104)
OUTPUT_COUNT = int(os.environ.get("FASTLOAD_RECIPE_SAMPLES", "1008"))
MUTATION_OUTPUT_COUNT = 480
# Differences up to these values come from rounding and interpolation, and are not counted.
VALUE_TOLERANCES = {
    "instance count": 0,
    "image height": 1,
    "image width": 1,
    "square root of box area": 0.5,
    "box centre x": 0.5,
    "box centre y": 0.5,
    "padding fraction": 0.02,
    "mean red": 1.5,
    "mean green": 1.5,
    "mean blue": 1.5,
    "mean saturation": 2,
}
_MAX_PADDING_SATURATION = 35  # YOLOX's HSV step raises the saturation of grey padding by up to 30.


@contextmanager
def disable_thread_pools():
    """On small images, the pools of OpenCV and torch spend more CPU time waiting than computing."""
    opencv_count, torch_count = cv2.getNumThreads(), torch.get_num_threads()
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(opencv_count)
        torch.set_num_threads(torch_count)


@disable_thread_pools()
def collect_statistics(outputs):
    """Return the sorted values of each statistic. `outputs` are pairs of an RGB image and xyxy boxes."""
    values = defaultdict(list)
    for image, boxes in outputs:
        image, boxes = np.ascontiguousarray(image), np.asarray(boxes)
        saturation = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)[..., 1]
        is_mean_color = cv2.inRange(image, IMAGENET_MEAN, IMAGENET_MEAN) > 0
        red, green, blue, _ = cv2.mean(image)
        statistics = {
            "instance count": [len(boxes)],
            "image height": [image.shape[0]],
            "image width": [image.shape[1]],
            "square root of box area": np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)),
            "box centre x": (boxes[:, 0] + boxes[:, 2]) / 2,
            "box centre y": (boxes[:, 1] + boxes[:, 3]) / 2,
            "padding fraction": [((saturation <= _MAX_PADDING_SATURATION) | is_mean_color).mean()],
            "mean red": [red],
            "mean green": [green],
            "mean blue": [blue],
            "mean saturation": [saturation.mean()],
        }
        for name, value in statistics.items():
            values[name].append(value)
    return {name: np.sort(np.concatenate(parts)) for name, parts in values.items()}


@torch.inference_mode()
def collect_upstream_statistics(load_output):
    """`load_output(index)` returns the upstream pipeline's image and boxes for `SAMPLES[index]`."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    indices = np.random.default_rng(0).permutation(OUTPUT_COUNT) % len(SAMPLES)
    return collect_statistics(map(load_output, indices.tolist()))


def collect_recipe_statistics(steps, samples, output_count):
    dataset = [samples[index % len(samples)] for index in range(output_count)]
    loader = DetectionLoader(dataset, 96, transforms=steps, seed=0, masks=None, threads=1)
    return collect_statistics(
        (cv2.merge(list(image.numpy())), target["boxes"].numpy())
        for batch in loader
        for image, target in zip(*batch, strict=True)
    )


def compute_distance(first, second, tolerance):
    """Return the Kolmogorov-Smirnov distance of two sorted arrays whose values may move by `tolerance`."""
    return max(
        (np.arange(1, len(a) + 1) / len(a) - b.searchsorted(a + tolerance, "right") / len(b)).max()
        for a, b in [(first, second), (second, first)]
    )


def compute_distances(actual, expected):
    return {
        name: compute_distance(actual[name], expected[name], tolerance)
        for name, tolerance in VALUE_TOLERANCES.items()
    }


def compute_critical_distance(output_count):
    """Return the distance that two samples of one distribution exceed with probability 0.0015."""
    return 1.9 * math.sqrt(1 / output_count + 1 / OUTPUT_COUNT)


def check_recipe(build_steps, samples, expected, mutations):
    """Assert that the recipe agrees with `expected`, and that it disagrees after each of `mutations`.

    A mutation is a transform class, the parameters to change in it, and the statistic that must detect that.
    """
    distances = compute_distances(collect_recipe_statistics(build_steps(), samples, OUTPUT_COUNT), expected)
    assert max(distances.values()) <= compute_critical_distance(OUTPUT_COUNT), distances
    for transform_class, changes, statistic in mutations:
        steps = build_steps()
        for step in list_all_steps(steps):
            if isinstance(step, transform_class):
                vars(step).update(vars(dataclasses.replace(step, **changes)))
        actual = collect_recipe_statistics(steps, samples, MUTATION_OUTPUT_COUNT)
        distance = compute_distances(actual, expected)[statistic]
        assert distance > compute_critical_distance(MUTATION_OUTPUT_COUNT), (transform_class, changes)
