"""A cached sample is what the dataset would have returned."""

import collections
import dataclasses
import datetime
import enum
import os
import pickle
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from cacheable_datasets import (
    ListDataset,
    assert_identical,
    assert_same_samples,
    list_problem_messages,
    read_all,
    read_loader_epoch,
)
from generated_coco import list_real_images, make_random_masks
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torchvision import tv_tensors

from fastload import CachedDataset, InstanceMasks
from fastload.cache.serialization.codec import Codec, Encoded

Pair = collections.namedtuple("Pair", "image target")
RNG = np.random.default_rng(0)
PHOTO = RNG.integers(0, 256, (40, 60, 3), np.uint8)


class Category(enum.Enum):
    CAR = 1


@dataclasses.dataclass(frozen=True)
class Scene:
    tracks: np.ndarray
    category: Category


class Boxes:
    __slots__ = ("corners", "size")

    def __init__(self, corners, size):
        self.corners, self.size = corners, size


def create_palette_mask(alpha=False):
    image = Image.fromarray(np.array([[0, 1], [2, 255]], np.uint8)).convert("P")
    image.putpalette([*range(256)] * (4 if alpha else 3), "RGBA" if alpha else "RGB")
    return image


VALUES = {
    "plain": [
        None,
        True,
        1,
        2**80,
        -0.0,
        float("nan"),
        1j,
        "é\udc80",
        b"x",
        bytearray(b"y"),
        (),
        {1: 1, "1": 2},
    ],
    "sets": [{1, 2}, frozenset({3}), range(3), slice(1, 2)],
    "layouts": [
        PHOTO,
        PHOTO.T,
        PHOTO[::-1, ::2],
        np.asfortranarray(PHOTO),
        np.broadcast_to(PHOTO[0], (9, 60, 3)),
    ],
    "dtypes": [PHOTO.astype(dtype) for dtype in ("?", ">i4", "f2", "c8", "U3", "S2", "M8[s]", "O")],
    "structured": np.array([(1, (2.0, 3.0), "a")], [("id", "i2"), ("xy", "f4", 2), ("name", "U2")]),
    "ragged": np.array([[1], [2, 3]], object),
    "scalars": [np.int64(1), np.float64(0.5), np.bool_(True), np.str_("a"), np.array(2), torch.tensor(3)],
    "subclasses": [np.ma.masked_less(PHOTO, 9), np.rec.array([(1, 2.0)], names="a,b")],
    "empty": [
        np.zeros((0, 4), "f4"),
        torch.zeros(0, 5, 7, dtype=torch.uint8),
        np.zeros((0, 0, 0)),
        {"image_id": 1},
    ],
    "tensors": [
        torch.from_numpy(PHOTO).permute(2, 0, 1),
        torch.arange(900).to(torch.bfloat16),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        torch.Size([1, 2]),
        torch.float16,
    ],
    "tv_tensors": [
        tv_tensors.Image(torch.from_numpy(PHOTO).permute(2, 0, 1)),
        tv_tensors.Mask(make_random_masks(RNG, 3, 40, 60)),
        tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(40, 60)),
    ],
    "pillow": [
        *(Image.fromarray(PHOTO).convert(mode) for mode in ("RGB", "RGBA", "L", "1", "I", "F", "CMYK", "P")),
        create_palette_mask(),
        create_palette_mask(alpha=True),
    ],
    "containers": [
        Pair(PHOTO, {"a": [(1,)]}),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], 3),
    ],
    "classes": [
        Scene(PHOTO, Category.CAR),
        Boxes(torch.ones(1, 4), (1, 2)),
        Path("a/b"),
        datetime.date(2020, 1, 2),
    ],
}


@pytest.mark.parametrize("name", VALUES)
def test_every_value_type_round_trips_as_a_hit(name, path, no_checks):
    dataset = ListDataset([VALUES[name]] * 2)
    cached = CachedDataset(dataset, path)
    assert_same_samples(cached, dataset, epochs=2)
    assert (cached.stats().hits, cached.stats()["misses"], cached.stats().entries) == (2, 2, 2)


