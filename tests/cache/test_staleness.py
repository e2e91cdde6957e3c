"""No change is missed, within a run or between runs, and what has not changed is not loaded again."""

import argparse
import functools
import glob
import json
import multiprocessing
import operator
import os
import re
import shutil
import sqlite3
import struct
from collections import OrderedDict, defaultdict
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

import cv2
import numpy as np
import pytest
import torch
from cacheable_datasets import (
    DirectoryDataset,
    ListDataset,
    NoiseDataset,
    assert_identical,
    read_all,
    read_loader_epoch,
    read_with_pillow,
    run_python,
    write_dataset_directory,
    write_image,
)
from cv2 import imread
from generated_coco import assert_command_fails
from torch.utils.data import DataLoader
from torchvision.io import read_image

from fastload import CachedDataset, CacheError

pytestmark = pytest.mark.usefixtures("no_checks")


def verify_run(dataset, path, **kwargs):
    """Wrap `dataset`, assert that one epoch is correct, and return the miss count."""
    cached = CachedDataset(dataset, path, **kwargs)
    assert_identical(read_all(cached), read_all(dataset))
    return cached.stats().misses


READERS = {
    "pillow": read_with_pillow,
    "opencv": lambda path: cv2.imread(path),
    "opencv by another name": lambda path: imread(path),
    "torchvision": lambda path: read_image(path),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize("reader", READERS)
def test_only_the_sample_of_a_changed_image_is_loaded_again(root, disk, reader, index):
    assert [verify_run(DirectoryDataset(root, READERS[reader]), disk) for _ in range(2)] == [8, 0]
    before = (file := root / "images" / f"{index}.png").stat()
    write_image(root, index, 200)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert [verify_run(DirectoryDataset(root, READERS[reader]), disk) for _ in range(2)] == [1, 0]
    assert cv2.imread is imread


def test_file_that_a_native_reader_opens_unseen_is_not_stale(root, path):
    read_all(cached := CachedDataset(DirectoryDataset(root, functools.partial(cv2.imread)), path))
    write_image(root, 3, 200)
    assert cached[3][0].max() == 200


def test_edited_removed_or_added_label_file_reloads_one_sample(root, disk):
    verify_run(DirectoryDataset(root), disk)
    (label := root / "labels" / "4.txt").write_text("2")
    assert verify_run(DirectoryDataset(root), disk) == 1
    label.unlink()
    assert verify_run(DirectoryDataset(root), disk) == 1
    label.write_text("1")
    assert verify_run(DirectoryDataset(root), disk) == 1


def test_creating_a_missing_label_file_causes_a_reload(root, disk):
    (label := root / "labels" / "4.txt").unlink()
    verify_run(DirectoryDataset(root), disk)
    label.write_text("2")
    assert verify_run(DirectoryDataset(root), disk) > 0


def test_file_edit_during_the_run_is_detected(root, path):
    cached = CachedDataset(DirectoryDataset(root), path)
    for value in (50, 60):
        read_all(cached)
        write_image(root, 2, value)
        assert cached[2][0].max() == value


def test_touched_and_unrelated_files_cause_no_reload(root, disk):
    verify_run(DirectoryDataset(root), disk)
    shutil.copytree(root, root.with_name("copy"))
    shutil.rmtree(root)
    root.with_name("copy").rename(root)
    (root / "train.log").write_text("loss")
    (root / "model.pth").write_text("weights")
    assert verify_run(DirectoryDataset(root), disk) == 0


def test_cache_inside_the_data_directory_stays_valid(root):
    assert [verify_run(DirectoryDataset(root), root / "train.cache") for _ in range(2)] == [8, 0]


@pytest.mark.parametrize("change", [{"classes": ("dog", "cat", "owl")}, {"scale": 2}, {"read": cv2.imread}])
def test_a_changed_argument_gives_new_data_and_replaces_the_old(root, disk, change):
    assert [verify_run(DirectoryDataset(root), disk), verify_run(DirectoryDataset(root, **change), disk)] == [
        8,
        8,
    ]
    assert len(list(disk.glob("*/data.mdb"))) == 1


def test_changed_order_or_new_image_causes_a_reload(root, disk):
    verify_run(dataset := DirectoryDataset(root), disk)
    dataset.names[2:4] = dataset.names[3], dataset.names[2]
    assert verify_run(dataset, disk)
    write_image(root, 35, 35)
    assert verify_run(DirectoryDataset(root), disk)


def test_relative_root_depends_on_the_working_directory(tmp_path, disk, monkeypatch):
    for value in (1, 2):
        write_image(write_dataset_directory(tmp_path / str(value) / "data"), 3, 100 + value)
        monkeypatch.chdir(tmp_path / str(value))
        assert verify_run(DirectoryDataset("data"), disk)


LARGE_STATES = {
    "list": (
        lambda: [{"label": 1, "tags": {1, 2}} for _ in range(500)],
        lambda x: x[301].update(label=2),
    ),
    "plain list": (lambda: [[1, 2.0] for _ in range(500)], lambda x: x[301].append(3)),
    "array": (lambda: np.zeros((500, 3)), lambda x: x[301].fill(1)),
    "tensor": (lambda: torch.zeros(500, 3), lambda x: x[301].add_(1)),
    "dict": (lambda: dict.fromkeys(range(500), "a"), lambda x: x.update({301: "b"})),
    "series": (
        lambda: pytest.importorskip("pandas", reason="pandas is not installed").Series(["a"] * 500),
        lambda x: x.__setitem__(301, "b"),
    ),
}


@pytest.mark.parametrize("name", LARGE_STATES)
def test_edit_in_a_large_container_is_detected_between_runs(name, disk):
    create, edit = LARGE_STATES[name]
    assert [verify_run(ListDataset(create()), disk) for _ in range(2)] == [500, 0]
    edit(items := create())
    assert verify_run(ListDataset(items), disk)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", LARGE_STATES)
def test_edit_in_a_large_container_is_detected_between_epochs(name, workers, start_method):
    create, edit = LARGE_STATES[name]
    cached = CachedDataset(dataset := ListDataset(create()))
    read = functools.partial(
        DataLoader, cached, None, sampler=[300, 301], num_workers=workers, collate_fn=repr
    )
    list(read())
    edit(dataset.items)
    assert list(read()) == [repr(dataset[300]), repr(dataset[301])]


SCRIPT = """
import json, sys
from fastload import CachedDataset
import helper

OFFSET = {offset}

class Numbers:
    kinds = {{"a", "b", "c", "d"}}
    def __len__(self):
        return 6
    def __getitem__(self, index):
        import late
        return self.shift(index) + len(self.kinds) + (late.EXTRA + helper.scale(index)) * (index == 3)
    def shift(self, index):
        return index + (OFFSET {operator} 1) * (index == 3)
    {unused}

cached = CachedDataset(Numbers(), sys.argv[1])
assert list(cached) == [Numbers()[index] for index in range(6)]
assert "torch" not in sys.modules
print(cached.stats().misses)
"""


def test_code_change_is_detected_between_processes(tmp_path, disk):
    def count_misses(offset=1, operator="+", unused="", factor=2, extra=0):
        (tmp_path / "helper.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        (tmp_path / "late.py").write_text(f"EXTRA = {extra}\n")
        script = SCRIPT.format(offset=offset, operator=operator, unused=unused)
        return int(run_python(script, disk, cwd=tmp_path, env={"PYTHONHASHSEED": "random"}))

    assert [count_misses(), count_misses(), count_misses(unused="def show(self): pass")] == [6, 0, 0]
    changes = {}
    for change in ({"offset": 2}, {"operator": "-"}, {"factor": 3}, {"extra": 1}):
        changes.update(change)
        assert count_misses(**changes) == 6


class EpochDataset(NoiseDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index, self.epoch


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("through_wrapper", [False, True])
def test_set_epoch_invalidates_records(path, workers, through_wrapper, start_method):
    cached = CachedDataset(dataset := EpochDataset(), path)
    for number in (0, 1, 1, 2):
        (cached if through_wrapper else dataset).set_epoch(number)
        assert read_loader_epoch(cached, num_workers=workers) == [(index, number) for index in range(24)]
    assert cached.stats().hits == 24


class SettingDataset(NoiseDataset):
    def __init__(self, setting, read):
        super().__init__()
        self.setting, self.read = setting, read

    def __getitem__(self, index):
        return self.read(self.setting)


@pytest.mark.parametrize("kind", ["value", "tensor"])
def test_an_epoch_in_shared_memory_reaches_persistent_workers(kind, start_method):
    setting = multiprocessing.Value("i", 0) if kind == "value" else torch.zeros(1).share_memory_()
    dataset = SettingDataset(setting, operator.attrgetter("value") if kind == "value" else int)
    loader = DataLoader(CachedDataset(dataset), 24, num_workers=1, persistent_workers=True)
    for number in range(3):
        setting.fill_(number) if kind == "tensor" else setattr(setting, "value", number)
        assert [batch.tolist() for batch in loader] == [[number] * 24]


def test_nested_setting_invalidates_records_only_if_it_is_used(path):
    settings = argparse.Namespace(size={"train": 1}, rank=0)
    cached = CachedDataset(SettingDataset(settings, lambda settings: settings.size["train"]), path)
    assert cached[0] == 1
    settings.rank, cached.note = 1, "text"
    assert (cached[0], cached.stats().hits) == (1, 1)
    settings.size["train"] = 2
    assert cached[0] == 2


def import_h5py():
    return pytest.importorskip("h5py", reason="it has no build for this Python")


class StatefulDataset(NoiseDataset):
    def __init__(self, file):
        super().__init__()
        self.file, self.handle, self.calls, self.visited, self.memo = file, None, 0, [], {}

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = import_h5py().File(self.file)
        self.calls += 1
        self.visited.append(index)
        return self.memo.setdefault(index, self.handle["x"][index])


def write_hdf5(file, value):
    with import_h5py().File(file.with_suffix(".new"), "w") as table:
        table["x"] = [value if index == 5 else index for index in range(24)]
    return file.with_suffix(".new").replace(file)


def test_counters_memos_and_lazy_handles_work_as_unwrapped(tmp_path, path):
    dataset = StatefulDataset(write_hdf5(tmp_path / "x.h5", 5))
    cached = CachedDataset(dataset, path)
    assert dataset.handle is None  # Forked workers must open their own.
    for _ in range(3):
        assert read_all(cached) == [*range(24)]
    assert (dataset.calls, dataset.visited) == (72, [*range(24)] * 3)


def test_changed_hdf5_file_is_detected(tmp_path, disk):
    file = write_hdf5(tmp_path / "x.h5", 5)
    verify_run(StatefulDataset(file), disk)
    assert CachedDataset(StatefulDataset(write_hdf5(file, 50)), disk)[5] == 50


def test_memoised_file_is_tracked_for_all_its_samples(tmp_path, disk):
    class VideoDataset(NoiseDataset):
        def __init__(self):
            super().__init__()
            self.labels = functools.cache(lambda video: json.loads((tmp_path / f"{video}.json").read_text()))

        def __getitem__(self, index):
            return self.labels(index // 8)[index % 8]

    for video in range(3):
        (tmp_path / f"{video}.json").write_text(json.dumps([0] * 8))
    verify_run(VideoDataset(), disk)
    (tmp_path / "1.json").write_text(json.dumps([1] * 8))
    assert CachedDataset(VideoDataset(), disk)[9] == 1


def test_listed_directory_is_tracked(tmp_path, disk):
    for index in range(3):
        (tmp_path / str(index)).mkdir()
    dataset = SettingDataset(str(tmp_path), lambda root: sorted(os.listdir(f"{root}/1")))
    assert [verify_run(dataset, disk) for _ in range(2)] == [24, 0]
    (tmp_path / "1" / "mask").touch()
    assert verify_run(dataset, disk)


class SqliteDataset(NoiseDataset):
    def __init__(self, rows):
        super().__init__(len(rows))
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("create table t (x)").executemany("insert into t values (?)", zip(rows))

    def __getitem__(self, index):
        return self.connection.execute("select x from t limit 1 offset ?", [index]).fetchone()


def test_datasets_with_opaque_state_do_not_share_records():
    first, second = (CachedDataset(SqliteDataset([0, value, 0])) for value in (1, 2))
    assert (first[1], second[1]) == ((1,), (2,))


def test_watch_adds_untracked_inputs(tmp_path, disk):
    (file := tmp_path / "version").write_text("1")
    assert [
        verify_run(SqliteDataset([0, 1, 0]), disk, watch=file, methods=["__getitem__"]) for _ in range(2)
    ] == [3, 0]
    file.write_text("2")
    assert verify_run(SqliteDataset([0, 2, 0]), disk, watch=[file], methods=["__getitem__"]) == 3
    with pytest.raises(FileNotFoundError, match=r"watch names .*typo"):
        CachedDataset(NoiseDataset(), watch=tmp_path / "typo")


def test_foreign_directory_raises_and_is_not_modified(source, disk, tmp_path):
    def read_files(directory):
        return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}

    verify_run(NoiseDataset(), disk)
    cases = {
        source.build(): "'detection' cache",
        disk: "cache of NoiseDataset, not of ListDataset",
        source.directory: "not a fastload",
    }
    for directory, phrase in cases.items():
        before = read_files(directory)
        with pytest.raises(CacheError, match=phrase):
            CachedDataset(ListDataset([1]), directory)
        assert read_files(directory) == before
    source.cache = disk
    assert_command_fails(source.run(), "'samples' cache")


def test_two_splits_on_one_path_are_both_retained(tmp_path, disk):
    roots = [write_dataset_directory(tmp_path / name) for name in ("train", "val")]
    assert [verify_run(DirectoryDataset(root), disk) for root in roots * 2] == [8, 8, 0, 0]


class UnprobedSettingDataset(SettingDataset):
    """Only index 3 depends on the setting, so the probes of the first and last index do not reveal it."""

    def __getitem__(self, index):
        return self.read(self.setting) if index == 3 else index


def create_function_with_attribute(value):
    def function():
        return function.value

    function.value = value
    return function


def create_reordered_dict(last):
    mapping = OrderedDict(a=1, b=2)
    mapping.move_to_end("ab"[last])
    return mapping


SETTINGS = {
    "pattern": (lambda n: re.compile("ab"[n]), lambda x: x.sub("", "ab")),
    "ufunc": (lambda n: (np.sqrt, np.square)[n], lambda x: x(4)),
    "read-only dict": (lambda n: MappingProxyType({0: n}), dict),
    "dict view": (lambda n: {n: 0}.keys(), list),
    "memoryview": (lambda n: memoryview(bytes([n])), bytes),
    "struct": (lambda n: struct.Struct("hi"[n]), lambda x: x.pack(1)),
    "clahe": (lambda n: cv2.createCLAHE(n + 1), lambda x: x.getClipLimit()),
    "default": (lambda n: defaultdict((int, str)[n]), lambda x: x.copy()[0]),
    "order": (create_reordered_dict, list),
    "function attribute": (create_function_with_attribute, lambda x: x()),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_changed_setting_of_an_unusual_type_is_detected(name, disk):
    create, read = SETTINGS[name]
    assert [verify_run(UnprobedSettingDataset(create(number), read), disk) for number in (0, 0, 1)] == [
        24,
        0,
        24,
    ]


@pytest.mark.parametrize(
    "path_exists",
    [lambda x: Path(x).exists(), lambda x: os.access(x, os.R_OK), lambda x: bool(glob.glob(x))],
)
def test_existence_check_is_tracked(path_exists, tmp_path):
    cached = CachedDataset(UnprobedSettingDataset(str(tmp_path / "mask.png"), path_exists))
    assert not cached[3]
    (tmp_path / "mask.png").touch()
    assert cached[3]


class ConvertingDataset(SettingDataset):
    def __getitem__(self, index):
        self.setting = self.read(self.setting)
        return self.setting


@pytest.mark.parametrize("convert", [lambda x: x + 0.0, lambda x: x if isinstance(x, tuple) else (x, x)])
def test_assignment_to_a_setting_that_loading_rewrites_is_detected(convert):
    cached = CachedDataset(dataset := ConvertingDataset(224.0, convert))
    for size in (224.0, 448.0, 512.0):
        dataset.setting = size
        assert read_all(cached) == [convert(size)] * 24
        setattr(dataset, f"unused_{size}", 1)
        assert read_all(cached) == [convert(size)] * 24


def test_loading_may_shorten_a_list():
    cached = CachedDataset(SettingDataset([*range(20)], lambda queue: bool(queue and queue.pop() < 0)))
    assert read_all(cached) == [False] * 24


def test_dataset_with_a_type_variable_is_cached(root, disk):
    dataset = DirectoryDataset(root, read_with_pillow)
    dataset.read = functools.partial(lambda path, kind: read_with_pillow(path), kind=TypeVar("kind"))
    assert [verify_run(dataset, disk) for _ in range(2)] == [8, 0]
