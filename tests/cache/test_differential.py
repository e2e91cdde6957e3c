"""Datasets generated from parts give the same samples wrapped and unwrapped."""

import importlib
import random
import sys
import textwrap
import time

import cv2
import numpy as np
import pytest
import torch
from cacheable_datasets import assert_identical, read_all, read_loader_epoch, seed_all

from fastload import CachedDataset

SAMPLE_COUNT = 40  # Above the length up to which a list's items are watched one by one.
MODULE_TEMPLATE = """
import os, random
from concurrent.futures import ThreadPoolExecutor
import cv2, numpy as np, torch
from PIL import Image

def flip_in_place(image, target):
    if random.random() < 0.5:
        image[:] = image[:, ::-1].copy()
        target["label"] = -target["label"]
    target["has_grad"] = torch.is_grad_enabled()
    return image, target

class Generated:
    def __init__(self, root):
        self.root, self.transform, self.offset = root, flip_in_place, 0
        self.records = [{{"label": index}} for index in range({count})]
        self.history, self.handle, self.read_count = [], None, 0
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return {count}

    def load_image(self, index):
        return cv2.imread(f"{{self.root}}/{{index % 4}}.png") + self.offset

    def __getitem__(self, index):
{body}
        return image, target
"""
IMAGE_STATEMENTS = (
    "image = self.load_image(index)",
    "image = np.array(Image.open(f'{self.root}/{index % 4}.png'))",
    "image = cv2.imdecode(np.fromfile(f'{self.root}/{index % 4}.png', np.uint8), 1)",
    "image = cv2.imread(os.path.realpath(f'{self.root}/link/{index % 4}.png'))",
)
LABEL_STATEMENTS = (
    "target = dict(self.records[index])",
    "target = dict(self.records[(index + 1) % len(self.records)])",
    "target = {'label': int(open(f'{self.root}/label.txt').read())}",
)
EXTRA_STATEMENTS = (
    "image, target = self.transform(image, target)",
    "image, _ = self.transform(image, target)",
    "with torch.no_grad():\n    image, target = self.transform(image, target)",
    "if self.transform(image, target)[1].get('mask') is None:\n    target['label'] += 1",
    "while self.transform(image, target)[1]['label'] < 0:\n    target['retried'] = True",
    "if index % 3 == 1 and random.random() < 0.5:\n    image = image[::-1].copy()",
    "if index == 7:\n    target['noise'] = torch.rand(1)",
    "target['noise'] = self.rng.random()",
    "image = image // 2 + self.load_image(random.randrange(4)) // 2",
    "self.history.append(index)\ntarget['previous'] = self.history[-3:]",
    "if index == 5:\n    history = self.history\n    history += [index]\ntarget['seen'] = len(self.history)",
    "self.read_count += 1\ntarget['count'] = self.read_count",
    "if self.handle is None:\n    self.handle = np.load(f'{self.root}/table.npy', mmap_mode='r')\n"
    "target['row'] = int(self.handle[index])",
    "with ThreadPoolExecutor(1) as pool:\n"
    "    target['other'] = pool.submit(cv2.imread, f'{self.root}/1.png').result()",
    "target['has_extra'] = os.path.isdir(f'{self.root}/extra')",
)


def write_images(directory, seed):
    directory.mkdir(exist_ok=True)
    for index in range(4):
        pixels = np.random.default_rng([seed, index]).integers(0, 200, (6, 8, 3), np.uint8)
        cv2.imwrite(str(directory / f"{index}.png"), pixels)


def edit_files(root, seed):
    write_images(root, seed)
    write_images(root / f"version_{seed}", seed + 100)
    (root / "link").unlink(missing_ok=True)
    (root / "link").symlink_to(root / f"version_{seed}")
    (root / "label.txt").write_text(str(seed))
    (root / "extra").rmdir() if (root / "extra").exists() else (root / "extra").mkdir()
    time.sleep(0.03)  # A file has no stat signature just after it is written.


@pytest.fixture
def generate_dataset(tmp_path, monkeypatch):
    (root := tmp_path / "data").mkdir()
    np.save(root / "table.npy", np.arange(SAMPLE_COUNT))
    edit_files(root, 0)
    monkeypatch.syspath_prepend(tmp_path)

    def generate(seed):
        rng = random.Random(seed)
        parts = [
            EXTRA_STATEMENTS[seed % len(EXTRA_STATEMENTS)],
            *rng.sample(EXTRA_STATEMENTS, rng.randrange(3)),
        ]
        body = "\n".join(
            [rng.choice(IMAGE_STATEMENTS), rng.choice(LABEL_STATEMENTS), *rng.sample(parts, len(parts))]
        )
        source = MODULE_TEMPLATE.format(count=SAMPLE_COUNT, body=textwrap.indent(body, " " * 8))
        (tmp_path / "generated_dataset.py").write_text(source)
        importlib.invalidate_caches()
        return root, importlib.import_module("generated_dataset").Generated

    yield generate
    sys.modules.pop("generated_dataset", None)


def assert_equal_epoch(cached, expected, read, seed):
    results = []
    for dataset in (cached, expected):
        seed_all(seed)
        results.append([read(dataset), dataset.history, random.random(), torch.rand(1)])
    assert_identical(*results)


@pytest.mark.parametrize("seed", range(2 * len(EXTRA_STATEMENTS)))
def test_samples_are_equal_across_epochs_edits_and_runs(seed, generate_dataset, disk, no_checks):
    root, dataset_class = generate_dataset(seed)
    for run_index in range(2):
        cached, expected = (
            CachedDataset(dataset_class(str(root)), disk if seed % 2 else None),
            dataset_class(str(root)),
        )
        for epoch_index in range(5):
            assert_equal_epoch(cached, expected, read_all, epoch_index)
            if epoch_index == 1:
                assert cached.stats().hits >= SAMPLE_COUNT // 2
                cached.records[9]["label"] = expected.records[9]["label"] = 77
            elif epoch_index == 2:
                edit_files(root, run_index + 1)
            elif epoch_index == 3:
                cached.offset = expected.offset = 3


@pytest.mark.parametrize("seed", [0, 8, 9])
def test_samples_are_equal_in_workers(seed, generate_dataset, start_method, no_checks):
    root, dataset_class = generate_dataset(seed)
    cached, expected = CachedDataset(dataset_class(str(root))), dataset_class(str(root))
    for epoch_index in range(3):
        assert_equal_epoch(
            cached, expected, lambda dataset: read_loader_epoch(dataset, num_workers=1), epoch_index
        )
        if epoch_index == 1:
            assert cached.stats().hits >= SAMPLE_COUNT // 2
            cached.records[9]["label"] = expected.records[9]["label"] = 77
            edit_files(root, 1)