@st.composite
def generate_array_views(draw):
    dtype = draw(arrays.scalar_dtypes())
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=14))
    array = draw(arrays.arrays(dtype, shape))  # Mostly one fill value, as masks are.
    if array.ndim and draw(st.booleans()):
        array[: len(array) // 2] = np.zeros((), dtype)
    steps = tuple(slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape)
    return np.asarray(array[steps]).transpose(draw(st.permutations(range(array.ndim))))


@given(generate_array_views())
def test_any_array_round_trips(array):
    codec = Codec()
    restored = codec.decode(codec.encode(array).copy())
    assert_identical(restored, array)
    assert restored.flags.writeable


@given(
    st.integers(0, 2**32), st.sampled_from(["?", "u1", "i8", "f4"]), st.sampled_from([1, 255]), st.booleans()
)
def test_mask_with_one_outlier_pixel_round_trips(seed, dtype, value, has_outlier):
    rng = np.random.default_rng(seed)
    masks = (make_random_masks(rng, *rng.integers(2, 50, 3)) * value).astype(dtype)
    masks.flat[rng.integers(masks.size)] = 7 if has_outlier else 0
    codec = Codec()
    assert_identical(codec.decode(codec.encode(masks).copy()), masks)


@pytest.mark.parametrize("dtype", ["?", "u1", "f4"])
@pytest.mark.parametrize("instances_last", [False, True])
def test_masks_are_stored_compactly(dtype, instances_last):
    masks = make_random_masks(RNG, 12, 200, 300).astype(dtype)
    masks = np.ascontiguousarray(masks.transpose(1, 2, 0)) if instances_last else masks
    cached = CachedDataset(ListDataset([masks, torch.from_numpy(masks)]))
    assert_same_samples(cached, cached.dataset)
    assert cached.stats().bytes < 2 * masks.size / 7


def test_a_transposed_array_keeps_its_strides():
    cached = CachedDataset(ListDataset([PHOTO.transpose(2, 0, 1)]))
    assert [cached[0].strides for _ in range(2)] == [(1, 180, 3)] * 2


def test_shared_and_cyclic_references_are_preserved():
    sample = {"boxes": PHOTO, "same": PHOTO}
    sample["self"] = sample
    cached = CachedDataset(ListDataset([sample]))
    for actual in (cached[0] for _ in range(40)):
        assert actual["boxes"] is actual["same"]
        assert actual["self"] is actual
    assert cached.stats().checks


def shift_in_place(sample):
    sample["boxes"] += 1
    sample["image"][:] = 0
    sample["names"].append("x")
    return sample


class AllocatingDataset:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {"boxes": torch.zeros(2, 4), "image": np.ones((4, 4)), "names": []}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_edits_in_place_do_not_reach_the_cache(path, workers, start_method):
    cached = CachedDataset(AllocatingDataset(), path, transform=shift_in_place)
    loader = torch.utils.data.DataLoader(cached, None, **workers)
    for _ in range(3):
        (sample,) = loader
        assert (sample["boxes"].unique().tolist(), sample["names"]) == ([1], ["x"])
    assert cached.stats().hits == 2


def test_edits_of_the_datasets_own_objects_accumulate_as_unwrapped(path):
    def create_dataset():
        return ListDataset([{"boxes": torch.zeros(2, 4), "image": PHOTO.copy(), "names": []}], shift_in_place)

    assert_same_samples(CachedDataset(create_dataset(), path), create_dataset())


class FileListDataset:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_rotation_matches_the_decoder(tmp_path, orientation, path):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PHOTO).save(file := str(tmp_path / "rotated.jpg"), exif=exif)
    pillow, opencv = FileListDataset([file], Image.open), FileListDataset([file], cv2.imread)
    assert np.array(pillow[0]).shape == (40, 60, 3)
    assert opencv[0].shape == ((60, 40, 3) if orientation == 6 else (40, 60, 3))
    for dataset in (pillow, opencv):
        assert_same_samples(cached := CachedDataset(dataset, path), dataset)
    assert cached.stats().hits == 2
    assert CachedDataset(pillow, path)[0].getexif()[274] == orientation


