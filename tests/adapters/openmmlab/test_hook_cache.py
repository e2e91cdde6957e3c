"""Which steps are cached, and that no stale or random result is served."""

import copy
import logging
import os
import pickle
import random
import shutil
import zipfile
from functools import partial

import mmcv
import numpy as np
import pytest
from mmcv.transforms import BaseTransform, LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, Resize, YOLOXHSVRandomAug
from mmdet.registry import DATASETS, TRANSFORMS
from mmengine import MMLogger, fileio
from mmengine.dataset import Compose
from PIL import Image
from plain_values import read_epoch, to_plain_values
from training_runs import (
    FLIP_AND_PACK,
    LOAD,
    build_dataset_pair,
    get_cache_stats,
    make_dataset_config,
    make_small_config,
    run_training,
)

from fastload import CacheError, RandomnessError
from fastload.adapters.mmdet import CompactMasks, FastloadDataset, masks, shortcuts
from fastload.adapters.mmdet.accelerator import Accelerator

PIPELINE = [*LOAD, *FLIP_AND_PACK]
OFFSET = 1


class Brighten(BaseTransform):
    calls = 0

    def transform(self, results):
        self.calls += 1
        results["img"] = mmcv.imrotate(results["img"] + OFFSET, 5, interpolation="lanczos")
        return results


@pytest.fixture
def longest_prefix(monkeypatch):
    monkeypatch.setattr("fastload.adapters.mmdet.prefix_selection._MIN_RELATIVE_EFFICIENCY", -np.inf)


def list_cached_steps(dataset):
    return [type(step.transform).__name__ for step in dataset.pipeline.cached_prefix.steps]


def test_changed_labels_and_images_are_reloaded_in_next_run(source, tmp_path):
    config, hook = make_small_config(source), {"path": str(tmp_path / "cache")}
    first = run_training(config, tmp_path, hook)
    source.content["annotations"][0]["category_id"] = 90
    source.content["annotations"][4]["segmentation"] = [[1, 1, 30, 2, 9, 40]]
    source.save()
    times = os.stat(source.get_image_path(5))
    Image.open(source.get_image_path(5)).transpose(Image.FLIP_TOP_BOTTOM).save(source.get_image_path(5))
    os.utime(source.get_image_path(5), ns=(times.st_atime_ns, times.st_mtime_ns))
    second = run_training(config, tmp_path, hook)
    assert first.batches != second.batches == run_training(config, tmp_path).batches
    assert 2 <= second.stats.misses <= 3
    assert second.stats.entries == first.stats.entries


def test_image_changed_or_deleted_during_run(source):
    baseline, cached = build_dataset_pair(source, PIPELINE)
    read_epoch(cached)
    Image.open(source.get_image_path(1)).convert("L").save(source.get_image_path(1))
    assert read_epoch(cached) == read_epoch(baseline)
    source.get_image_path(1).unlink()
    with pytest.raises(FileNotFoundError):
        cached[1]


def test_copied_files_still_hit(source):
    _, cached = build_dataset_pair(source, PIPELINE)
    read_epoch(cached)
    shutil.copytree(source.directory / "images", source.directory / "copy")
    shutil.rmtree(source.directory / "images")
    (source.directory / "copy").rename(source.directory / "images")
    read_epoch(cached)
    assert get_cache_stats(cached).hits == 10


@pytest.mark.parametrize(
    "step",
    [
        {"type": "Resize", "scale": (50, 40), "keep_ratio": True},
        {"type": "FixScaleResize", "scale": (50, 40), "keep_ratio": True},
        {"type": "FixShapeResize", "width": 50, "height": 40, "keep_ratio": True},
        {"type": "Pad", "size_divisor": 32},
        {"type": "FilterAnnotations", "min_gt_bbox_wh": (18, 18), "by_mask": True},
        {"type": "LoadEmptyAnnotations", "with_mask": True},
    ],
    ids=lambda step: step["type"],
)
def test_each_listed_step(step, shared_source, longest_prefix):
    baseline, cached = build_dataset_pair(shared_source, [*LOAD, step, *FLIP_AND_PACK])
    assert list_cached_steps(cached)[-1] == step["type"]
    assert all(read_epoch(cached, seed) == read_epoch(baseline, seed) for seed in range(3))
    assert get_cache_stats(cached).hits


class RandomScaleResize(Resize):
    def transform(self, results):
        self.scale = (random.randint(30, 60),) * 2
        return super().transform(results)


