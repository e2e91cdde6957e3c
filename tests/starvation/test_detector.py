"""Time is simulated, so that the ratios are exact."""

import copy
import itertools
import json
import os
import time
import tracemalloc
import weakref
from unittest import mock

import pytest
import torch
from simulated_time import Loader, list_finding_kinds, run_loop
from torch.utils.data import DataLoader

from fastload import StarvationDetector
from fastload.starvation.live.clocks import CudaClock, DeviceMemory
from fastload.starvation.sources import read_run


@pytest.mark.parametrize("stall", [0, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9])
def test_ratio_equals_simulated_stall(machine, stall):
    report = run_loop(machine, Loader(machine, wait=stall), step=1 - stall, epochs=2)
    assert report.input_bound_ratio == pytest.approx(stall)


def test_slow_loader_is_input_bound(machine):
    report = run_loop(machine, Loader(machine, wait=0.03), step=0.01, epochs=2)
    assert (report.input_bound_ratio, report.steady_ratio) == pytest.approx((0.75, 0.75))
    assert (report.verdict, report.steps) == ("input_bound", 40)
    assert [finding.kind for finding in report.findings] == ["input_bound"]
    assert "75.0%" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["kind"] == "input_bound"


def test_startup_wait_is_counted_and_reported_separately(machine):
    report = run_loop(machine, Loader(machine, wait=0, start=2), step=0.1)
    assert (report.input_bound_ratio, report.steady_ratio, report.startup_seconds) == pytest.approx(
        (0.5, 0, 2)
    )
    assert (report.verdict, report.findings) == ("not_input_bound", [])
    assert "a cache will not help" in str(report)


def test_a_slow_start_to_every_epoch_is_a_finding(machine):
    report = run_loop(machine, Loader(machine, wait=0, start=2), step=0.1, epochs=3)
    assert [finding.kind for finding in report.findings] == ["epoch_start"]


def test_too_few_steps_give_no_verdict(machine):
    assert run_loop(machine, [], step=1).input_bound_ratio is None
    assert run_loop(machine, Loader(machine, wait=1, steps=2), step=1).verdict == "unknown"


def test_time_after_a_break_does_not_count(machine):
    detector = StarvationDetector(Loader(machine, wait=1), device="cpu")
    batches = iter(detector)
    for _ in zip(range(8), batches, strict=False):
        machine.advance_time(1)
    machine.advance_time(100)
    del batches
    assert detector.report().input_bound_ratio == 0.5


def test_time_between_iter_and_the_first_next_does_not_count(machine):
    detector = StarvationDetector(Loader(machine, wait=0, start=2), device="cpu")
    batches = iter(detector)
    machine.advance_time(100)
    for _ in batches:
        machine.advance_time(0.1)
    assert detector.report().startup_seconds == 2


def test_epochs_that_end_before_the_loader_is_exhausted(machine):
    detector = StarvationDetector(Loader(machine, wait=1), device="cpu")
    for _ in range(3):
        for _ in itertools.islice(detector, 10):
            machine.advance_time(1)
        machine.advance_time(100)
    assert detector.report().input_bound_ratio == pytest.approx(0.5)


def test_validation_after_the_backward_pass_is_discarded_and_shown(machine):
    detector = StarvationDetector(Loader(machine, wait=0.1, steps=1000), device="cpu")
    (weight := torch.ones((), requires_grad=True)).register_hook(lambda _: machine.advance_time(0.1))
    for step, _ in enumerate(detector, 1):
        weight.backward()
        machine.advance_time(0 if step % 200 else 30)
    assert detector.report().input_bound_ratio == pytest.approx(0.5, abs=0.01)
    assert list_finding_kinds(detector.report()) == ["input_bound"]
    assert "Not counted: 150.00 s" in str(detector.report())


def test_long_steps_without_a_backward_pass_give_a_range(machine):
    detector = StarvationDetector(Loader(machine, wait=0.1, steps=1000), device="cpu")
    for step, _ in enumerate(detector, 1):
        machine.advance_time(0.1 if step % 200 else 30)
    report = detector.report()
    assert (report.verdict, report.ratio_range) == ("unknown", pytest.approx((100 / 349.5, 0.5)))
    assert "149.50 s in unusually long steps" in report.summary


