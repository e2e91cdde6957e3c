"""Fused transforms against torchvision doing them one at a time."""

import numpy as np
import pytest
import torch
from colored_shapes import make_noise_sample
from generated_coco import make_sample, resize_masks_by_center
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from fastload import DetectionLoader
from fastload.augmentation.pipeline import Transform
from fastload.augmentation.tables import CHECK_MASK
from fastload.transforms import (
    Normalize,
    Pad,
    RandomCrop,
    RandomFlip,
    Resize,
    ResizeExact,
    ScaleJitter,
    ToFloat,
)


class FixedCrop(Transform):
    def __init__(self, top, left, height, width):
        self.origin, self.size = np.array([[top, left]]), np.array([[height, width]])

    def apply(self, plan, random, context):
        plan.crop(self.origin, self.size, CHECK_MASK)
        return plan


def convert_to_tensor(sample):
    return torch.from_numpy(sample.image).permute(2, 0, 1)


def load_sample(sample, *steps, seed=0):
    (image,), (target,) = next(iter(DetectionLoader([sample], 1, transforms=steps, seed=seed)))
    return image, target


def resize_with_torchvision(image, size):
    if 1 in size:  # torchvision fails on tensors here, but not on PIL images.
        return functional.pil_to_tensor(functional.resize(functional.to_pil_image(image), size))
    return functional.resize(image, size, antialias=True)


def assert_within_levels(actual, expected, levels=2):
    torch.testing.assert_close(actual.int(), expected.int(), atol=levels, rtol=0)


@pytest.mark.parametrize("side", [20, 150, 200])
@pytest.mark.parametrize("corner", [0, 0.3, 1])
def test_a_window_of_a_shrunk_image_is_that_part_of_the_whole(kernels, side, corner):
    sample, top, left = make_noise_sample(900, 700), int((257 - side) * corner), int((200 - side) * corner)
    expected = functional.resize(convert_to_tensor(sample), (257, 200), antialias=True)
    image, _ = load_sample(sample, Resize(200), FixedCrop(top, left, side, side))
    assert_within_levels(image, expected[:, top : top + side, left : left + side])


@settings(max_examples=400)
@given(data=st.data())
def test_any_chain_of_geometry_equals_the_steps_done_singly(kernels, data):
    def draw_integer(low, high):
        return data.draw(st.integers(low, high))

    sample = make_noise_sample(draw_integer(1, 60), draw_integer(1, 60), seed=draw_integer(0, 99))
    image, masks, steps = convert_to_tensor(sample), sample.masks.to_numpy(), []
    # A centre between two source pixels takes the later one in the source, so an earlier flip changes it.
    is_tie = np.zeros((1, *masks.shape[1:]), bool)
    names = data.draw(st.lists(st.sampled_from(["resize", "flip", "crop", "pad"]), min_size=1, max_size=6))
    for index, name in enumerate(names):
        height, width = image.shape[1:]
        if name == "resize":
            side = draw_integer(1, 100)
            steps.append(Resize(side, max_size=150))
            size = tuple(
                steps[-1](make_noise_sample(height, width, count=0), np.random.default_rng(0)).image.shape[:2]
            )
            image, masks = resize_with_torchvision(image, size), resize_masks_by_center(masks, size)
            is_tie = resize_masks_by_center(is_tie, size)
            if "flip" in names[:index]:
                rows, columns = (
                    (2 * np.arange(new) + 1) * old % (2 * new) == 0
                    for old, new in zip((height, width), size, strict=True)
                )
                is_tie = is_tie | rows[:, None] | columns
        elif name == "flip":
            axis = draw_integer(1, 2)
            steps.append(RandomFlip(1, "vertical" if axis == 1 else "horizontal"))
            image, masks, is_tie = image.flip(axis), np.flip(masks, axis), np.flip(is_tie, axis)
        elif name == "crop":
            top, left = draw_integer(0, height - 1), draw_integer(0, width - 1)
            rows, columns = draw_integer(1, height - top), draw_integer(1, width - left)
            steps.append(FixedCrop(top, left, rows, columns))
            image, masks, is_tie = (
                array[:, top : top + rows, left : left + columns] for array in (image, masks, is_tie)
            )
        else:
            bottom, right, fill = draw_integer(0, 20), draw_integer(0, 20), draw_integer(0, 1) * 114
            steps.append(Pad((height + bottom, width + right), fill=fill))
            image = functional.pad(image, [0, 0, right, bottom], fill)
            masks, is_tie = (np.pad(array, [(0, 0), (0, bottom), (0, right)]) for array in (masks, is_tie))
    actual_image, target = load_sample(sample, *steps)
    resize_count = names.count("resize")  # From the third on, rounding can add up.
    assert_within_levels(actual_image, image, resize_count and max(resize_count, 2))
    assert ((target["masks"].numpy() == masks[target["labels"].numpy() - 1]) | is_tie).all()
    if not resize_count:  # A crop may remove all of a shrunk box and leave a pixel of its rounded mask.
        assert target["labels"].tolist() == (np.flatnonzero(masks.any((1, 2))) + 1).tolist()


