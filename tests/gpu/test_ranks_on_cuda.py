"""Programs that name their device and never call `torch.cuda.set_device`."""

import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SHARDING_PROGRAM = """
import sys
import torch
import torch.distributed as dist
from fastload import DetectionDataset, DetectionLoader

cache_path, store_path, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("nccl", f"file://{store_path}", rank=rank, world_size=2)
device = f"cuda:{rank % torch.cuda.device_count()}"
dataset = DetectionDataset(cache_path)
loader = DetectionLoader(dataset, 2, shuffle=True, seed=7 + rank, shard="train", device=device)
print(loader.seed, torch._C._cuda_hasPrimaryContext(0), flush=True)
sys.stdin.read()
"""

SECOND_DEVICE_PROGRAM = """
import sys
import torch
from fastload import DetectionDataset, DetectionLoader, StarvationDetector, transforms

dataset = DetectionDataset(sys.argv[1])
loader = DetectionLoader(dataset, 2, transforms=[transforms.Resize(99)], device="cuda:1")
detector = StarvationDetector(loader)
devices = {str(images[0].device) for images, _ in detector}
print(*devices, detector.report().device, torch._C._cuda_hasPrimaryContext(0))
"""


def test_ranks_agree_on_the_seed_without_using_device_0(dataset, tmp_path):
    command = [sys.executable, "-c", SHARDING_PROGRAM, dataset.path, tmp_path / "store"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "0"], **pipes) as first,
        subprocess.Popen([*command, "1"], **pipes) as second,
    ):
        assert [first.stdout.readline(), second.stdout.readline()] == ["7 False\n"] * 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_loading_on_device_1_creates_no_context_on_device_0(dataset):
    output = subprocess.check_output([sys.executable, "-c", SECOND_DEVICE_PROGRAM, dataset.path], text=True)
    assert output.split() == ["cuda:1", "cuda:1", "False"]