@pytest.mark.parametrize(
    "step",
    [
        {"type": "RandomFlip", "prob": 0.0},
        {"type": "RandomResize", "scale": (60, 60), "ratio_range": (0.5, 2)},
        {"type": "CutOut", "n_holes": 2, "cutout_shape": (9, 9)},
        {"type": "YOLOXHSVRandomAug"},
        {"type": "RandomErasing", "n_patches": 2, "ratio": 0.3},
        {"type": "RandomCrop", "crop_size": (20, 20), "recompute_bbox": True},
        {"type": "Expand"},
        {"type": "CachedMosaic", "img_scale": (64, 64)},
        {"type": "RandomChoice", "transforms": [[{"type": "Rotate"}], [{"type": "TranslateX"}]]},
        {"type": RandomScaleResize, "scale": 9},
        {"type": Brighten},
    ],
    ids=lambda step: getattr(step["type"], "__name__", step["type"]),
)
def test_other_steps_run_on_every_read_and_may_write_in_place(step, shared_source, longest_prefix):
    config = make_dataset_config(shared_source, [*LOAD, step, *FLIP_AND_PACK]) | {
        "filter_cfg": {"filter_empty_gt": True}
    }
    baseline, cached = DATASETS.build(config), FastloadDataset(config)
    assert list_cached_steps(cached) == ["LoadImageFromFile", "LoadAnnotations"]
    assert all(read_epoch(cached, seed) == read_epoch(baseline, seed) for seed in range(3))


def test_prefix_includes_downscaling_and_excludes_upscaling(source):
    for image in source.content["images"]:
        Image.open(path := source.directory / "images" / image["file_name"]).resize((900, 700)).save(path)
    source.content["annotations"] = [
        annotation for annotation in source.content["annotations"] if type(annotation["segmentation"]) is list
    ]
    source.save()
    for scale, is_cached in (((300, 200), True), ((2700, 2100), False)):
        _, cached = build_dataset_pair(source, [*LOAD, {"type": "Resize", "scale": scale}, *FLIP_AND_PACK])
        assert ("Resize" in list_cached_steps(cached)) == is_cached


def test_later_runs_reuse_the_stored_prefix_length(shared_source, tmp_path, monkeypatch):
    pipeline = [*LOAD, {"type": "Resize", "scale": (999, 999)}, *FLIP_AND_PACK]
    first = list_cached_steps(build_dataset_pair(shared_source, pipeline, path=tmp_path / "cache")[1])
    monkeypatch.setattr("fastload.adapters.mmdet.prefix_selection._MIN_RELATIVE_EFFICIENCY", -np.inf)
    assert list_cached_steps(build_dataset_pair(shared_source, pipeline, path=tmp_path / "cache")[1]) == first
    assert "Resize" not in first


def test_settings_that_repr_omits_and_semantic_maps(source, tmp_path, longest_prefix):
    (source.directory / "maps").mkdir()

    def draw_maps(value):
        for index in range(10):
            Image.new("L", Image.open(source.get_image_path(index)).size, value).save(
                source.directory / f"maps/{index}.png"
            )

    for value, reduce_zero_label in ((3, False), (3, True), (4, True)):
        draw_maps(value)
        config = make_dataset_config(
            source, [LOAD[0], LOAD[1] | {"with_seg": True, "reduce_zero_label": reduce_zero_label}]
        )
        config["data_prefix"]["seg"] = "maps"
        cached = FastloadDataset(config, tmp_path / "cache")
        assert read_epoch(cached) == read_epoch(cached) == read_epoch(DATASETS.build(config))
        assert cached[0]["gt_seg_map"].max() == value - reduce_zero_label


def test_other_classes_and_filters_share_a_path(source, tmp_path):
    for changes in ({}, {"metainfo": {"classes": ("car",)}}, {"filter_cfg": {"filter_empty_gt": True}}, {}):
        config = make_dataset_config(source, LOAD) | changes
        assert read_epoch(FastloadDataset(config, tmp_path / "cache")) == read_epoch(DATASETS.build(config))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"color_type": "color_ignore_orientation"},
        {"imdecode_backend": "pillow"},
        {"to_float32": True},
        {"color_type": "grayscale"},
    ],
)
def test_decoding_follows_the_config(options, source, tmp_path):
    image, exif = Image.open(source.get_image_path(0)), Image.Exif()
    exif[274] = 6
    image.save(source.get_image_path(0), exif=exif)
    read_epoch(build_dataset_pair(source, [LOAD[0], *FLIP_AND_PACK], path=tmp_path / "cache")[1])
    baseline, cached = build_dataset_pair(
        source, [LOAD[0] | options, *FLIP_AND_PACK], path=tmp_path / "cache"
    )
    assert read_epoch(cached) == read_epoch(cached) == read_epoch(baseline)


