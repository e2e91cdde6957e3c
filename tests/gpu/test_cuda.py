"""Each race runs twice: with its guard, where the result must be correct, and without, where it must not."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from fastload import DaliDecoder, DetectionLoader, DevicePrefetcher
from fastload.transfer.copy_stream import CopyStream
from fastload.transforms import RandomFlip, Resize, ToFloat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

BATCH_COUNT, TENSOR_LENGTH = 60, 1 << 20


def keep_gpu_busy():
    torch.cuda._sleep(20_000_000)  # Cycles: 10 ms at 2 GHz.


class MovableObject:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return MovableObject(self.tensor.to(device))


@pytest.fixture(params=[True, False], ids=["guarded", "unguarded"])
def is_guarded(request):
    return request.param


@pytest.fixture
def remove_guard(is_guarded, monkeypatch):
    return lambda name, replacement=lambda *_: None: (
        is_guarded or monkeypatch.setattr(CopyStream, name, replacement)
    )


@pytest.fixture
def _slow_copies(monkeypatch):
    copy = CopyStream._copy_to_device
    monkeypatch.setattr(
        CopyStream,
        "_copy_to_device",
        lambda copy_stream, staged: (keep_gpu_busy(), copy(copy_stream, staged))[1],
    )


def are_batches_correct(batches, before_read=lambda: None, length=TENSOR_LENGTH):
    """Return whether the sum of each batch k is that of a tensor filled with k."""
    sums = torch.zeros(BATCH_COUNT, dtype=torch.int64, device="cuda")
    for number, batch in enumerate(DevicePrefetcher(batches, "cuda")):
        before_read()
        sums[number] = getattr(batch, "tensor", batch).sum()
    return sums.tolist() == [number * length for number in range(BATCH_COUNT)]


@pytest.mark.parametrize("length", [100, TENSOR_LENGTH])
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, MovableObject])
def test_a_batch_is_not_overwritten_while_work_on_it_is_queued(is_guarded, remove_guard, wrap, length):
    remove_guard("record_consumer_stream")
    batches = (wrap(torch.full((length,), number)) for number in range(BATCH_COUNT))
    assert are_batches_correct(batches, keep_gpu_busy, length) == is_guarded


@pytest.mark.usefixtures("_slow_copies")
def test_a_batch_is_not_read_before_it_has_arrived(is_guarded, remove_guard):
    remove_guard("wait_for_event")
    assert (
        are_batches_correct(torch.full((TENSOR_LENGTH,), number) for number in range(BATCH_COUNT))
        == is_guarded
    )


@pytest.mark.usefixtures("_slow_copies")
def test_a_loader_may_rewrite_its_pinned_memory(is_guarded, remove_guard):
    remove_guard("_stage_tensor", lambda _, tensor: tensor)
    pinned = torch.empty(TENSOR_LENGTH, dtype=torch.int64, pin_memory=True)
    assert are_batches_correct(pinned.fill_(number) for number in range(BATCH_COUNT)) == is_guarded


def test_a_batch_that_the_loader_makes_on_a_stream_of_its_own(is_guarded, remove_guard):
    remove_guard("wait_for_current_stream")
    loader_stream, kept = torch.cuda.Stream(), torch.full((BATCH_COUNT, TENSOR_LENGTH), -1, device="cuda")
    torch.cuda.synchronize()

    def generate_batches():
        yield kept[0].fill_(0)
        for number in range(1, BATCH_COUNT):
            torch.cuda.set_stream(loader_stream)  # The prefetcher's thread has a current stream of its own.
            keep_gpu_busy()
            yield kept[number].fill_(number)

    assert are_batches_correct(generate_batches()) == is_guarded


def test_a_seeded_run_repeats_when_the_loader_augments_on_the_device():
    def generate_batches():
        for _ in range(BATCH_COUNT):
            yield torch.rand(4, device="cuda")

    def run_loop(batches):
        torch.manual_seed(0)
        return [(batch + 2 * torch.rand(4, device="cuda")).tolist() for batch in batches]

    assert run_loop(DevicePrefetcher(generate_batches(), "cuda")) == run_loop(generate_batches())


def make_loader(dataset, decoder):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")
    steps = [Resize(300), RandomFlip(), ToFloat()]
    return DetectionLoader(dataset, 4, transforms=steps, shuffle=True, seed=0, device="cuda", decoder=decoder)


@pytest.mark.parametrize("decoder", ["cpu", "dali"])
def test_memory_is_flat_over_forty_epochs(dataset, decoder):
    loader, free_bytes = make_loader(dataset, decoder), []
    for _ in range(40):
        for images, _ in loader:
            images[0].sum()
        torch.cuda.synchronize()
        free_bytes.append(torch.cuda.mem_get_info()[0])  # DALI's memory is not in torch's statistics.
    assert free_bytes[9] - free_bytes[-1] < 50 << 20


@pytest.mark.parametrize("decoder", ["cpu", "dali"])
def test_the_loader_does_not_wait_for_the_consumers_stream(dataset, decoder):
    loader = make_loader(dataset, decoder)
    kept = [list(loader) for _ in range(3)]  # Allocating new memory may wait for the device.
    del kept
    torch.cuda.synchronize()
    torch.cuda._sleep(6_000_000_000)
    busy_event = torch.cuda.current_stream().record_event()
    assert len(list(loader)) == 3
    assert not busy_event.query()


def test_decoding_leaves_other_tensors_intact_and_dropped_results_readable():
    pytest.importorskip("nvidia.dali")
    files = []
    for level in range(0, 256, 32):
        Image.fromarray(np.full((1200, 1600, 3), level, np.uint8)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    decoder, mismatch_count = DaliDecoder("cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    for number in range(200):
        other = torch.full((1 << 24,), 7, dtype=torch.uint8, device="cuda")
        keep_gpu_busy()
        mismatch_count += (other != 7).sum()
        del other
        image = decoder([files[number % 8]] * 8)[0]
        keep_gpu_busy()
        mismatch_count += ((image.int() - 32 * (number % 8)).abs() > 2).sum()
    assert mismatch_count.item() == 0
