"""Datasets in the style of public training code can be wrapped without changes."""

import random
import time

import numpy as np
import pytest
from cacheable_datasets import assert_identical, assert_same_samples, read_all, seed_all
from PIL import Image
from public_datasets import HEIGHT, PUBLIC_DATASETS, SAMPLE_COUNT, WIDTH, write_dataset_files

from fastload import CachedDataset


@pytest.fixture
def data_directory(tmp_path):
    write_dataset_files(tmp_path)
    time.sleep(0.03)  # A file has no stat signature just after it is written.
    return tmp_path


@pytest.mark.parametrize("dataset_class", PUBLIC_DATASETS)
def test_outputs_are_equal_before_and_after_a_file_edit(dataset_class, data_directory):
    cached, expected = CachedDataset(dataset_class(data_directory)), dataset_class(data_directory)
    assert_same_samples(cached, expected)
    assert cached.stats().hits >= 2 * SAMPLE_COUNT
    pixels = np.full((HEIGHT, WIDTH, 3), 9, np.uint8)
    Image.fromarray(pixels).save(data_directory / "2.jpg")
    np.savez_compressed(data_directory / "2.npz", image=pixels, label=pixels[..., 0])
    assert_same_samples(cached, expected, epochs=1)


def test_ultralytics_mosaics_are_equal(data_directory, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
    monkeypatch.setattr(Image, "open", Image.open)  # Importing Ultralytics replaces it.
    data = pytest.importorskip("ultralytics.data", reason="ultralytics is not installed")
    for name in ("images", "labels"):
        (data_directory / name).mkdir()
    for index in range(24):
        (data_directory / f"images/{index}.jpg").write_bytes(
            (data_directory / f"{index % 6}.jpg").read_bytes()
        )
        (data_directory / f"labels/{index}.txt").write_text(f"0 0.5 0.5 0.4 0.{30 + index}")

    def read_epochs(wrap):
        kwargs = {"imgsz": 64, "batch_size": 1, "data": {"names": {0: "cat"}, "channels": 3}}
        dataset = data.YOLODataset(str(data_directory / "images"), augment=True, **kwargs)
        seed_all(0)
        dataset = wrap(dataset)
        return dataset, [[read_all(dataset) for _ in range(3)], list(dataset.buffer), random.random()]

    (cached, actual), (_, expected) = read_epochs(CachedDataset), read_epochs(lambda dataset: dataset)
    assert_identical(actual, expected)
    assert cached.stats().hits >= 24


def rotate_batch(batch):
    return {"pixels": [np.array(image.rotate(random.uniform(0, 90))) for image in batch["image"]]}


@pytest.mark.parametrize("order", ["inside", "outside", "set_transform"])
def test_hugging_face_transforms_run_on_every_read(order, data_directory, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    datasets = pytest.importorskip("datasets", reason="Hugging Face datasets is not installed")
    paths = [str(data_directory / f"{index}.jpg") for index in range(SAMPLE_COUNT)]
    source = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    expected = source.with_transform(rotate_batch)
    if order == "inside":
        cached = CachedDataset(source.with_transform(rotate_batch))
    elif order == "outside":
        cached = CachedDataset(source).with_transform(rotate_batch)
    else:
        (cached := CachedDataset(source)).set_transform(rotate_batch)
    assert_same_samples(cached, expected)
    assert cached.stats().hits >= 2 * SAMPLE_COUNT
