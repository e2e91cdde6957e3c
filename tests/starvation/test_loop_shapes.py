"""Random training loops in simulated time, compared with their known input-bound ratio."""

import sys
from dataclasses import dataclass
from itertools import chain, cycle, islice, pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, dataloader

from fastload import StarvationDetector
from fastload.starvation.live import writer_thread
from fastload.starvation.sources import read_run
from fastload.watch import patches

SHAPES = ("plain", "accumulate", "prefetch_group", "lookahead", "cycle", "zip", "chain", "gan", "restart")
PAUSE_POSITIONS = ("none", "between_epochs", "after_update", "before_forward")


@dataclass(frozen=True)
class LoopConfig:
    shape: str = "plain"
    pause_position: str = "none"
    wait_seconds: float = 0.1
    work_seconds: float = 0.1
    optimizer_seconds: float = 0
    pause_seconds: float = 30
    pause_interval: int = 7
    group_size: int = 1
    epoch_length: int = 40
    epoch_count: int = 3
    has_backward: bool = True
    has_validation_loader: bool = False
    exits_early: bool = False


def draw_config(rng):
    shape, work_seconds = rng.choice(SHAPES), rng.uniform(0.06, 0.5)
    group_size = int(rng.choice([2, 8, 32])) if shape in ("accumulate", "prefetch_group") else 1
    return LoopConfig(
        shape=shape,
        pause_position=rng.choice(PAUSE_POSITIONS),
        wait_seconds=work_seconds * rng.choice([0.01, 0.1, 0.5, 1, 4]),
        work_seconds=work_seconds,
        optimizer_seconds=work_seconds * rng.choice([0, 0.1, 0.5]),
        pause_seconds=work_seconds * group_size * rng.choice([5, 30, 500]),
        pause_interval=int(rng.choice([5, 11, 40])),
        group_size=group_size,
        epoch_length=int(rng.choice([8, 32, 75])),
        epoch_count=int(rng.choice([2, 3, 6])),
        has_backward=rng.random() < 0.75,
        has_validation_loader=rng.random() < 0.5,
        exits_early=rng.random() < 0.3,
    )


class SimulatedDataset:
    def __init__(self, length, load_batch):
        self.length, self.load_batch = length, load_batch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.load_batch()
        return index