@pytest.mark.parametrize("period", [2, 8, 32])
def test_accumulation_that_fetches_its_batches_first(machine, period):
    detector = StarvationDetector(Loader(machine, wait=0.01, steps=40 * period + 1), device="cpu")
    for step, _ in enumerate(detector, 1):
        machine.advance_time(0 if step % period else 0.19 * period)
    assert detector.report().input_bound_ratio == pytest.approx(0.05, abs=0.001)
    assert detector.report().findings == []


@pytest.mark.parametrize(("wait", "expected"), [(0.02, 0), (0.08, 0.375)])
def test_a_wait_behind_queued_device_work_is_not_starvation(machine, device, wait, expected):
    detector = StarvationDetector(Loader(machine, wait))
    for _ in detector:
        machine.launch(0.05)
    # The detector never blocked the host.
    assert machine.now == pytest.approx(20 * wait)
    report = detector.report()
    assert report.steady_ratio == pytest.approx(expected)
    assert report.host_wait_seconds == pytest.approx(20 * wait)


def test_host_clock_measures_real_time():
    detector = StarvationDetector((time.sleep(0.005) or number for number in range(8)), device="cpu")
    assert list(detector) == list(range(8))
    assert detector.report().host_wait_seconds >= 0.04
    assert len(StarvationDetector([1, 2])) == 2


def test_device_ratio_excludes_overlapped_host_wait(device):
    detector = StarvationDetector(Loader(device, wait=0.02, steps=100))
    for _ in detector:
        previous = device.record_event()
        device.launch(0.05)
        # Reading the previous step's loss synchronizes in this way.
        device.wait_for_event(previous)
    report = detector.report()
    assert report.input_bound_ratio < 0.02
    assert report.host_wait_seconds / report.seconds == pytest.approx(0.4, abs=0.01)


def test_current_values_follow_a_change_and_never_wait(device):
    detector = StarvationDetector(loader := Loader(device, wait=0.02, steps=400))
    assert detector.current() == {}
    for step, _ in enumerate(detector):
        device.launch(0.02)
        loader.wait = 0.02 if step < 200 else 0.08
        before, values = device.now, detector.current()
        assert device.now == before
    expected = {"recent_ratio": 0.75, "step_seconds": 0.08, "wait_seconds": 0.06, "host_wait_seconds": 0.08}
    assert values == pytest.approx({"input_bound_ratio": 0.6, **expected}, abs=0.01)


@pytest.mark.parametrize("method", ["record_event", "is_complete", "get_elapsed_seconds", "read_memory"])
def test_clock_error_does_not_propagate(device, method, caplog):
    device.has_memory = True
    detector, received = StarvationDetector(range(30)), []
    for number in detector:
        received.append(number)
        if number == 10:
            setattr(device, method, lambda *_: 1 / 0)
    assert received == list(range(30))
    assert "Measuring stopped early, on ZeroDivisionError" in detector.report().notes[0]
    assert len(caplog.records) == 1


def test_loader_error_propagates():
    with pytest.raises(ZeroDivisionError):
        list(StarvationDetector(1 / number for number in (1, 0)))


def test_memory_is_bounded(tmp_path):
    detector = StarvationDetector(range(30_000), trace=tmp_path)
    tracemalloc.start()
    sizes = [(sum(detector), detector.report(), tracemalloc.get_traced_memory()[0])[2] for _ in range(3)]
    tracemalloc.stop()
    # The limit is one byte for each step.
    assert sizes[2] - sizes[0] < 60_000


