import pickle

import cv2
import numpy as np
import pytest
import torch
from generated_coco import make_random_masks, resize_masks_by_center
from hypothesis import given
from hypothesis import strategies as st

from fastload import InstanceMasks


def resize_dense_masks(masks, size, rule):
    if rule == "center":
        return resize_masks_by_center(masks, size)
    if rule == "opencv":
        resized = [cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST) for mask in masks]
    else:
        tensors = (torch.from_numpy(mask.copy())[None, None] for mask in masks)
        resized = [
            torch.nn.functional.interpolate(tensor, size, mode="nearest")[0, 0].numpy() for tensor in tensors
        ]
    return np.array(resized, np.uint8).reshape(len(masks), *size)


def compute_tight_box(mask):
    rows, columns = mask.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0] * 4


@pytest.mark.parametrize("rule", ["center", "opencv", "torch"])
@pytest.mark.parametrize("counts", [(0, 5), (24, 90)], ids=["few", "vectorised"])
@given(data=st.data())
def test_any_chain_equals_the_same_chain_on_dense_masks(rule, counts, data):
    def draw_integer(low, high):
        return data.draw(st.integers(low, high))

    dense = make_random_masks(
        np.random.default_rng(draw_integer(0, 999)),
        draw_integer(*counts),
        draw_integer(1, 40),
        draw_integer(1, 40),
    )
    masks = InstanceMasks.from_numpy(dense)
    for step in data.draw(st.lists(st.sampled_from(["resize", "flip", "crop", "pad", "select"]), max_size=7)):
        count, height, width = dense.shape
        if step == "resize":
            size = draw_integer(1, 90), draw_integer(1, 90)
            dense, masks = resize_dense_masks(dense, size, rule), masks.resize(size, rule)
        elif step == "flip":
            axis = draw_integer(1, 2)
            dense, masks = np.flip(dense, axis), masks.flip("vertical" if axis == 1 else "horizontal")
        elif step == "crop":
            top, left = draw_integer(0, height - 1), draw_integer(0, width - 1)
            rows, columns = draw_integer(1, height - top), draw_integer(1, width - left)
            dense = dense[:, top : top + rows, left : left + columns]
            masks = masks.crop(top, left, rows, columns)
        elif step == "pad":
            top, left, bottom, right = (draw_integer(0, 9) for _ in range(4))
            dense = np.pad(dense, [(0, 0), (top, bottom), (left, right)])
            masks = masks.pad(top, left, bottom, right)
        elif count:
            indices = data.draw(st.lists(st.integers(0, count - 1), max_size=5)) * (1 + counts[0] // 3)
            dense, masks = dense[indices], masks[indices]
    assert masks.to_numpy().dtype == np.uint8
    assert np.array_equal(masks.to_numpy(), dense)
    assert masks.areas().tolist() == dense.sum(axis=(1, 2)).tolist()
    assert masks.any().tolist() == dense.any(axis=(1, 2)).tolist()
    assert masks.boxes().tolist() == [compute_tight_box(mask) for mask in dense]
    assert np.array_equal(InstanceMasks.from_packed(*masks.packed(), masks.size).to_numpy(), dense)


@pytest.mark.parametrize("rule", ["center", "opencv", "torch"])
def test_rounding_matches_at_real_sizes(rule):
    rng = np.random.default_rng(0)
    for source_length, output_length in [(640, 1280), (640, 640), *rng.integers(1, 2500, (300, 2)).tolist()]:
        stripes = (np.arange(source_length) % 2).astype(np.uint8)
        for dense, size in (
            (stripes[None, None], (1, output_length)),
            (stripes[None, :, None], (output_length, 1)),
        ):
            resized = InstanceMasks.from_numpy(dense).resize(size, rule)
            assert np.array_equal(resized.to_numpy(), resize_dense_masks(dense, size, rule)), (
                source_length,
                output_length,
            )


@pytest.fixture
def dense():
    return make_random_masks(np.random.default_rng(1), 4, 30, 20)


def test_indexing(dense):
    masks = InstanceMasks.from_numpy(dense)
    flags = [True, False, True, False]
    for index in (slice(1, 3), [3, 0], [], np.array(flags), torch.tensor(flags), torch.tensor([1, 1])):
        expected = dense[index.numpy() if isinstance(index, torch.Tensor) else index]
        assert np.array_equal(masks[index].to_numpy(), expected)
    assert np.array_equal(masks[-1].to_numpy(), dense[3:])
    assert [instance.shape for instance in masks] == [(1, 30, 20)] * 4


def test_conversions_share_no_memory(dense):
    original = dense.copy()
    masks = InstanceMasks.from_numpy(dense)
    dense[:] = 1
    masks.to_numpy()[:] = 1
    assert torch.equal(masks.to_tensor("cpu"), torch.from_numpy(original))
    assert np.array_equal(pickle.loads(pickle.dumps(masks.flip())), original[:, :, ::-1])
    assert np.array_equal(InstanceMasks.from_numpy(original * 255), original)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda masks: masks.crop(0, 0, 31, 5), "not inside"),
        (lambda masks: masks.crop(-1, 0, 3, 5), "not inside"),
        (lambda masks: masks.pad(top=-1), "negative"),
        (lambda masks: masks.resize((0, 5)), "cannot resize"),
        (lambda masks: masks.resize((5, 5), "linear"), "rule must be"),
        (lambda masks: masks.flip("diagonal"), "direction must be"),
        (lambda masks: masks.to_numpy(np.zeros((4, 30, 21), np.uint8)), "out must be"),
        (lambda masks: InstanceMasks.from_numpy(np.zeros((3, 3))), r"\(N, H, W\)"),
    ],
)
def test_bad_arguments(dense, call, message):
    with pytest.raises(ValueError, match=message):
        call(InstanceMasks.from_numpy(dense))
