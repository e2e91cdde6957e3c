"""Tests of `fastload build-cache package.module:factory`."""

import sys

import pytest
from cacheable_datasets import DirectoryDataset, NoiseDataset, assert_same_samples, run_python, write_image
from generated_coco import assert_command_fails, run_command

from fastload import CachedDataset

FACTORIES = """
import random
from torch.utils.data import Subset
from cacheable_datasets import DirectoryDataset, ListDataset, NoiseDataset
from fastload import CachedDataset

def make_directory_dataset():
    return DirectoryDataset({root!r})

def make_subset():
    return Subset(NoiseDataset(10) + ListDataset([1, 2, 3], lambda x: 1 / 0), [2, 11, 12])

def make_size_limited():
    return CachedDataset(NoiseDataset(50, 50_000), max_bytes=500_000)

def make_random():
    return DirectoryDataset({root!r}, lambda path: random.random())

def return_none():
    pass
"""


@pytest.fixture
def run_build(root, disk, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "data.py").write_text(FACTORIES.format(root=str(root)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda source, *args: run_command("build-cache", source, "-o", disk, *args)
    for name in ("project", "project.data", "data"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "source", ["project.data:make_directory_dataset", "project/data.py:make_directory_dataset"]
)
def test_training_after_build_has_no_misses(run_build, root, disk, source):
    assert "8 samples," in run_build(source, "--workers", 2).stdout
    assert_same_samples(cached := CachedDataset(DirectoryDataset(root), disk), DirectoryDataset(root))
    assert cached.stats().misses == 0
    write_image(root, 4, 99)
    assert "8 samples (7 already done)" in run_build(source).stdout


def test_only_the_chosen_samples_are_loaded_and_no_transform_runs(run_build):
    assert "3 samples," in run_build("project.data:make_subset").stdout


def test_a_script_that_is_main_in_training(tmp_path, disk):
    (tmp_path / "train.py").write_text(
        "import dataclasses, sys, fastload\n"
        "@dataclasses.dataclass\nclass Row:\n    number: int\n"
        "class Rows:\n    def __len__(self): return 9\n    def __getitem__(self, index): return Row(index)\n"
        "if __name__ == '__main__':\n"
        "    cached = fastload.CachedDataset(Rows(), sys.argv[1])\n"
        "    print(list(cached) == list(map(Row, range(9))), cached.stats().misses)\n"
    )
    run_python("from fastload.cli import main; main()", "build-cache", "train:Rows", "-o", disk, cwd=tmp_path)
    assert run_python((tmp_path / "train.py").read_text(), disk, cwd=tmp_path).split() == ["True", "0"]


def test_training_with_other_settings_preserves_the_built_cache(run_build, root, disk, caplog):
    run_build("project.data:make_directory_dataset")
    assert_same_samples(CachedDataset(DirectoryDataset(root, scale=2), disk), DirectoryDataset(root, scale=2))
    assert "are not those that" in caplog.text
    assert CachedDataset(DirectoryDataset(root), disk).stats().entries == 8


def test_corrupt_file_is_named_and_other_samples_are_kept(run_build, root, disk):
    (root / "images" / "6.png").write_bytes(b"broken")
    assert_command_fails(
        run_build("project.data:make_directory_dataset", "--workers", 1), "DirectoryDataset[6]", "6.png"
    )
    write_image(root, 6, 6)
    assert "already done" in run_build("project.data:make_directory_dataset").stdout


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("project.absent:make_directory_dataset", "No module named 'project.absent'"),
        ("project.data:absent", "no attribute 'absent'"),
        ("project.data:return_none", "not NoneType"),
        ("project.data:make_random", "draws from Python's random module"),
        ("project.data:make_size_limited", "is full at"),
    ],
)
def test_invalid_factories_fail(run_build, source, phrase):
    assert_command_fails(run_build(source), phrase)


def test_cache_of_another_dataset_is_rejected(run_build, disk):
    CachedDataset(NoiseDataset(), disk)
    assert_command_fails(run_build("project.data:make_directory_dataset"), "cache of NoiseDataset")
