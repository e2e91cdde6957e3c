"""A CUDA graph is captured in torch's default mode while fastload works in the background."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fastload import DetectionLoader, DevicePrefetcher
from fastload.transfer import copy_stream
from fastload.transforms import Resize, ToFloat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def capture_in_every_step(batches, capture_seconds):
    """Yield each batch, after capturing and replaying a graph while the next ones are fetched."""
    counter, step_count = torch.zeros((), device="cuda"), 0
    for step_count, batch in enumerate(batches, 1):  # noqa: B007
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter.add_(1)
            time.sleep(capture_seconds)
        graph.replay()
        yield batch
    assert counter.item() == step_count > 0


def check_prefetcher():
    def generate_batches():
        for index in range(6):
            time.sleep(0.2)  # The copy then begins during the capture.
            yield torch.full((1 << (20 + index),), index, dtype=torch.uint8)  # Each size needs new memory.

    batches = capture_in_every_step(DevicePrefetcher(generate_batches(), "cuda"), 0.5)
    assert [batch.unique().tolist() for batch in batches] == [[index] for index in range(6)]


def test_the_prefetcher_does_not_abort_a_capture():
    check_prefetcher()


def test_the_prefetcher_aborts_a_capture_without_the_guard():
    """This runs in a new process, since a failed capture leaves torch's allocator unusable."""
    process = subprocess.run([sys.executable, Path(__file__)], capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    assert re.search("CUDA error: .*captur", process.stderr)


@pytest.mark.parametrize("decoder", ["cpu", "dali"])
def test_the_loader_does_not_abort_a_capture(dataset, decoder):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")

    steps = [Resize(300), ToFloat()]
    loader = DetectionLoader(dataset, 2, transforms=steps, device="cuda", decoder=decoder, threads=1)
    expected = [image.sum().item() for images, _ in loader for image in images]
    prepare = loader._tasks.plan
    # The delay makes the loader's work overlap the captures.
    loader._tasks.plan = lambda *args: (time.sleep(0.25), prepare(*args))[1]
    batches = capture_in_every_step(loader, 0.6)
    assert [image.sum().item() for images, _ in batches for image in images] == expected


if __name__ == "__main__":
    copy_stream.ignore_captures_of_other_threads = lambda: None
    check_prefetcher()