def test_a_palette_png_keeps_its_ids(tmp_path, path):
    create_palette_mask().save(tmp_path / "mask.png")
    dataset = FileListDataset([tmp_path / "mask.png"], Image.open)
    assert_same_samples(cached := CachedDataset(dataset, path), dataset)
    assert np.array(cached[0]).tolist() == [[0, 1], [2, 255]]


def test_real_image_files(real_data, path):
    files = list_real_images(real_data)
    dataset = FileListDataset(files, lambda file: Image.open(file).copy())
    assert_same_samples(cached := CachedDataset(dataset, path), dataset, epochs=2)
    assert cached.stats().entries > 0.9 * len(files) > 20


def test_samples_from_pickle_files_are_cached(tmp_path, path):
    files = [tmp_path / f"{index}.pkl" for index in range(4)]
    for file in files:
        scene = {"id": file.stem, "trajs": RNG.random((5, 91, 10), "f4"), "types": np.array(["car", "bus"])}
        file.write_bytes(pickle.dumps(scene))
    dataset = FileListDataset(files, lambda file: pickle.loads(file.read_bytes()))
    assert_same_samples(cached := CachedDataset(dataset, path), dataset)
    assert cached.stats().hits == 8


def test_detection_dataset_samples_round_trip(dataset):
    cached = CachedDataset(dataset)
    for actual, expected in zip([*cached, *cached], [*dataset, *dataset], strict=True):
        assert isinstance(actual.masks, InstanceMasks)
        assert_identical([actual.image, actual.masks.to_numpy()], [expected.image, expected.masks.to_numpy()])


def test_class_is_decoded_only_after_the_dataset_has_returned_it(disk, no_checks):
    items = [1, Boxes(1, 2), Boxes(3, 4), 2]
    read_all(CachedDataset(ListDataset(items), disk))
    cached = CachedDataset(ListDataset(items), disk)
    assert_identical(read_all(cached), items)
    assert (cached.stats().hits, cached.stats().checks) == (4, 1)


def test_a_forged_record_cannot_call_anything(tmp_path):
    class ForgedSample:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir, which is not allowed"):
        Codec().decode(Encoded(pickle.dumps(ForgedSample()), [], []))
    cached = CachedDataset(ListDataset([ForgedSample()]))
    assert [type(cached[0]) for _ in range(2)] == [ForgedSample] * 2
    assert not (tmp_path / "made").exists()


def test_unstorable_value_is_loaded_uncached_with_one_warning(caplog):
    items = [1, threading.Lock(), lambda: 1, 2]
    cached = CachedDataset(ListDataset(items), methods=["__getitem__"])
    assert [read_all(cached) for _ in range(2)] == [items] * 2
    assert cached.stats().entries == 2
    (message,) = list_problem_messages(caplog)
    assert "ListDataset.__getitem__(1,)#0 cannot be stored" in message


def test_classes_with_the_same_name_are_distinguished():
    items = [collections.namedtuple("Row", field)(1) for field in "abc"]
    cached = CachedDataset(ListDataset(items))
    assert [sample._fields for sample in [*cached, *cached]] == [("a",), ("b",), ("c",)] * 2


def test_users_classes_reach_spawned_workers_as_hits():
    cached = CachedDataset(ListDataset([Scene(PHOTO + index, Category.CAR) for index in range(6)]))
    expected = read_all(cached)
    assert_identical(read_loader_epoch(cached, num_workers=1, multiprocessing_context="spawn"), expected)
    assert cached.stats().hits == 6
