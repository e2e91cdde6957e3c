import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from plain_values import read_epoch, seed_all, to_plain_values
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.io import decode_image
from torchvision.ops import masks_to_boxes
from torchvision.transforms import InterpolationMode, v2

from fastload import CachedDataset, SharedCollate
from fastload.memory import mask_pool
from fastload.memory.mask_pool import find_source_masks

needs_pagemap = pytest.mark.skipif(not mask_pool._kernel_reports_writes(), reason="needs Linux's pagemap")
COMMON_STEPS = [
    v2.RandomHorizontalFlip(),
    v2.RandomResize(300, 340),
    v2.RandomCrop(280),
    v2.SanitizeBoundingBoxes(),
]


class Pedestrians(Dataset):
    """Shaped like the Penn-Fudan tutorial's: one PNG of instance ids for each image."""

    def __init__(self, directory, transforms):
        self.directory, self.transforms = directory, transforms
        self.names = sorted(path.name for path in (directory / "images").iterdir())

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        image, ids = (decode_image(self.directory / part / self.names[index]) for part in ("images", "masks"))
        masks = (ids == ids.unique()[1:, None, None]).to(torch.uint8)
        boxes = tv_tensors.BoundingBoxes(masks_to_boxes(masks), format="XYXY", canvas_size=image.shape[1:])
        target = {"boxes": boxes, "masks": tv_tensors.Mask(masks), "image_id": index}
        target["labels"] = torch.ones(len(masks), dtype=torch.int64)
        image = tv_tensors.Image(image)
        return (image, target) if self.transforms is None else self.transforms(image, target)


