import time

import pytest
import torch

from fastload import DevicePrefetcher, StarvationDetector
from fastload.starvation.sources import read_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def launch_kernel():
    """Return a function that queues a kernel of `seconds` duration and returns an event at its end."""

    def launch_sleep(cycles):
        torch.cuda._sleep(int(cycles))
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    start, end = launch_sleep(1e9), launch_sleep(1e9)
    end.synchronize()
    cycles_per_second = 1e12 / start.elapsed_time(end)
    return lambda seconds: launch_sleep(seconds * cycles_per_second)


def generate_slow_batches(seconds, steps=100):
    for _ in range(steps):
        time.sleep(seconds)
        yield torch.ones(4)


def test_device_wait_is_under_2_percent_when_host_wait_is_40_percent(launch_kernel):
    detector, previous = StarvationDetector(generate_slow_batches(0.02), device="cuda"), launch_kernel(0)
    for _ in detector:
        previous, finishing = launch_kernel(0.05), previous
        finishing.synchronize()
    report = detector.report()
    assert report.input_bound_ratio < 0.02
    assert report.host_wait_seconds / report.seconds == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("wrap", [iter, lambda loader: DevicePrefetcher(loader, "cuda")])
@pytest.mark.parametrize("stall", [0.2, 0.5, 0.9])
def test_known_stalls(launch_kernel, stall, wrap):
    detector = StarvationDetector(wrap(generate_slow_batches(0.1, steps=30)), device="cuda")
    for _ in detector:
        launch_kernel(0.1 * (1 - stall))
    assert detector.report().steady_ratio == pytest.approx(stall, abs=0.02)


def test_the_loop_is_never_synchronised(launch_kernel, tmp_path):
    weight = torch.ones(4, device="cuda", requires_grad=True)
    weight.sum().backward()
    detector, busy_event = StarvationDetector(range(20), trace=tmp_path), launch_kernel(3)
    for _ in detector:
        weight.sum().backward()
        detector.current()
    assert not busy_event.query()
    assert (detector.report().steps, detector.report().device, detector.report().notes) == (20, "cuda:0", [])
    assert "backward" in read_run(tmp_path).timeline.phases


def test_memory_peaks_that_follow_the_instance_count_are_reported():
    torch.cuda.reset_peak_memory_stats()
    counts = [1, 1, 1, 20, 3, 50, 2, 100, 9, 300, 5, 400, 1, 1]
    detector = StarvationDetector(({"boxes": torch.empty(count, 4)} for count in counts), device="cuda")
    for batch in detector:
        torch.empty(len(batch["boxes"]), 1_000_000, device="cuda")
    assert "memory_peaks" in [finding.kind for finding in detector.report().findings]
