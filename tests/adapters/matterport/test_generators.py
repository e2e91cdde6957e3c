"""For the same seed, the real generators yield the same batches with an accelerated dataset."""

import copy
import importlib
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import imgaug.augmenters as iaa
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from real_mrcnn import (
    IS_UPSTREAM,
    Balloons,
    Coco,
    Nuclei,
    make_config,
    make_generator,
    model,
    seed_generators,
    utils,
)
from snippets import get_snippet, run_python

from fastload import InstanceMasks
from fastload.adapters.matterport import InputBoundCallback, accelerate
from fastload.adapters.matterport.patches import find_edited_functions
from fastload.adapters.matterport.stages import _zoom_masks

SMALL = {"IMAGE_MIN_DIM": 128, "IMAGE_MAX_DIM": 192, "RPN_ANCHOR_SCALES": (8, 16, 32, 64, 128)}
CROP = {"IMAGE_RESIZE_MODE": "crop", "IMAGE_MIN_DIM": 64, "IMAGE_MAX_DIM": 64, "IMAGE_MIN_SCALE": 1.5}
AUGMENTATIONS = {
    "none": lambda: {},
    "flip": lambda: {"augmentation": iaa.Fliplr(0.5)},
    "affine": lambda: {
        "augmentation": iaa.Sequential([iaa.Affine(rotate=(-40, 40), scale=(1, 3)), iaa.Multiply((0.5, 1.5))])
    },
    "augment": lambda: {"augment": True},
    "rois": lambda: {"random_rois": 64, "detection_targets": False},
    "exempt": lambda: {"augmentation": iaa.Fliplr(1), "no_augmentation_sources": ["coco"]},
}
upstream_only = pytest.mark.skipif(not IS_UPSTREAM, reason="the forks lack this")


def make_small_config(**settings):
    return make_config(**{**SMALL, "USE_MINI_MASK": True, **settings})


def read_batches(dataset, config, count=14, make_kwargs=dict, module=model):
    seed_generators(5)
    return list(islice(make_generator(dataset, config, module, **make_kwargs()), count)), np.random.rand()


def assert_same(first, second):
    assert type(first) is type(second)
    if isinstance(first, (list, tuple)):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(first, second, strict=True)


def assert_same_batches(dataset, config, *args, **kwargs):
    baseline, accelerated = read_batches(dataset, config, *args, **kwargs), accelerate(dataset, config)
    for _ in ("cold", "warm"):
        assert_same(read_batches(accelerated, config, *args, **kwargs), baseline)
    return accelerated