def test_invalid_masks_match_mmdet(source, longest_prefix):
    annotations, image = source.content["annotations"], source.content["images"][0]
    annotations[0]["segmentation"] = [[1, 2, 3, 4]]
    annotations[1]["segmentation"] = [[-50, -9, 500, 3, 40, 900], [1, 2, 3]]
    annotations[2]["segmentation"] = {"counts": None, "size": [1, 1]}
    annotations[3]["segmentation"] = {
        "counts": [image["width"] * image["height"]],
        "size": [image["height"], image["width"]],
    }
    annotations[7]["segmentation"]["size"].reverse()
    source.save()
    baseline, cached = build_dataset_pair(source, LOAD)
    for _ in range(2):
        assert to_plain_values(cached[0]) == to_plain_values(baseline[0])
        assert [instance["ignore_flag"] for instance in cached[0]["instances"]] == [1, 0, 1, 1]
    for dataset in (baseline, cached):
        with pytest.raises(ValueError, match="same shape"):
            dataset[1]


def test_corrupt_image_raises_only_when_read(source):
    source.get_image_path(0).write_bytes(b"not a picture")
    baseline, cached = build_dataset_pair(source, PIPELINE)
    assert to_plain_values(cached[1]).keys() == {"inputs", "data_samples"}
    for dataset in (baseline, cached):
        with pytest.raises(AssertionError, match="failed to load image"):
            dataset[0]


def test_remote_images_are_cached_for_one_run(source, tmp_path):
    files = {str(path): path.read_bytes() for path in map(source.get_image_path, range(10))}

    class Remote(fileio.BaseStorageBackend):
        get = get_text = staticmethod(files.get)

    fileio.register_backend("remote", Remote, force=True)
    pipeline = [LOAD[0] | {"backend_args": {"backend": "remote"}}]
    for _ in range(2):
        baseline, cached = build_dataset_pair(source, pipeline, path=tmp_path / "cache")
        assert read_epoch(cached) == read_epoch(cached) == read_epoch(baseline)
        assert (get_cache_stats(cached).hits, get_cache_stats(cached).misses) == (10, 10)
        files[str(source.get_image_path(9))] = source.get_image_path(0).read_bytes()


def test_a_declared_step_is_cached_until_its_code_reads_something_else(
    source, tmp_path, monkeypatch, longest_prefix
):
    for offset, misses in ((1, 10), (1, 0), (2, 10)):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        settings = {"deterministic": ["Brighten"], "path": tmp_path / "cache"}
        baseline, cached = build_dataset_pair(source, [*LOAD, {"type": Brighten}, *FLIP_AND_PACK], **settings)
        assert list_cached_steps(cached)[-1] == "Brighten"
        assert read_epoch(cached) == read_epoch(cached) == read_epoch(baseline)
        assert get_cache_stats(cached).misses == misses


class Archive(fileio.BaseStorageBackend):
    """Opens on first use, so that each worker has its own offset in the file."""

    get_text = None

    def __init__(self, path):
        self.path, self.file, self.opener_pid = path, None, None

    def get(self, name):
        if self.file is None:
            self.file, self.opener_pid = zipfile.ZipFile(self.path), os.getpid()
        assert self.opener_pid == os.getpid()
        return self.file.read(os.path.basename(name))