class SimulatedTraining:
    """Runs the loop that `config` describes, and sums its true wait and work."""

    def __init__(self, machine, config, wrap_loader):
        self.machine, self.config, self.wrap_loader = machine, config, wrap_loader
        self.wait_seconds = self.work_seconds = self.update_count = 0
        self.rng = np.random.default_rng(0)
        self.weight = torch.ones((), requires_grad=True)
        self.weight.register_hook(lambda _: self.compute(0.6 * config.work_seconds))
        self.optimizer = torch.optim.Optimizer([self.weight], {})
        self.optimizer.step = torch.optim.Optimizer.profile_hook_step(self.apply_gradients).__get__(
            self.optimizer
        )
        datasets = [SimulatedDataset(config.epoch_length, self.load_batch) for _ in range(2)]
        self.loaders = [DataLoader(dataset, None) for dataset in datasets]
        self.validation_loader = DataLoader(SimulatedDataset(4, lambda: machine.advance_time(0.5)), None)

    @property
    def ratio(self):
        return self.wait_seconds / (self.wait_seconds + self.work_seconds)

    def load_batch(self):
        self.wait_seconds += self.config.wait_seconds
        self.machine.advance_time(self.config.wait_seconds)

    def compute(self, seconds):
        seconds *= self.rng.uniform(0.9, 1.1)
        self.work_seconds += seconds
        self.machine.advance_time(seconds)

    def apply_gradients(self, optimizer):
        self.compute(self.config.optimizer_seconds)

    def train_batch(self, forward_scale=1):
        self.compute(0.4 * forward_scale * self.config.work_seconds)
        if self.config.has_backward:
            self.weight.backward()
        else:
            self.compute(0.6 * self.config.work_seconds)

    def pause_at(self, position):
        is_due = position == "between_epochs" or (self.update_count + 1) % self.config.pause_interval == 0
        if position == self.config.pause_position and is_due:
            if self.config.has_validation_loader:
                with torch.no_grad():
                    for _ in self.validation_loader:
                        self.machine.advance_time(0.02)
            self.machine.advance_time(self.config.pause_seconds)

    def iterate_groups(self, loader):
        """Yield iterables of batches. The optimizer steps after each."""
        shape, group_size = self.config.shape, self.config.group_size
        if shape == "lookahead":
            loader = (batch for batch, _ in pairwise(chain(loader, [None])))
        if shape == "cycle":
            loader = islice(cycle(loader), 5 * self.config.epoch_length)
        if shape == "restart":
            loader = (next(iter(batches)) for batches in [loader] * self.config.epoch_length)
        iterator = iter(loader)
        if shape == "prefetch_group":
            while group := list(islice(iterator, group_size)):
                yield group
        else:
            for batch in iterator:
                yield chain([batch], islice(iterator, group_size - 1))

    def run(self):
        config, (first, second) = self.config, self.loaders
        combine = {"zip": lambda: zip(first, second, strict=True), "chain": lambda: chain(first, second)}
        combined = type("CombinedLoader", (), {"__iter__": lambda _: combine[config.shape]()})()
        self.loader = self.wrap_loader(combined if config.shape in combine else first)
        group_limit = max(config.epoch_length // config.group_size - 1, 6) if config.exits_early else None
        for _ in range(1 if config.shape == "cycle" else config.epoch_count):
            for group in islice(self.iterate_groups(self.loader), group_limit):
                self.pause_at("before_forward")
                for _ in group:
                    self.train_batch()
                if config.shape == "gan":
                    self.train_batch(forward_scale=6)
                self.optimizer.step()
                self.pause_at("after_update")
                self.update_count += 1
            group = None  # This releases the iterator, as the end of a `for` loop does.
            self.pause_at("between_epochs")
        return self


@pytest.fixture(params=["detector", "device", "watch"])
def measure_loop(request, machine, monkeypatch, tmp_path):
    """A function that runs a `LoopConfig`, and returns the report and the true ratio."""

    def measure_with_detector(config):
        training = SimulatedTraining(machine, config, StarvationDetector).run()
        return training.loader.report(), training.ratio

    def measure_with_watch(config):
        training = SimulatedTraining(machine, config, lambda loader: loader).run()
        patches._watch_state.timer.finish()
        patches._watch_state.timer.recorder.process_rows()
        writer_thread.flush()
        return read_run(tmp_path).report, training.ratio

    if request.param == "device":
        request.getfixturevalue("device")
    if request.param != "watch":
        return measure_with_detector
    monkeypatch.setenv("FASTLOAD_WATCH", str(tmp_path))
    monkeypatch.setattr(patches, "_directory", tmp_path)
    monkeypatch.setattr(patches._watch_state, "timer", None)
    monkeypatch.setattr(writer_thread, "_FLUSH_TIMEOUT_SECONDS", 60)
    for owner, name in ((dataloader._BaseDataLoaderIter, "__next__"), (DataLoader, "__iter__")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # This restores the method after the test.
    patches.patch_module(sys.modules["torch.utils.data.dataloader"])
    return measure_with_watch


@pytest.mark.parametrize("seed", range(120))
def test_ratio_is_within_two_points_or_unknown(measure_loop, seed):
    config = draw_config(np.random.default_rng(seed))
    report, expected = measure_loop(config)
    if report.verdict == "unknown":
        assert report.summary.partition(" s). ")[2], "the summary gives no reason"
        assert (
            not config.has_backward
            or config.pause_position == "before_forward"
            or (config.shape == "cycle" and config.pause_position == "after_update")
        ), (config, report.summary)
    else:
        assert report.input_bound_ratio == pytest.approx(expected, abs=0.02), config


@pytest.mark.parametrize(
    "config",
    [
        LoopConfig("prefetch_group", group_size=64, epoch_length=320, epoch_count=1, wait_seconds=0.003),
        LoopConfig("prefetch_group", group_size=64, epoch_length=320, wait_seconds=0.003, has_backward=False),
        LoopConfig("prefetch_group", "between_epochs", group_size=32, epoch_length=32),
        LoopConfig("prefetch_group", group_size=64, epoch_length=32, epoch_count=1),
        LoopConfig("accumulate", group_size=8, optimizer_seconds=1),
        LoopConfig("cycle", epoch_length=10),
        LoopConfig("plain", "before_forward", pause_seconds=0, has_validation_loader=True),
    ],
)
def test_common_loops_get_a_verdict_and_the_true_ratio(measure_loop, config, request):
    report, expected = measure_loop(config)
    if config.has_validation_loader and "watch" not in request.node.name:
        # A detector sees only its own loader, so the validation is an unexplained part of the forward pass.
        assert report.ratio_range.low < expected == pytest.approx(report.ratio_range.high, abs=0.01)
    else:
        assert report.verdict != "unknown"
        assert report.input_bound_ratio == pytest.approx(expected, abs=0.005)


def test_discarded_time_is_shown(measure_loop):
    report, _ = measure_loop(LoopConfig("plain", "after_update", pause_interval=50))
    assert report.discarded_seconds == pytest.approx({"after_update": 60})
    assert "Not counted: 60.00 s in pauses after" in str(report)


def test_cycle_without_backward_passes_is_unknown(measure_loop):
    report, expected = measure_loop(LoopConfig("cycle", has_backward=False))
    assert (report.verdict, report.input_bound_ratio) == ("unknown", pytest.approx(expected))
    assert "may be training" in report.summary


def test_two_detectors_on_the_same_steps_invalidate_their_trace(machine, tmp_path):
    training = SimulatedTraining(machine, LoopConfig(), None)
    detectors = [StarvationDetector(loader, trace=tmp_path) for loader in training.loaders]
    for _ in zip(*detectors, strict=True):
        training.train_batch()
    assert [detector.report().steps for detector in detectors] == [40, 40]
    report = read_run(tmp_path).report
    assert (report.verdict, report.findings) == ("unknown", [])
    assert "Several detectors" in report.summary


def test_finished_detector_ignores_training_on_another_detector(machine):
    training = SimulatedTraining(machine, LoopConfig(), None)
    detectors = [StarvationDetector(loader) for loader in training.loaders]
    for _ in chain(*detectors):
        training.train_batch()
    assert [detector.report().input_bound_ratio for detector in detectors] == pytest.approx(
        [0.5] * 2, abs=0.01
    )


def test_steps_with_two_backward_passes_are_read_back(machine, tmp_path):
    """The trace reader works in blocks of 4,096 steps, and a step may continue across their boundary."""
    config = LoopConfig("gan", epoch_length=4100, epoch_count=1)
    training = SimulatedTraining(
        machine, config, lambda loader: StarvationDetector(loader, trace=tmp_path)
    ).run()
    for report in (training.loader.report(), read_run(tmp_path).report):
        assert (report.steps, report.input_bound_ratio) == (4100, pytest.approx(training.ratio, abs=1e-4))