@pytest.mark.parametrize("window", [1, 0.7, 0.2])
@pytest.mark.parametrize(
    ("old", "new"), [((427, 640), (1367, 2048)), ((1536, 2048), (613, 817)), ((900, 3000), (30, 101))]
)
def test_windows_of_large_noisy_images(kernels, old, new, window):
    sample = make_noise_sample(*old, count=0)
    rows, columns = (int(length * window) for length in new)
    image, _ = load_sample(
        sample, ResizeExact(new), FixedCrop(new[0] - rows, new[1] - columns, rows, columns), RandomFlip(1)
    )
    expected = functional.resize(convert_to_tensor(sample), new, antialias=True)[:, -rows:, -columns:].flip(2)
    assert_within_levels(image, expected)


@given(st.integers(8, 90), st.integers(8, 90), st.integers(12, 120), st.none() | st.integers(1, 60))
def test_resize_sizes_and_boxes_equal_torchvisions(height, width, side, margin):
    sample, max_size = make_noise_sample(height, width), margin and side + margin
    image, target = load_sample(sample, Resize(side, max_size=max_size))
    assert_within_levels(image, v2.Resize(side, max_size=max_size, antialias=True)(convert_to_tensor(sample)))
    boxes = torch.from_numpy(sample.boxes[sample.has_area()])
    expected, _ = functional.resize_bounding_boxes(boxes, (height, width), [side], max_size)
    torch.testing.assert_close(target["boxes"], expected)


@given(st.integers(30, 700), st.integers(30, 700), st.sampled_from([0.1, 0.5, 1.0, 2.0]))
def test_scale_jitter_sizes_equal_torchvisions(height, width, scale):
    image, _ = load_sample(make_noise_sample(height, width, count=0), ScaleJitter(1024, (scale, scale)))
    expected = v2.ScaleJitter((1024, 1024), (scale, scale), antialias=False)(torch.empty(0, height, width))
    assert image.shape[1:] == expected.shape[1:]


def test_random_parameters_cover_their_ranges():
    sample = make_noise_sample(40, 40)

    def list_outcomes(step):
        return [step(sample, np.random.default_rng(seed)).image for seed in range(200)]

    assert {len(image) for image in list_outcomes(Resize([20, 30, 50]))} == {20, 30, 50}
    assert {len(image) for image in list_outcomes(ScaleJitter(10, (0.5, 1.5)))} == set(range(5, 15))
    assert len({image.tobytes() for image in list_outcomes(RandomCrop((38, 39)))}) == 3 * 2
    assert 30 < sum(not np.array_equal(image, sample.image) for image in list_outcomes(RandomFlip(0.25))) < 70