@pytest.fixture(autouse=True)
def _assert_no_logged_errors(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.mark.parametrize("use_mini_mask", [True, False])
@pytest.mark.parametrize("mode", [{}, CROP], ids=["square", "crop"])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_batches(name, mode, use_mini_mask, shared_source):
    if name in ("augment", "exempt") and not IS_UPSTREAM:
        pytest.skip("the forks lack this")
    config = make_small_config(USE_MINI_MASK=use_mini_mask, IMAGES_PER_GPU=2, MAX_GT_INSTANCES=3, **mode)
    dataset = Coco(shared_source.directory)
    dataset.image_info = [info for info in dataset.image_info if info["annotations"]]
    dataset.prepare()
    accelerated = assert_same_batches(dataset, config, 8, AUGMENTATIONS[name])
    assert accelerated.stats().hits > accelerated.stats().misses


def test_unedited_mrcnn_uses_the_equivalents(shared_source, monkeypatch):
    accelerated = accelerate(Coco(shared_source.directory, 2), config := make_small_config())
    assert find_edited_functions(model) == []
    read_batches(accelerated, config)
    called = set()
    sys.setprofile(lambda frame, *_: called.add((frame.f_globals.get("__name__"), frame.f_code.co_name)))
    try:
        read_batches(accelerated, config)
    finally:
        sys.setprofile(None)
    assert called.isdisjoint(
        (model.__name__, name) for name in ("load_image_gt", "build_rpn_targets", "mold_image")
    )


@pytest.mark.parametrize("mode", ["square", "pad64", "none"])
@pytest.mark.parametrize("values", [np.True_, np.uint8(1), np.uint8(255), np.float64(0.5), "several"])
def test_load_image_gt_for_any_masks_and_for_none(mode, values, shared_source):
    class ScaledMaskDataset(Coco):
        def load_mask(self, image_id):
            if not self.image_info[image_id]["annotations"]:
                return utils.Dataset.load_mask(self, image_id)
            masks, class_ids = super().load_mask(image_id)
            masks[:, :, 1] = False
            return masks * (np.arange(1, 5) if isinstance(values, str) else values), class_ids

    dataset, config = (
        ScaledMaskDataset(shared_source.directory, 4),
        make_small_config(IMAGE_RESIZE_MODE=mode, USE_MINI_MASK=False),
    )
    accelerated = accelerate(dataset, config)
    for index in (0, 1, 2, 0, 1, 2):
        assert_same(
            model.load_image_gt(accelerated, config, index), model.load_image_gt(dataset, config, index)
        )


@given(st.integers(1, 99), st.integers(1, 99), st.floats(0.51, 4) | st.just(1))
def test_zoom_matches_scipy(height, width, scale):
    dense, padding = np.random.default_rng(0).random((height, width, 2)) < 0.8, [(1, 2), (3, 0), (0, 0)]
    zoomed = _zoom_masks(InstanceMasks.from_numpy(np.moveaxis(dense, 2, 0)), scale, padding)
    assert np.array_equal(np.moveaxis(zoomed.to_numpy(), 0, 2), utils.resize_mask(dense, scale, padding))


@pytest.mark.parametrize("name", ["coco", "balloon", "nuclei"])
def test_real_data(name, real_data):
    if name == "nuclei":
        dataset, config = (
            Nuclei(real_data / "nuclei"),
            make_small_config(**CROP | {"IMAGE_MIN_DIM": 256, "IMAGE_MAX_DIM": 256}),
        )
    else:
        dataset = Coco(real_data / "coco", 40) if name == "coco" else Balloons(real_data / "balloon/val")
        config = make_config(USE_MINI_MASK=True)
    assert_same_batches(dataset, config, 6, AUGMENTATIONS["flip" if name == "coco" else "none"])


def test_proxy_behaves_as_the_dataset(shared_source):
    dataset, config = Coco(shared_source.directory), make_small_config()
    accelerated = accelerate(dataset, config)
    assert isinstance(accelerated, Coco)
    assert (accelerated.class_names, accelerated.get_source_class_id(1, "coco")) == (dataset.class_names, 18)
    for other in (
        accelerated,
        accelerated,
        pickle.loads(pickle.dumps(accelerated)),
        accelerate(accelerated, config),
    ):
        for index in dataset.image_ids:
            assert_same(other.load_image(index), dataset.load_image(index))
            assert_same(other.load_mask(index), dataset.load_mask(index))
            other.load_image(index)[:] = 0
    image = model.load_image_gt(accelerated, config, 0)[0].astype(np.float32)
    assert model.mold_image(image, config).dtype == np.float64
    assert_same(
        read_batches(accelerated, other := make_small_config(IMAGE_MAX_DIM=128)), read_batches(dataset, other)
    )


def test_a_copy_can_be_given_other_images(shared_source):
    baseline = Coco(shared_source.directory, 3)
    accelerated = accelerate(Coco(shared_source.directory, 3), make_small_config())
    subset = copy.copy(accelerated)
    subset.image_info = accelerated.image_info[1:]
    subset.prepare()
    assert (accelerated.num_images, subset.num_images) == (3, 2)
    assert_same(
        [accelerated.load_image(0), subset.load_image(0)], [baseline.load_image(0), baseline.load_image(1)]
    )


def test_other_datasets_bypass_the_cache(shared_source):
    dataset, config = Coco(shared_source.directory), make_small_config()
    accelerated = accelerate(dataset, config)
    read_batches(dataset, config)
    assert accelerated.stats().hits + accelerated.stats().misses == 0


def make_nuclei(directory):
    for index in range(3):
        for name in ("images", "masks"):
            (directory / f"{index}/{name}").mkdir(parents=True)
        Image.new("RGBA", (70, 60), (index, 9, 9, 255)).save(directory / f"{index}/images/a.png")
        draw_mask(directory / f"{index}/masks/0.png", 5)
    return directory


def draw_mask(path, left):
    mask = Image.new("L", (70, 60))
    mask.paste(255, (left, 9, left + 20, 40))
    mask.save(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda directory, dataset: draw_mask(directory / "1/masks/0.png", 30),
        lambda directory, dataset: draw_mask(directory / "1/masks/1.png", 30),
        lambda directory, dataset: Image.new("L", (70, 60), 99).save(directory / "1/images/a.png"),
        lambda directory, dataset: dataset.image_info.reverse(),
    ],
    ids=["mask", "new mask", "image", "order"],
)
def test_change_is_detected_in_next_run(change, tmp_path):
    directory, config = make_nuclei(tmp_path / "data"), make_small_config()
    before = read_batches(accelerate(Nuclei(directory), config, tmp_path / "cache"), config)
    change(directory, dataset := Nuclei(directory))
    after = read_batches(accelerate(dataset, config, tmp_path / "cache"), config)
    assert_same(after, read_batches(dataset, config))
    assert pickle.dumps(after) != pickle.dumps(before)


