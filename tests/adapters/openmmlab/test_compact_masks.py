import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_values import to_plain_values

from fastload import InstanceMasks
from fastload.adapters.mmdet import CompactMasks
from fastload.adapters.mmdet.framework import IS_VERSION_2, structures
from fastload.adapters.mmdet.masks import BitmapMasks, to_bitmap_masks

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
]
needs_version_3 = pytest.mark.skipif(IS_VERSION_2, reason="mmdet 2 has no such method")


def make_mask_pair(seed=0, count=4, height=37, width=53):
    rng = np.random.default_rng(seed)
    dense = np.zeros((count, height, width), np.uint8)
    for mask in dense[1:]:
        top, left = rng.integers(height), rng.integers(width)
        region = mask[top : top + height // 2, left : left + width // 2]
        region[...] = rng.random(region.shape) < 0.7
    return BitmapMasks(dense.copy(), height, width), to_bitmap_masks(InstanceMasks.from_numpy(dense))


def is_compact(masks):
    return isinstance(masks, CompactMasks) and masks.compact is not None


sides = st.integers(1, 150)
operations = st.one_of(
    st.tuples(st.just("resize"), st.tuples(sides, sides)),
    st.tuples(st.just("rescale"), st.tuples(st.integers(100, 200), st.integers(60, 200)) | st.floats(0.6, 2)),
    st.tuples(st.just("flip"), st.sampled_from(["horizontal", "vertical", "diagonal"])),
    st.tuples(st.just("pad"), st.tuples(sides, sides), st.sampled_from([0, 0, 0, 1])),
    st.tuples(st.just("crop"), st.lists(st.integers(-9, 70), min_size=4, max_size=4).map(np.array)),
    st.tuples(st.just("expand"), sides, sides, st.integers(0, 9), st.integers(0, 9)),
    st.tuples(st.just("__getitem__"), st.lists(st.integers(-1, 2)) | st.integers(-2, 2) | st.slices(4)),
)


@given(st.integers(0, 1000), st.lists(operations, max_size=5))
def test_operation_chain_matches_dense_results_and_errors(seed, chain):
    dense, compact = make_mask_pair(seed)
    for name, *args in chain:
        try:
            dense = getattr(dense, name)(*args)
        except Exception as error:
            with pytest.raises(type(error)):
                getattr(compact, name)(*args)
            return
        compact = getattr(compact, name)(*args)
    assert len(compact) == len(dense)
    assert to_plain_values(compact.areas) == to_plain_values(dense.areas)
    box_args = () if IS_VERSION_2 else ("hbox",)
    assert to_plain_values(compact.get_bboxes(*box_args)) == to_plain_values(dense.get_bboxes(*box_args))
    assert to_plain_values(compact) == to_plain_values(dense)


def test_common_operations_and_copies_keep_masks_compact():
    _, masks = make_mask_pair()
    masks = masks.rescale((200, 100)).resize((90, 70)).flip().crop(np.array([3, 4, 60, 80])).pad((96, 96))
    masks = pickle.loads(pickle.dumps(copy.deepcopy(masks.expand(99, 99, 1, 2)[np.array([2, 1])])))
    assert masks.to_tensor(torch.bool, "cpu").shape == (len(masks.areas), 99, 99)
    assert is_compact(masks)


@pytest.mark.parametrize(
    "index",
    [torch.tensor([1]), torch.tensor([3, 0]), torch.tensor([True, False, True, True]), np.int64(2), [], ...],
)
def test_indexing_follows_numpy(index):
    dense, compact = make_mask_pair()
    assert to_plain_values(compact[index]) == to_plain_values(dense[index])


@pytest.mark.parametrize(
    "operation",
    [
        lambda masks: masks.resize((50, 60), "bilinear"),
        lambda masks: masks.translate((37, 53), 5),
        lambda masks: masks.rotate((37, 53), 20),
        lambda masks: masks.shear((37, 53), 0.2),
        lambda masks: list(masks),
        lambda masks: type(masks)([np.ones((3, 4), np.uint8)], 3, 4).flip(),
    ],
)
def test_other_operations_use_dense_code(operation):
    dense, compact = make_mask_pair()
    assert to_plain_values(operation(compact)) == to_plain_values(operation(dense))


@pytest.mark.parametrize("size", [(37, 53), (300, 400)])
def test_in_place_writes_persist_and_are_isolated(size):
    dense, compact = make_mask_pair(0, 4, *size)
    before, sibling, shallow = to_plain_values(dense.flip()), compact.flip(), copy.copy(compact[:])
    for masks in (dense, compact):
        masks.masks[0, 2:9] = 7
        next(iter(masks))[0] = 3
        masks.to_ndarray()[1] = 0
    assert to_plain_values(compact.flip()) == to_plain_values(dense.flip())
    assert to_plain_values(sibling) == before
    copy.copy(shallow).masks[:] = 5
    assert (shallow.masks == 5).all()
    compact.masks = np.ones((1, *size), np.uint8)
    assert len(compact) == 1


@needs_version_3
def test_cat_accepts_compact_and_dense_masks():
    (dense, compact), (other_dense, other) = make_mask_pair(0), make_mask_pair(1)
    expected = to_plain_values(dense.cat([dense, dense[[]], other_dense.flip()]))
    assert is_compact(joined := compact.cat([compact, compact[[]], other.flip()]))
    assert to_plain_values(joined) == expected == to_plain_values(compact.cat([compact, other_dense.flip()]))


@needs_version_3
def test_masks_stay_compact_through_instance_data_and_preprocessor():
    from mmdet.models import DetDataPreprocessor
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    def preprocess(masks):
        sample = DetDataSample(gt_instances=InstanceData(masks=masks)[torch.tensor([3, 1])])
        batch = {"inputs": [torch.zeros(3, 37, 53)], "data_samples": [sample]}
        preprocessor = DetDataPreprocessor(pad_size_divisor=32, pad_mask=True)
        return preprocessor(batch, training=True)["data_samples"][0].gt_instances.masks

    dense, compact = map(preprocess, make_mask_pair())
    assert is_compact(compact)
    assert to_plain_values(compact) == to_plain_values(dense)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32])
def test_to_tensor_returns_a_copy(device, dtype):
    dense, compact = make_mask_pair(0, 4, 300, 400)
    compact.to_tensor(dtype, device).fill_(1)
    assert torch.equal(compact.to_tensor(dtype, device), dense.to_tensor(dtype, device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("binarize", [True, False])
@pytest.mark.parametrize(
    ("proposals", "size"), [(0, (40, 50)), (1, (40, 50)), (40, (40, 50)), (24, (900, 1300))]
)
def test_mask_targets_are_bit_identical(device, binarize, proposals, size, monkeypatch):
    dense, compact = make_mask_pair(3, 11, *size)
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(-0.1, 1.1, (proposals, 2, 2)), axis=1) * size[::-1]
    args = corners.reshape(-1, 4).astype(np.float32), (28, 14), rng.integers(11, size=proposals), device
    expected, sizes, roi_align = (
        dense.crop_and_resize(*args, binarize=binarize),
        [0],
        structures.roi_align,
    )
    monkeypatch.setattr(
        structures, "roi_align", lambda masks, *args: sizes.append(masks.numel()) or roi_align(masks, *args)
    )
    assert to_plain_values(compact.crop_and_resize(*args, binarize=binarize)) == to_plain_values(expected)
    assert is_compact(compact)
    assert max(sizes) <= 1 << 22