@TRANSFORMS.register_module()
class FromArchive(Archive):
    def __call__(self, results):
        image = mmcv.imfrombytes(self.get(results["img_path"]))
        return results | {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


@DATASETS.register_module()
class ArchivedDataset(CocoDataset):
    get = Archive.get

    def __init__(self, path, **settings):
        super().__init__(**settings)
        Archive.__init__(self, path)

    def prepare_data(self, index):
        assert self.get(self.get_data_info(index)["img_path"])
        return super().prepare_data(index)


@pytest.mark.parametrize("handle_owner", ["step", "backend", "dataset"])
def test_workers_do_not_inherit_files_opened_by_probes(
    handle_owner, shared_source, tmp_path, fork_start_method
):
    path = shutil.make_archive(tmp_path / "images", "zip", shared_source.directory / "images")
    fileio.register_backend("archive", Archive, force=True)
    config = make_small_config(shared_source, persistent_workers=False)
    changes = {
        "step": {"pipeline": [{"type": "FromArchive", "path": path}, *PIPELINE[1:]]},
        "backend": {
            "pipeline": [LOAD[0] | {"backend_args": {"backend": "archive", "path": path}}, *PIPELINE[1:]]
        },
        "dataset": {"type": "ArchivedDataset", "path": path},
    }
    config.train_dataloader.dataset.update(changes[handle_owner])
    run = run_training(config, tmp_path, {"deterministic": ["FromArchive"]})
    assert run.batches == run_training(config, tmp_path).batches
    assert run.stats.hits == run.stats.misses == 9


def add_noise_to_one_sample(results):
    if results["sample_idx"] == 9:
        results["img"] += np.random.randint(9, dtype=np.uint8)
    return results


def add_noise_from_new_generator(results):
    results["img"] += np.random.default_rng().integers(2, dtype=np.uint8)
    return results


@pytest.mark.parametrize(
    ("step", "name", "reason"),
    [
        ({"type": "CutOut", "n_holes": 2, "cutout_shape": (9, 9)}, "CutOut", "draws from NumPy's"),
        (add_noise_to_one_sample, "add_noise_to_one_sample", "draws from NumPy's"),
        (add_noise_from_new_generator, "add_noise_from_new_generator", "seeds a generator"),
    ],
)
def test_random_declared_step_raises(step, name, reason, shared_source, longest_prefix):
    with pytest.raises(
        RandomnessError, match=rf"{name} is declared deterministic, but is random\. It {reason}"
    ):
        read_epoch(build_dataset_pair(shared_source, [*LOAD, step], deterministic=[name])[1])


def test_subclassed_loaders_are_not_cached_but_their_masks_are_compact(shared_source):
    own = type("OwnLoader", (LoadAnnotations,), {})
    baseline, cached = build_dataset_pair(shared_source, [LOAD[0], {"type": own, "with_mask": True}])
    assert list_cached_steps(cached) == ["LoadImageFromFile"]
    assert type(cached[0]["gt_masks"]) is CompactMasks
    assert read_epoch(cached) == read_epoch(baseline)
    assert (
        build_dataset_pair(shared_source, [{"type": type("Own", (LoadImageFromFile,), {})}])[
            1
        ].pipeline.cached_prefix
        is None
    )


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(MMLogger, "warning", lambda self, message, **_: messages.append(message))
    return messages


def test_every_shortcut_is_taken_and_stays_exact(shared_source, monkeypatch, logged_warnings):
    def record_call(shortcut, step, results):
        class_names.add(type(step).__name__)
        return shortcut(step, results)

    class_names = set()
    for name, shortcut in shortcuts._SHORTCUTS.items():
        monkeypatch.setitem(shortcuts._SHORTCUTS, name, partial(record_call, shortcut))
    baseline, cached = build_dataset_pair(
        shared_source, [*LOAD, {"type": "YOLOXHSVRandomAug"}, *FLIP_AND_PACK], max_bytes=0
    )
    assert all(read_epoch(cached, seed) == read_epoch(baseline, seed) for seed in range(4))
    assert class_names == {"LoadAnnotations", "PackDetInputs", "YOLOXHSVRandomAug"}
    assert type(cached[0]["data_samples"].gt_instances.masks) is CompactMasks
    assert not any("switched off" in message for message in logged_warnings)


def invert_image(original, self, results):
    return original(self, results | {"img": 255 - results["img"]})


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (PackDetInputs, "transform", lambda original, self, results: original(self, results) | {"inputs": 0}),
        (YOLOXHSVRandomAug, "transform", invert_image),
        (LoadAnnotations, "_poly2mask", lambda original, *args: 1 - original(*args)),
        (masks.BitmapMasks, "flip", lambda original, self, *_: original(self, "vertical")),
        (mmcv, "imflip", lambda original, image, **_: original(image, "vertical")),
    ],
)
def test_edit_that_affects_one_sample_disables_the_equivalent(
    owner, name, edit, shared_source, monkeypatch, logged_warnings
):
    def edit_rare_sample(*args, **kwargs):
        return edit(original, *args, **kwargs) if is_rare_size(args) else original(*args, **kwargs)

    def is_rare_size(args):
        if owner is LoadAnnotations:
            return args[2:] == rare_size
        if owner is masks.BitmapMasks:
            return (args[0].height, args[0].width) == rare_size
        return (args[0] if owner is mmcv else args[1]["img"]).shape[:2] == rare_size

    image, original = shared_source.content["images"][8], getattr(owner, name)
    rare_size = image["height"], image["width"]
    pipeline = [*LOAD, {"type": "YOLOXHSVRandomAug"}, {"type": "RandomFlip", "prob": 1.0}, FLIP_AND_PACK[-1]]
    baseline, cached_before_edit = build_dataset_pair(shared_source, pipeline)
    unedited = read_epoch(baseline)
    assert read_epoch(cached_before_edit) == unedited
    monkeypatch.setattr(owner, name, edit_rare_sample)
    baseline, cached = build_dataset_pair(shared_source, pipeline)
    assert (
        read_epoch(cached)
        == read_epoch(cached)
        == read_epoch(cached_before_edit)
        == read_epoch(baseline)
        != unedited
    )
    assert any(
        "switched off" in message and f"{owner.__name__}.{name}" in message for message in logged_warnings
    )