def test_training_is_not_changed(tmp_path):
    def train(wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        for batch in wrap(DataLoader(torch.rand(32, 4), 4, shuffle=True)):
            (model(batch) * torch.rand(1)).sum().backward()
        return model.weight.grad

    assert torch.equal(train(iter), train(lambda loader: StarvationDetector(loader, trace=tmp_path)))


def test_a_used_detector_can_be_copied():
    list(detector := StarvationDetector([1, 2]))
    assert list(copy.deepcopy(detector)) == [1, 2]


def test_memory_peaks_correlated_with_instance_count(device, rng):
    device.has_memory, peak_bytes = True, 0
    counts = (rng.pareto(1, 500) * 3).astype(int).clip(0, 2000)
    detector = StarvationDetector(([None], [{"boxes": torch.empty(count, 4)}]) for count in counts)
    for _, (target,) in detector:
        peak_bytes = max(peak_bytes, 2 * 10**9 + 37 * 201_600 * len(target["boxes"]))
        device.device_memory = DeviceMemory(10**9, peak_bytes, 0)
        device.advance_time(0.1)
    (finding,) = detector.report().findings
    assert (finding.kind, finding.step) == ("memory_peaks", counts.argmax() + 1)
    assert f"at {counts.max():,}. It is not a leak" in finding.evidence


def test_uncorrelated_memory_peaks_are_not_a_finding(device, rng):
    device.has_memory = True
    detector = StarvationDetector({"boxes": torch.empty(count, 4)} for count in rng.integers(0, 50, 200))
    for step, _ in enumerate(detector):
        device.device_memory = DeviceMemory(10**9, 10**9 + step * 10**7, 0)
        device.advance_time(0.1)
    assert "memory_peaks" not in list_finding_kinds(detector.report())


@pytest.mark.parametrize(("contention", "confirms"), [(0, True), (0.03, False)])
def test_replay(machine, contention, confirms):
    loads = []

    def batches():
        for _ in range(20):
            loads.append(machine.advance_time(0.03))
            yield [1]

    def step(batch):
        assert batch.pop() == 1
        machine.advance_time(0.01 + contention * bool(loads))
        loads.clear()

    detector = StarvationDetector(type("Batches", (), {"__iter__": lambda _: batches()})(), device="cpu")
    result = detector.replay(step)
    assert (result.speedup, result.confirms) == (pytest.approx(4 + 100 * contention), confirms)
    assert detector.report().steps == 20


def test_one_rank_cannot_tell_a_wait_for_a_validating_rank_from_work(machine):
    detector = StarvationDetector(Loader(machine, wait=1), device="cpu")
    for epoch in range(3):
        for step, _ in enumerate(detector):
            machine.advance_time(100 if epoch and not step else 1)
    assert (detector.report().verdict, detector.report().ratio_range.high) == ("unknown", pytest.approx(0.5))


def test_replays_are_not_measured(machine, tmp_path):
    def step(_):
        (weight := torch.ones(1, requires_grad=True)).register_hook(lambda _: machine.advance_time(1))
        weight.sum().backward()

    detector = StarvationDetector(Loader(machine, wait=1, steps=101), device="cpu", trace=tmp_path)
    detector.replay(step)
    iter(detector)
    assert detector.report().input_bound_ratio == pytest.approx(0.5)


@pytest.mark.parametrize("rank", ["-1", "low"])
def test_invalid_rank_variable_is_ignored(tmp_path, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    list(detector := StarvationDetector(range(9), trace=tmp_path))
    assert detector.report().steps == read_run(tmp_path).report.steps


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_frees_none_of_its_parents_events(device):
    detector = StarvationDetector(range(9))
    next(iter(detector))
    parent_timer = weakref.ref(detector._timer)
    if not (child := os.fork()):
        del detector
        os._exit(parent_timer() is None)
    assert os.waitpid(child, 0)[1] == 0
    del detector
    assert parent_timer() is None


def test_phase_events_are_recorded_on_the_compute_stream():
    clock = CudaClock("cuda:0")
    clock._cuda = cuda = mock.MagicMock(**{"is_current_stream_capturing.return_value": False})
    cuda.current_stream.side_effect = ["compute", "side"]
    clock.record_event()
    assert clock.record_phase_event().record.call_args_list == [mock.call("compute")] * 2
