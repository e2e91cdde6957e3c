import copy
import os
import pickle
import sys
from itertools import islice

import checkouts
import framework_stubs
import numpy as np
import pytest
from PIL import Image
from plain_values import seed_all, to_plain_values
from snippets import get_snippet, run_python

from fastload import DevicePrefetcher, RandomnessError, SharedCollate
from fastload.adapters.detectron2 import CachedMapper


@pytest.fixture(scope="module")
def framework():
    checkout = os.environ.get("FASTLOAD_DETECTRON2")
    return checkouts.load_detectron2(checkout) if checkout else framework_stubs.make_detectron2_stub()


def map_samples(mapper, source, seed=0):
    seed_all(seed)
    return to_plain_values(list(map(mapper, checkouts.load_dataset_dicts(source.directory))))


@pytest.mark.parametrize("formats", [("polygon", "BGR"), ("bitmask", "RGB"), ("polygon", "L")])
def test_images_are_cached_before_augmentation(formats, framework, source, tmp_path):
    map_samples(CachedMapper(framework.mapper((40,), 200), tmp_path / "cache"), source)
    baseline = framework.mapper((40, 50), 200, *formats)
    cached, read_image = CachedMapper(baseline, tmp_path / "cache"), framework.utils.read_image
    assert [map_samples(cached, source, seed) for seed in range(3)] == [
        map_samples(baseline, source, seed) for seed in range(3)
    ]
    assert map_samples(cached, source, 0) != map_samples(cached, source, 1)
    assert cached.stats().misses == (0 if "BGR" in formats else 9)
    assert (framework.utils.read_image, cached.image_format) == (read_image, formats[1])


def test_a_changed_or_rotated_image(framework, source):
    cached = CachedMapper(baseline := framework.mapper((40,), 200))
    map_samples(cached, source)
    exif = Image.Exif()
    exif[274] = 3
    Image.open(source.get_image_path(1)).save(source.get_image_path(1), exif=exif)
    assert map_samples(cached, source) == map_samples(baseline, source)
    assert cached.stats().misses == 10


def test_a_function_that_imports_read_image_and_may_drop_a_sample(framework, source, monkeypatch):
    def mapper(record):
        return read_image(record["file_name"], "BGR") if np.random.rand() < 0.5 else None  # noqa: F821

    monkeypatch.setitem(globals(), "read_image", framework.utils.read_image)
    cached = CachedMapper(mapper)
    assert map_samples(cached, source) == map_samples(cached, source) == map_samples(mapper, source)
    assert cached.stats().hits == cached.stats().misses > 0


def test_replacing_read_image_invalidates_the_cache(framework, source, tmp_path, monkeypatch):
    map_samples(CachedMapper(baseline := framework.mapper((40,), 200), tmp_path / "cache"), source)
    original_reader = framework.utils.read_image
    monkeypatch.setattr(
        framework.utils, "read_image", lambda file_name, format: 255 - original_reader(file_name, format)
    )
    assert map_samples(CachedMapper(baseline, tmp_path / "cache"), source) == map_samples(baseline, source)


def test_a_replaced_read_image_with_other_arguments_and_results(framework, source, monkeypatch):
    def mapper(record):
        name, read = record["file_name"], framework.utils.read_image
        return read(name), read(name, gain=2), read(name, gain=np.arange(3)), read([name])

    def read_image(path, mode="BGR", gain=1):
        return original_reader(path if isinstance(path, str) else path[0], mode) * gain, mode

    original_reader = framework.utils.read_image
    monkeypatch.setattr(framework.utils, "read_image", read_image)
    cached = CachedMapper(mapper)
    assert map_samples(cached, source) == map_samples(cached, source) == map_samples(mapper, source)
    assert cached.stats().hits == 18


def test_random_read_image_raises(framework, source, monkeypatch):
    monkeypatch.setattr(framework.utils, "read_image", lambda file_name: np.random.rand(2, 2))
    cached = CachedMapper(lambda name: framework.utils.read_image(name))
    with pytest.raises(RandomnessError):
        list(map(cached, [source.get_image_path(1)] * 2000))


def test_a_copy_has_its_own_settings(framework):
    cached = CachedMapper(framework.mapper((40,), 200))
    copy.copy(cached).image_format = "L"
    assert cached.image_format == "BGR"


def test_mapper_is_picklable(framework, source):
    assert pickle.loads(pickle.dumps(CachedMapper(len)))({"a": 1}) == 1


def test_batches_through_workers(framework, source, fork_start_method):
    def read_batches(mapper, use_shared_collate=False):
        seed_all(0)
        loader = framework.loader(checkouts.load_dataset_dicts(source.directory), mapper, 2)
        if use_shared_collate:
            loader.dataset.collate_fn = SharedCollate(loader.dataset.collate_fn)
        return to_plain_values(list(islice(loader, 20)))

    cached = CachedMapper(baseline := framework.mapper((40, 50), 200))
    assert read_batches(cached, use_shared_collate=True) == read_batches(baseline)
    assert cached.stats().hits > cached.stats().misses


def test_prefetching(framework, source, device, fork_start_method):
    loader = framework.loader(checkouts.load_dataset_dicts(source.directory), framework.mapper((40,), 200), 1)
    sample = next(iter(DevicePrefetcher(loader, device)))[0]
    tensors = sample["image"], sample["instances"].gt_boxes.tensor, sample["instances"].gt_classes
    assert {tensor.device for tensor in tensors} == {device}
    with pytest.raises(TypeError, match="non_blocking"):
        sample["instances"].to(device, non_blocking=True)


def test_documented_snippet(framework, source, monkeypatch, fork_start_method):
    """Both builders are mocked, so that the snippet needs no config."""
    dicts, baseline = checkouts.load_dataset_dicts(source.directory), framework.mapper((40,), 200)

    def build(mapper):
        monkeypatch.undo()
        return framework.loader(dicts, mapper, 1)

    builders = {
        "DatasetMapper": lambda cfg, is_train: baseline,
        "build_detection_train_loader": lambda cfg, mapper: build(mapper),
    }
    for name, builder in builders.items():
        monkeypatch.setattr(sys.modules["detectron2.data"], name, builder, raising=False)
    loader = run_python(get_snippet("docs/detectron2.md", "CachedMapper("), cfg=None)["loader"]
    assert [sorted({"image", "instances"} & set(sample)) for sample in next(iter(loader))] == [
        ["image", "instances"]
    ] * 2