@pytest.fixture(scope="module")
def pedestrians(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("pedestrians"), np.random.default_rng(0)
    for index in range(3):
        ids = np.zeros((151 + index, 190 + 7 * index), np.uint8)
        for instance in range(1, 4 + index):
            top, left = rng.integers(0, 120, 2)
            ids[top : top + 30, left : left + 60][rng.random((30, 60)) < 0.8] = instance
        for part, pixels in (("masks", ids), ("images", rng.integers(0, 255, (*ids.shape, 3), np.uint8))):
            (directory / part).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(directory / part / f"{index}.png")
    return directory


def invert_in_place(image, target):
    target["masks"][:, :9] ^= 1
    return image, target


sides = st.integers(20, 320)
steps = st.one_of(
    st.builds(v2.Resize, st.tuples(sides, sides) | sides, st.sampled_from(list(InterpolationMode)[:3])),
    st.builds(v2.ScaleJitter, st.tuples(sides, sides), st.just((0.5, 2))),
    st.builds(v2.RandomShortestSize, sides, st.just(400)),
    st.builds(v2.RandomResizedCrop, sides),
    st.builds(v2.CenterCrop, st.tuples(sides, sides)),
    st.builds(v2.RandomCrop, sides, pad_if_needed=st.just(True)),
    st.builds(
        v2.Pad,
        st.sampled_from([3, [2], [1, 5], [1, 2, 3, 4], [-2, 3]]),
        st.sampled_from([0, 1, {tv_tensors.Image: 9, "others": 0}, {tv_tensors.Mask: 1, "others": 0}]),
    ),
    st.sampled_from(
        [
            *(
                v2.RandomHorizontalFlip(),
                v2.RandomVerticalFlip(),
                v2.SanitizeBoundingBoxes(),
                v2.RandomIoUCrop(),
            ),
            *(
                v2.RandomZoomOut(side_range=(1, 2)),
                v2.RandomPhotometricDistort(),
                v2.ToDtype(torch.float32, True),
            ),
            v2.RandomChoice([v2.RandomHorizontalFlip(), v2.RandomApply([v2.Resize(99)])]),
            v2.ToDtype({tv_tensors.Mask: torch.bool, "others": None}),
            *(v2.RandomRotation(20), v2.ToImage(), v2.GaussianBlur(3), v2.RandomGrayscale(), invert_in_place),
        ]
    ),
)


@settings(max_examples=80)
@given(st.lists(steps, min_size=1, max_size=4), st.integers(0, 99))
def test_v2_step_chain_matches_dense_masks(pedestrians, chain, seed):
    mask_pool.expand_masks.__self__._has_seen_user_write = (
        False  # An earlier write would keep all masks dense.
    )
    baseline = Pedestrians(pedestrians, v2.Compose(chain))
    assert read_epoch(CachedDataset(baseline, max_bytes=1 << 20), seed) == read_epoch(baseline, seed)


@needs_pagemap
@pytest.mark.parametrize("as_argument", [False, True])
def test_masks_stay_compact_through_the_steps_and_the_pipe(
    as_argument, pedestrians, monkeypatch, fork_start_method
):
    monkeypatch.setattr(mask_pool.expand_masks.__self__, "_has_seen_user_write", False)
    transforms = v2.Compose([*COMMON_STEPS, v2.ToDtype(torch.float32, True), v2.ToPureTensor()])
    baseline = Pedestrians(pedestrians, transforms)
    cached = (
        CachedDataset(Pedestrians(pedestrians, None), transform=transforms)
        if as_argument
        else CachedDataset(baseline)
    )

    def read_batches(dataset, collate):
        seed_all(0)
        return list(DataLoader(dataset, num_workers=1, collate_fn=collate))

    monkeypatch.setattr("fastload.cache.counters.Counters.should_spot_check", lambda _: False)
    read_epoch(cached)  # A miss or a spot check has the dataset's own dense masks.
    shared = read_batches(cached, SharedCollate(list))
    assert to_plain_values(shared) == to_plain_values(read_batches(baseline, list))
    masks = [target["masks"].numpy() for ((_, target),) in shared if len(target["masks"])]
    assert masks
    assert all(find_source_masks(array) is not None for array in masks)


def test_masks_that_a_worker_edits_arrive_edited(pedestrians, fork_start_method):
    def collate(samples):
        return invert_in_place(*samples[0])

    baseline = Pedestrians(pedestrians, v2.Resize(300))
    loader = DataLoader(CachedDataset(baseline), num_workers=1, collate_fn=SharedCollate(collate))
    assert to_plain_values(list(loader)) == to_plain_values(
        [collate([sample]) for sample in Subset(baseline, range(3))]
    )


@pytest.mark.parametrize("patch_compose", [False, True])
def test_a_method_that_is_set_on_a_step_runs_on_dense_masks(patch_compose, pedestrians, monkeypatch):
    monkeypatch.setattr(mask_pool.expand_masks.__self__, "_has_seen_user_write", False)
    chain = v2.Compose([v2.Resize(300), flip := v2.RandomHorizontalFlip(1)])
    if patch_compose:
        chain.forward = flip
    else:
        flip.transform = lambda value, _: 1 - value if type(value) is tv_tensors.Mask else value
    baseline = Pedestrians(pedestrians, chain)
    cached = CachedDataset(baseline)
    assert read_epoch(cached) == read_epoch(cached) == read_epoch(baseline)


def test_padding_that_repeats_pixels(pedestrians):
    baseline = [Pedestrians(pedestrians, None)[0][1]["masks"]]
    pad = v2.Pad(60, padding_mode="reflect")
    assert to_plain_values(CachedDataset(baseline, transform=pad)[0]) == to_plain_values(pad(baseline[0]))


def test_class_maps_keep_their_values():
    baseline = [tv_tensors.Mask(torch.arange(90_000).reshape(1, 300, 300).to(torch.uint8))]
    assert read_epoch(CachedDataset(baseline, transform=v2.RandomVerticalFlip(0))) == read_epoch(baseline)


def make_coco(source, transforms=None):
    return CocoDetection(source.directory / "images", source.json_path, transforms=transforms)


def make_wrapped_coco(source):
    steps = v2.Compose([v2.ToImage(), v2.Resize(300), v2.RandomHorizontalFlip(), v2.RandomCrop(280)])
    return wrap_dataset_for_transforms_v2(make_coco(source, steps), ("boxes", "labels", "masks", "image_id"))


@pytest.mark.parametrize("make_dataset", [make_coco, make_wrapped_coco])
def test_coco_inside_and_outside_a_subset(make_dataset, shared_source):
    def find_coco_api(dataset):
        """Search as torchvision's detection references do, to evaluate and to group by aspect ratio."""
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        return dataset.coco if isinstance(dataset, CocoDetection) else None

    baseline = Subset(make_dataset(shared_source), [4, 2, 0])
    for cached in (CachedDataset(baseline), Subset(CachedDataset(baseline.dataset), baseline.indices)):
        assert find_coco_api(cached) is baseline.dataset.coco
        assert [read_epoch(cached, seed) for seed in range(3)] == [
            read_epoch(baseline, seed) for seed in range(3)
        ]


def test_copies_are_cached_datasets(shared_source):
    cached = CachedDataset(make_coco(shared_source))
    for other in (cached, copy.copy(cached), copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        assert (type(other), isinstance(other, CocoDetection)) == (CachedDataset, True)
    assert not isinstance(CachedDataset([1]), list)


def test_wrong_wrapping_order_raises(shared_source):
    with pytest.raises(TypeError, match="the other order"):
        wrap_dataset_for_transforms_v2(CachedDataset(make_coco(shared_source)))