def test_edits_after_accelerate_are_detected(shared_source, monkeypatch):
    dataset, config = Coco(shared_source.directory, 2), make_small_config()
    read_batches(accelerated := accelerate(dataset, config), config)
    accelerated.image_info[1]["annotations"] = accelerated.image_info[1]["annotations"][:1]
    accelerated.add_class("coco", 5, "kite")
    accelerated.prepare()
    minimize = utils.minimize_mask
    monkeypatch.setattr(utils, "minimize_mask", lambda *args: ~minimize(*args))
    assert_same(read_batches(accelerated, config), read_batches(dataset, config))


@pytest.mark.parametrize("first_random_id", [0, 5])
def test_random_load_image_is_not_cached(first_random_id, shared_source, caplog):
    class RandomImageDataset(Coco):
        def load_image(self, image_id):
            noise = np.random.default_rng().integers(99) if first_random_id == image_id == 0 else 0
            return super().load_image(image_id) // (
                1 + (np.random.randint(99) if image_id == 5 else int(noise))
            )

    accelerated = accelerate(RandomImageDataset(shared_source.directory), config := make_small_config())
    assert len({model.load_image_gt(accelerated, config, first_random_id)[0].tobytes() for _ in range(9)}) > 1
    assert caplog.text.count("so nothing is cached") == 1


def test_forked_workers_share_the_cache(shared_source):
    accelerated = accelerate(Coco(shared_source.directory, 2), config := make_small_config())
    for _ in range(3):
        worker = multiprocessing.get_context("fork").Process(
            target=read_batches, args=(accelerated, config, 30)
        )
        worker.start()
        worker.join()
    assert (accelerated.stats().misses, accelerated.stats().hits) == (2, 88)


def test_a_second_run_hits_and_never_imports_torch(shared_source, tmp_path):
    program = f"""if True:
        import sys, pathlib, fastload, real_mrcnn as m
        config = m.make_config(IMAGE_MIN_DIM=128, IMAGE_MAX_DIM=128)
        dataset = m.Coco(pathlib.Path({str(shared_source.directory)!r}), 2)
        dataset = fastload.adapters.matterport.accelerate(dataset, config, {str(tmp_path / "cache")!r})
        batches = m.make_generator(dataset, config)
        [next(batches) for _ in range(30)]
        print(dataset.stats().misses, "torch" in sys.modules)"""
    for hash_seed, expected in (("1", "2 False"), ("2", "0 False"), ("3", "0 False")):
        kwargs = {"cwd": Path(__file__).parent, "env": os.environ | {"PYTHONHASHSEED": hash_seed}}
        assert subprocess.check_output([sys.executable, "-c", program], text=True, **kwargs).endswith(
            f"{expected}\n"
        )


