"""Datasets for CachedDataset to wrap, and functions that read and compare samples."""

import dataclasses
import os
import random
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

RAMP = np.arange(24, dtype=np.uint8).reshape(4, 6)


class ListDataset(Dataset):
    """Returns the objects in `items` without copying them."""

    def __init__(self, items, transform=None):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        return item if self.transform is None else self.transform(item)


class CallbackDataset(Dataset):
    """Its `__getitem__` generates an image and a mask, and returns `body(self, image, mask)`."""

    def __init__(self, body, **attributes):
        self.body = body
        vars(self).update(attributes)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.body(self, RAMP + index, index < RAMP)


def add_noise(value):
    return value + np.random.random()


class NoiseDataset(Dataset):
    """Logs each load to a file, so that loads in any process can be counted."""

    def __init__(self, count=24, size=64, log=os.devnull, seed=0):
        self.count, self.size, self.log, self.seed = count, size, str(log), seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        return np.random.default_rng([self.seed, index]).integers(0, 256, self.size, np.uint8)


class DirectoryDataset(Dataset):
    """An image and a text file with its label for each sample. An image without that file has label 0."""

    def __init__(self, root, read=None, classes=("cat", "dog", "owl"), scale=1):
        self.root, self.classes, self.scale = str(root), list(classes), scale
        self.names = sorted(path.stem for path in Path(root, "images").glob("*.png"))
        self.read = read or read_with_pillow

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        image = self.read(f"{self.root}/images/{self.names[index]}.png")
        label = Path(self.root, "labels", self.names[index] + ".txt")
        return image * self.scale, self.classes[int(label.read_text()) if label.exists() else 0]


def read_with_pillow(path):
    return np.array(Image.open(path))


def write_dataset_directory(root, count=8):
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    for index in range(count):
        write_image(root, index, index)
        (root / "labels" / f"{index}.txt").write_text("1")
    return root


def write_image(root, index, value):
    """Uncompressed, so that every image has the same size."""
    pixels = np.full((6, 9, 3), value, np.uint8)
    cv2.imwrite(str(root / "images" / f"{index}.png"), pixels, [cv2.IMWRITE_PNG_COMPRESSION, 0])


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]


def return_unbatched(sample):
    return sample


def read_loader_epoch(dataset, **kwargs):
    return list(DataLoader(dataset, batch_size=None, collate_fn=return_unbatched, **kwargs))


def assert_same_samples(cached, dataset, epochs=3):
    """Assert that the same seed gives equal samples in every epoch and equal final generator states."""
    runs = []
    for source in (cached, dataset):
        seed_all(5)
        samples = [read_all(source) for _ in range(epochs)]
        runs.append([samples, random.random(), np.random.random(), torch.rand(1)])
    assert_identical(*runs)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.hasobject or isinstance(expected, np.ma.MaskedArray):
            assert_identical(actual.tolist(), expected.tolist())
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert (vars(actual), actual.requires_grad) == (vars(expected), expected.requires_grad)
    elif isinstance(expected, Image.Image):
        for describe in (
            lambda image: (image.mode, image.size, image.format, image.info, image.tobytes()),
            lambda image: image.getpalette(None),
        ):
            assert describe(actual) == describe(expected)
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (set, frozenset)):  # Their order depends on the hash seed.
        assert sorted(map(repr, actual)) == sorted(map(repr, expected))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif dataclasses.is_dataclass(expected) or type(expected).__eq__ is object.__eq__:
        assert_identical(_get_state(actual), _get_state(expected))
    else:
        assert repr(actual) == repr(expected)


def _get_state(value):
    slots = {name: getattr(value, name) for name in getattr(type(value), "__slots__", ())}
    return [slots, vars(value)] if hasattr(value, "__dict__") else slots or repr(value)


def start_python(code, *args, **kwargs):
    """Start a Python process that runs `code` and can import the modules in this directory."""
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, **kwargs.pop("env", {})}
    command = [
        *kwargs.pop("prefix", ()),
        sys.executable,
        "-B",
        "-c",
        textwrap.dedent(code),
        *map(str, args),
    ]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **kwargs
    )


def build_small_disk_prefix(directory, size):
    """Return a command prefix that mounts a private tmpfs of `size` at `directory`."""
    script = 'mount -t tmpfs -o size="$0" tmpfs "$1" && shift && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, size, str(directory)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("cannot mount a private file system")
    return prefix


def list_problem_messages(caplog):
    """Return the logged messages without the summary of what is cached."""
    return [message for message in caplog.messages if "of loading time" not in message]


def run_python(code, *args, **kwargs):
    process = start_python(code, *args, **kwargs)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output