@pytest.mark.parametrize("seed", range(30))
def test_boxes_masks_and_pixels_stay_aligned(seed):
    masks = np.zeros((3, 120, 160), np.uint8)
    masks[0, 10:50, 5:45] = masks[1, 70:115, 20:70] = masks[2, 30:100, 100:150] = 1
    sample = make_sample(masks.transpose(1, 2, 0) * 255, masks)
    steps = (
        ScaleJitter(128, (0.5, 3)),
        RandomFlip(),
        RandomCrop(100),
        Pad(128),
        RandomFlip(direction="vertical"),
    )
    image, target = load_sample(sample, *steps, seed=seed)
    assert image.shape == (3, 128, 128)
    assert set(target["labels"].tolist()) >= {
        channel + 1 for channel in range(3) if image[channel].max() == 255
    }
    for box, label, mask in zip(target["boxes"], target["labels"], target["masks"], strict=True):
        rows, columns = mask.nonzero().T
        tight = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (box - tight).abs().max() <= 0.51
        assert mask[image[label - 1] > 200].all()
        assert not mask[image[label - 1] < 40].any()


def test_a_crop_drops_the_instances_that_it_removes_from_every_field():
    masks = np.zeros((5, 20, 20), np.uint8)
    masks[0, 2:5, 2:5] = masks[1, 15:, 15:] = masks[2, 8:14, 8:14] = 1
    masks[3, 19, :] = masks[3, :, 19] = 1  # Its box overlaps the crop, but none of its pixels do.
    sample = make_sample(np.zeros((20, 20, 3), np.uint8), masks)
    sample.boxes[4] = 5, 5, 15, 15  # An instance that never had a mask.
    kept = FixedCrop(0, 0, 10, 10)(sample, np.random.default_rng(0))
    assert (kept.labels.tolist(), kept.category_ids.tolist(), len(kept.iscrowd)) == (
        [1, 3, 5],
        [10, 30, 50],
        3,
    )
    assert kept.boxes.tolist() == [[2, 2, 5, 5], [8, 8, 10, 10], [5, 5, 10, 10]]
    assert kept.masks.areas().tolist() == [9, 4, 0]
    assert len(sample.labels) == 5


MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_FLOAT, NORMALIZE = v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)


@pytest.mark.parametrize(
    ("steps", "torchvision_steps", "tolerance"),
    [
        ([ToFloat(), ToFloat()], [TO_FLOAT], 1e-6),
        ([ToFloat(), Normalize(), Pad(multiple=32)], [TO_FLOAT, NORMALIZE, v2.Pad([0, 0, 14, 2])], 1e-5),
        (
            [Pad((32, 1), fill=114), ToFloat(), Normalize()],
            [v2.Pad([0, 0, 0, 2], 114), TO_FLOAT, NORMALIZE],
            1e-5,
        ),
        (
            [ToFloat(), Resize(45), Resize(21)],
            [TO_FLOAT, v2.Resize(45, antialias=True), v2.Resize(21, antialias=True)],
            2 / 255,
        ),
        (
            [ToFloat(), Pad(50, fill=0.5), Resize(80)],
            [TO_FLOAT, v2.Pad([0, 0, 0, 20], 0.5), v2.Resize(80)],
            2 / 255,
        ),
    ],
)
def test_values_follow_the_order_of_the_steps(steps, torchvision_steps, tolerance):
    sample = make_noise_sample(30, 50)
    torch.testing.assert_close(
        load_sample(sample, *steps)[0],
        v2.Compose(torchvision_steps)(convert_to_tensor(sample)),
        atol=tolerance,
        rtol=0,
    )


def test_to_float_stays_within_zero_and_one():
    image, _ = load_sample(make_noise_sample(40, 40), ToFloat())
    assert (image.min(), image.max()) == (0, 1)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Resize(0), "positive whole"),
        (lambda: Resize((640, 640)), r"ResizeExact\(\(640, 640\)\)"),
        (lambda: Resize([]), "positive whole"),
        (lambda: Resize(80.5), "positive whole"),
        (lambda: RandomCrop((1, 2, 3)), "height, width"),
        (lambda: RandomFlip(2), "between 0 and 1"),
        (lambda: ScaleJitter(64, (2, 1)), "scale_range"),
        (lambda: Normalize(std=0), "positive"),
        (lambda: Normalize([1, 2]), "one number or three"),
        (lambda: load_sample(make_noise_sample(9, 9), Normalize()), "ToFloat"),
        (lambda: load_sample(make_noise_sample(9, 9), Pad(16, fill=0.5)), "whole numbers"),
    ],
)
def test_bad_arguments(create, message):
    with pytest.raises(ValueError, match=message):
        create()