def test_known_step_edited_to_be_random_raises(shared_source, monkeypatch):
    monkeypatch.setattr(Resize, "transform", lambda self, results: results | {"noise": random.random()})
    with pytest.raises(RandomnessError, match=r"your copy of Resize is random\. It draws"):
        FastloadDataset(make_dataset_config(shared_source, [*LOAD, {"type": "Resize", "scale": 9}]))


def test_a_wrapper_that_owns_the_pipeline(shared_source):
    class WithTexts:
        def __init__(self):
            self.dataset, self.texts = (
                DATASETS.build(make_dataset_config(shared_source, [])),
                [["dog"], ["car"]],
            )
            self.pipeline = Compose(LOAD)

        def __len__(self):
            return len(self.dataset)

        def __getitem__(self, index):
            return self.pipeline(self.dataset.get_data_info(index) | {"texts": self.texts, "dataset": self})

    baseline, cached = WithTexts(), FastloadDataset(WithTexts())
    assert read_epoch(cached) == read_epoch(cached) == read_epoch(baseline)
    assert get_cache_stats(cached).hits == 10
    assert (cached[0]["texts"] is cached.texts, cached[0]["dataset"] is cached) == (True, True)


def test_wrapper_returns_the_dataset_itself(shared_source):
    inner = make_dataset_config(shared_source, PIPELINE)
    config = {"type": "fastload.adapters.mmdet.FastloadDataset", "dataset": inner}
    baseline, cached = DATASETS.build(inner), DATASETS.build(config)
    assert (type(cached), repr(cached.pipeline)) == (type(baseline), repr(baseline.pipeline))
    for other in (
        copy.deepcopy(cached),
        pickle.loads(pickle.dumps(cached)),
        cached.get_subset(list(range(10))),
    ):
        assert read_epoch(other) == read_epoch(baseline)
    assert len(DATASETS.build(config | {"indices": 3})) == 3
    assert DATASETS.build(config | {"lazy_init": True, "ann_file": "absent"}).metainfo["classes"]


def test_hook_keeps_wrapper_cache_disabled(shared_source):
    dataset = build_dataset_pair(shared_source, PIPELINE, max_bytes=0)[1]
    Accelerator().attach(dataset)
    assert dataset.pipeline.cached_prefix is None


def test_hook_detects_edits_inside_large_step_attributes(shared_source, longest_prefix):
    class Relabel:
        def __init__(self):
            self.table = np.arange(5000)

        def __call__(self, results):
            return results | {"gt_bboxes_labels": self.table[results["gt_bboxes_labels"] + 1234]}

    baseline, cached = build_dataset_pair(
        shared_source, [*LOAD, {"type": Relabel}], deterministic=["Relabel"]
    )
    assert read_epoch(cached) == read_epoch(baseline)
    for dataset in (baseline, cached):
        dataset.pipeline.transforms[2].table[1234:1237] = 0
    Accelerator().attach(cached)
    assert read_epoch(cached) == read_epoch(baseline)


def test_attach_preserves_random_state(shared_source):
    dataset = DATASETS.build(make_dataset_config(shared_source, PIPELINE))
    get_data_info = dataset.get_data_info
    dataset.get_data_info = lambda index: get_data_info(index) | {"text": np.random.rand()}
    before = pickle.dumps(np.random.get_state())
    Accelerator().attach(dataset)
    assert pickle.dumps(np.random.get_state()) == before


def test_samples_beyond_max_bytes_load_from_source(shared_source, caplog):
    baseline, cached = build_dataset_pair(shared_source, PIPELINE, max_bytes=100_000)
    with caplog.at_level(logging.WARNING, "fastload"):
        assert read_epoch(cached) == read_epoch(cached) == read_epoch(baseline)
    assert 0 < get_cache_stats(cached).hits < 10
    assert get_cache_stats(cached).bytes <= 100_000
    assert caplog.text.count("is full") == 1


def test_path_with_other_content_raises(shared_source):
    with pytest.raises(CacheError, match="not a fastload cache"):
        build_dataset_pair(shared_source, PIPELINE, path=shared_source.directory)
