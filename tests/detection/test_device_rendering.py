"""The loader's device path: on CUDA, in Triton's interpreter, and with its launches counted."""

import logging
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from colored_shapes import make_noise_sample
from generated_coco import is_dali_installed, snapshot_batch
from torch.utils.data import Subset

from fastload import DetectionDataset, DetectionLoader, StaleCacheError
from fastload import transforms as T
from fastload.augmentation.rendering import device_check
from fastload.detection.loading import loader as loader_module
from fastload.torch_utils.nested_batches import list_leaves
from fastload.transfer.copy_stream import CopyStream

pytest.importorskip("triton", "3.3")

STEPS = [T.Mosaic(100), T.RandomAffine(24, scale=(0.9, 1.5), translate=0.1), T.RandomFlip()]
CASES = [
    {"target_format": "ultralytics", "device_cache_bytes": 1 << 30},
    {"target_format": "detr", "device_cache_bytes": 2 << 20},
    {"masks": "compact", "keep_crowd": True},
    {"decoder": "dali" if is_dali_installed() else "cpu", "device_cache_bytes": 2 << 20},
]


def check_loader_against_cpu(dataset, device, options, epoch_count):
    options = {"transforms": STEPS, "seed": 0, **options}
    reference = DetectionLoader(dataset, 2, **options)
    with mock.patch.object(loader_module, "_can_use_triton", device_check.can_render_on):
        loader = DetectionLoader(dataset, 2, device=device, **options)
    assert loader._uses_triton
    batches = [batch for _ in range(epoch_count) for batch in loader]  # Later batches must not change these.
    expected_batches = [batch for _ in range(epoch_count) for batch in reference]
    for actual, expected in zip(list_leaves(batches), list_leaves(expected_batches), strict=True):
        is_image = (
            isinstance(actual, torch.Tensor) and actual.shape[-3:] == (3, 24, 24) and expected.max() > 1
        )
        if is_image:
            assert (actual.cpu().int() - expected).abs().max() <= 2
        else:
            assert snapshot_batch(actual) == snapshot_batch(expected)
    cache = loader._tasks.device_cache
    assert bool(cache.sources) == bool(cache.max_bytes)
    assert sum(tensor.nbytes for tensor in cache._tensors) <= cache.used_bytes <= cache.max_bytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", CASES)
def test_batches_equal_those_of_the_cpu_on_cuda(dataset, options):
    check_loader_against_cpu(dataset, "cuda", options, 3)


def test_batches_equal_those_of_the_cpu_in_the_interpreter(dataset):
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(
        [sys.executable, __file__, dataset.path], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.fixture
def launches(monkeypatch):
    """Put the loader on its device path, and record uploads and launches. No kernel runs."""
    from fastload.augmentation.rendering import triton_kernels

    names, move_tensor = [], torch.Tensor.to
    for name in triton_kernels.__all__:
        kernel = mock.MagicMock()
        kernel.__getitem__.return_value = lambda *args, name=name: names.append(name)
        monkeypatch.setattr(triton_kernels, name, kernel)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda *args, **kwargs: names.append("copy") or move_tensor(*args, **kwargs)
    )
    monkeypatch.setattr(loader_module, "_can_use_triton", lambda device: True)
    return names


@pytest.mark.parametrize("target_format", ["torchvision", "detr", "ultralytics"])
def test_launches_do_not_grow_with_the_batch_or_its_instances(launches, target_format):
    counts = []
    for batch_size, instance_count in [(1, 1), (64, 1), (8, 200)]:
        samples = [make_noise_sample(30, 40, instance_count)] * batch_size
        steps = [T.Mosaic(24, (1, 1)), T.RandomHSV(), T.ToFloat(), T.Normalize()]
        loader = DetectionLoader(
            samples, batch_size, transforms=steps, target_format=target_format, keep_crowd=True
        )
        (batch,) = loader._produce_batches(loader._list_requests(0))
        launches.clear()
        batch.create_batch(CopyStream(torch.device("cpu")))
        counts.append(len(launches) + (target_format == "detr"))  # Its padding mask takes one more.
        assert launches.count("render_images") == launches.count("render_masks") == 1
    assert counts[0] == counts[1] == counts[2] <= 8


def test_resident_samples_are_not_read_again_and_never_stale(launches, source):
    dataset = DetectionDataset(source.build())
    loader = DetectionLoader(dataset, 4, transforms=[T.RandomFlip()], device_cache_bytes=1 << 30)
    list(loader)
    with mock.patch.object(DetectionDataset, "annotations", pytest.fail):
        assert len(list(loader)) == 3
    source.content["annotations"].pop()
    source.save()
    with pytest.raises(StaleCacheError):
        next(iter(loader))


def test_a_renderer_that_disagrees_is_not_used(launches, caplog):
    with caplog.at_level(logging.WARNING):
        assert not device_check.can_render_on.__wrapped__(torch.device("cpu"))
    (message,) = caplog.messages
    assert "rendering on the CPU" in message
    assert "differ from the CPU's" in message


if __name__ == "__main__":
    from fastload.augmentation.rendering import triton_renderer

    triton_renderer._IMAGE_TILE = (32, 32)  # The interpreter takes milliseconds for each tile.
    for case in CASES:
        check_loader_against_cpu(Subset(DetectionDataset(sys.argv[1]), np.arange(3)), "cpu", case, 2)
