"""The loader's target formats, mask options, samplers and collate function."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from colored_shapes import make_noise_sample
from generated_coco import snapshot_batch
from torch.utils.data import WeightedRandomSampler
from torchvision.ops import box_convert

from fastload import DetectionLoader, RepeatFactorSampler
from fastload import transforms as T

STEPS = [T.ScaleJitter(100, (0.6, 1.4)), T.RandomFlip()]


def load_batch(dataset, steps=STEPS, **options):
    return next(iter(DetectionLoader(dataset, 5, transforms=steps, seed=0, **options)))


def test_detr_batches(dataset):
    batch, (images, targets) = load_batch(dataset, target_format="detr"), load_batch(dataset, stack=True)
    assert torch.equal(batch["pixel_values"], images)
    for actual, pixel_mask, expected in zip(batch["labels"], batch["pixel_mask"], targets, strict=True):
        height, width = expected["image_size"]
        assert pixel_mask[:height, :width].all()
        assert pixel_mask.sum() == height * width
        boxes = box_convert(expected["boxes"], "xyxy", "cxcywh") / torch.tensor([width, height] * 2)
        torch.testing.assert_close(actual["boxes"], boxes)
        assert torch.equal(actual["class_labels"], expected["labels"] - 1)
        assert torch.equal(actual["masks"], expected["masks"])
        assert (actual["size"].tolist(), actual["orig_size"].tolist()) == (
            [height, width],
            [*expected["original_size"]],
        )


def test_ultralytics_batches(dataset):
    steps = [T.Letterbox(96)]
    batch = load_batch(dataset, steps, target_format="ultralytics")
    images, targets = load_batch(dataset, steps, stack=True, mask_stride=4)
    assert torch.equal(batch["img"], images)
    assert batch["masks"].shape == (5, 24, 24)
    for index, target in enumerate(targets):
        order, rows = target["area"].argsort(descending=True, stable=True), batch["batch_idx"] == index
        assert batch["cls"][rows, 0].tolist() == (target["labels"][order] - 1).tolist()
        torch.testing.assert_close(
            batch["bboxes"][rows], box_convert(target["boxes"][order], "xyxy", "cxcywh") / 96
        )
        expected = torch.zeros(24, 24, dtype=torch.uint8)
        for number, mask in enumerate(target["masks"][order], 1):
            expected[mask > 0] = number
        assert torch.equal(batch["masks"][index], expected)
    dense_masks = load_batch(dataset, steps, target_format="ultralytics", masks="dense")["masks"]
    assert torch.equal(dense_masks, torch.cat([target["masks"] for target in targets]))


def test_mask_stride_samples_the_centres_and_masks_can_be_left_out(dataset):
    steps = [T.ResizeExact(90)]
    for full, strided, without in zip(
        *(load_batch(dataset, steps, **options)[1] for options in ({}, {"mask_stride": 3}, {"masks": None})),
        strict=True,
    ):
        assert torch.equal(strided["masks"], full.pop("masks")[:, 1::3, 1::3])
        assert snapshot_batch(without) == snapshot_batch(full)


def test_collate_fn_gets_the_pairs(dataset):
    pairs = load_batch(dataset, collate_fn=tuple)
    assert snapshot_batch(pairs) == snapshot_batch(list(zip(*load_batch(dataset), strict=True)))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_weighted_sampler_resumes_exactly_and_repeats_get_new_augmentation(dataset, generator):
    def create_loader():
        sampler = WeightedRandomSampler([3, 1] + [0] * 8, 40, generator=generator)
        return DetectionLoader(
            dataset, 4, transforms=[T.RandomAffine(translate=0.3)], sampler=sampler, seed=0
        )

    loader, resumed = create_loader(), create_loader()
    batches = iter(loader)
    first_batches = list(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    rest = list(batches)
    assert snapshot_batch(list(resumed)) == snapshot_batch(rest)
    assert len(loader) == len(first_batches + rest) == 10
    pairs = [pair for batch in first_batches + rest for pair in zip(*batch, strict=True)]
    assert len({image.numpy().tobytes() for image, _ in pairs}) == 40
    counts = collections.Counter(target["image_id"] for _, target in pairs)
    assert counts[1000] > counts[993] == 40 - counts[1000]


def test_repeat_factors_follow_the_rarest_class():
    sample = make_noise_sample(4, 4, count=2)
    samples = [
        dataclasses.replace(sample, labels=np.array([1, 2 if index < 4 else 1])) for index in range(100)
    ]
    sampler = RepeatFactorSampler(samples, threshold=0.25)
    assert sampler.factors.tolist() == pytest.approx([2.5] * 4 + [1] * 96)
    torch.manual_seed(0)
    epochs = [list(sampler) for _ in range(200)]
    assert set(map(len, epochs)) == {len(sampler)} == {106}
    assert np.bincount(np.ravel(epochs)) / 200 == pytest.approx(sampler.factors, abs=0.12)


def test_a_state_of_release_0_1_0_resumes_with_the_same_samples(dataset):
    state = {"seed": 1, "epoch": 2, "batches": 1, "samples": 10, "batch_size": 3, "shuffle": True}
    state |= {"shard": None, "ranks": 1, "group_by_aspect": False, "balance": False}
    loader = DetectionLoader(dataset, 3, shuffle=True)
    loader.load_state_dict(state)
    assert [target["image_id"] for _, targets in loader for target in targets] == [
        951,
        937,
        986,
        972,
        944,
        965,
        993,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 4}, r"DetectionLoader\(dataset, 5, threads=4\)"),
        ({"target_format": "yolo"}, "target_format must be one of"),
        ({"masks": "index"}, "masks must be one of"),
        ({"mask_stride": 0}, "mask_stride must be at least 1"),
        ({"target_format": "detr", "collate_fn": list}, "collate_fn needs"),
        ({"sampler": [0, 10]}, "the index 10, but the dataset has 10"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        load_batch(dataset, **options)