@pytest.fixture
def edit_mrcnn(tmp_path, monkeypatch):
    """A copy of the package under another name, with changes to model.py."""

    def apply_changes(*changes):
        name = f"copy_{tmp_path.name}"
        shutil.copytree(Path(model.__file__).parent, tmp_path / name)
        text = (tmp_path / name / "model.py").read_text().replace("from mrcnn import", f"from {name} import")
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / name / "model.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module(f"{name}.model")
        module.utils.resize = utils.resize
        Nuclei.__bases__ = (module.utils.Dataset,)
        return module, Nuclei(make_nuclei(tmp_path / "data"))

    yield apply_changes
    Nuclei.__bases__ = (utils.Dataset,)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (("np.bool", "bool"), []),
        (('"Fliplr", ', '"Rot90", '), []),
        (("anchor_iou_max < 0.3", "anchor_iou_max < 0.01"), ["build_rpn_targets"]),
        (
            ("    original_shape = image.shape\n", "    original_shape = image.shape; image //= 2\n"),
            ["load_image_gt"],
        ),
        (("- config.MEAN_PIXEL", "/ 255"), ["mold_image"]),
    ],
)
def test_edited_mrcnn_functions_run(change, names, edit_mrcnn):
    module, dataset = edit_mrcnn(change)
    assert_same_batches(dataset, make_small_config(), 8, AUGMENTATIONS["flip"], module=module)
    assert find_edited_functions(module) == names


@upstream_only
def test_the_forks_signature(edit_mrcnn):
    text = Path(model.__file__).read_text()
    start = text.index("    if augment:\n")
    module, dataset = edit_mrcnn(
        (text[start : text.index("\n\n", start)], ""),
        ("augment=False, augmentation=None,\n                  use_mini_mask=False):", "augmentation=None):"),
        ("    if use_mini_mask:", "    if config.USE_MINI_MASK:"),
    )
    accelerated = accelerate(dataset, config := make_small_config())
    assert find_edited_functions(module) == []
    assert_same(
        module.load_image_gt(accelerated, config, 1, None), module.load_image_gt(dataset, config, 1, None)
    )


def test_invalid_arguments_raise(shared_source):
    dataset = Coco(shared_source.directory)
    with pytest.raises(TypeError, match=r"mrcnn\.utils\.Dataset"):
        accelerate([], make_small_config())
    with pytest.raises(TypeError, match=r"mrcnn\.config\.Config"):
        accelerate(dataset, "my.cache")
    dataset.add_image("coco", 1, None)
    with pytest.raises(ValueError, match=r"prepare\(\)"):
        accelerate(dataset, make_small_config())


def test_the_callback_times_the_gaps_between_steps():
    callback, logs = InputBoundCallback(), {}
    for epoch in range(2):
        time.sleep(0.3)
        callback.on_epoch_begin(epoch)
        for step in range(10):
            time.sleep(0.03)
            callback.on_batch_begin(step)
            time.sleep(0.01)
            callback.on_batch_end(step)
        callback.on_epoch_end(epoch, logs)
    assert logs["input_bound"] == pytest.approx(0.75, abs=0.1) == callback.report().input_bound_ratio


def test_the_documented_calls(shared_source):
    def train(dataset, validation, rate, epochs, layers, custom_callbacks):
        """Simulate Keras's `fit`. The stack `keras` tests the real one."""
        (callback,) = custom_callbacks
        callback.on_epoch_begin(0)
        for step, _ in zip(range(12), make_generator(dataset, config), strict=False):
            callback.on_batch_begin(step)
            callback.on_batch_end(step)
        reports.append(callback.report())

    config, reports = make_small_config(), []
    names = {"config": config, "dataset": Coco(shared_source.directory), "validation": None}
    accelerated = run_python(
        get_snippet("docs/matterport.md", "accelerate("), model=SimpleNamespace(train=train), **names
    )
    assert accelerated["dataset"].stats().entries > 0
    assert reports[0].verdict == "input_bound"
    accelerated = run_python(get_snippet("README.md", "matterport"), **names)["dataset"]
    assert_same(read_batches(accelerated, config), read_batches(names["dataset"], config))
