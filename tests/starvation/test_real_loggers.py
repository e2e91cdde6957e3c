"""Logs that mmengine's and mmcv 1's own runners write, on a simulated clock."""

import logging
import time

import pytest
import torch
from simulated_time import SimulatedMachine, list_finding_kinds
from torch.utils.data import DataLoader

from fastload.starvation.sources import read_run

EPOCH_LENGTH, WORK_SECONDS, WAIT_SECONDS = 100, 0.2, 0.002
STEADY_RATIO = WAIT_SECONDS / (WAIT_SECONDS + WORK_SECONDS)


@pytest.fixture
def clock(monkeypatch):
    machine = SimulatedMachine()
    machine.now = time.time()
    monkeypatch.setattr(time, "time", lambda: machine.now)
    monkeypatch.setattr(time, "time_ns", lambda: int(1e9 * machine.now))
    return machine


class SimulatedDataset(torch.utils.data.Dataset):
    def __init__(self, clock, length, startup_seconds=0):
        self.clock, self.length, self.startup_seconds = clock, length, startup_seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.clock.advance_time(WAIT_SECONDS + (0 if index else self.startup_seconds))
        return torch.ones(1)


class SimulatedModel(torch.nn.Linear):
    def __init__(self, clock):
        super().__init__(1, 1)
        self.advance_time = lambda: clock.advance_time(WORK_SECONDS)

    def train_step(self, *args, **kwargs):
        self.advance_time()
        return {}

    def val_step(self, *args, **kwargs):
        return [{}]


def run_mmengine(clock, directory, dataset, train_cfg, log_processor, interval):
    """Train, with 60 s of metric computation in each validation. Return the text log and scalars.json."""
    mmengine = pytest.importorskip("mmengine")
    from mmengine.evaluator import BaseMetric
    from mmengine.runner import Runner

    class SlowMetric(BaseMetric):
        default_prefix = "slow"

        def process(self, data_batch, data_samples):
            self.results.append(0)

        def compute_metrics(self, results):
            clock.advance_time(60)
            return {"score": 1}

    model = SimulatedModel(clock)
    settings = {"train_cfg": train_cfg, "log_processor": log_processor}
    (directory / "config.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    Runner(
        model,
        str(directory / "output"),
        train_dataloader=DataLoader(dataset),
        val_dataloader=DataLoader(SimulatedDataset(clock, 2)),
        val_cfg={},
        val_evaluator=[SlowMetric()],
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01}},
        default_hooks={"logger": {"type": "LoggerHook", "interval": interval}, "checkpoint": None},
        visualizer={
            "type": "Visualizer",
            "vis_backends": [{"type": "LocalVisBackend"}],
            "name": directory.name,
        },
        experiment_name=directory.name,
        cfg=mmengine.Config.fromfile(str(directory / "config.py")),
        **settings,
    ).train()
    return next(directory.rglob("*.log")), next(directory.rglob("scalars.json"))


@pytest.mark.parametrize("has_hierarchy", [False, True])
@pytest.mark.parametrize(("window_size", "interval"), [(50, 50), (50, 10), (10, 50)])
def test_mmengine_epochs(clock, tmp_path, window_size, interval, has_hierarchy):
    dataset, train_cfg = SimulatedDataset(clock, EPOCH_LENGTH, 10), {"by_epoch": True, "max_epochs": 6}
    log_processor = {"window_size": window_size, "log_with_hierarchy": has_hierarchy}
    for path in run_mmengine(clock, tmp_path, dataset, train_cfg, log_processor, interval):
        report = read_run(path).report
        assert report.steady_ratio == pytest.approx(STEADY_RATIO, abs=0.001)
        if window_size < interval:
            assert (report.verdict, "do not cover the run" in report.notes[-1]) == ("unknown", True)
        else:
            assert list_finding_kinds(report) == ["epoch_start"]
            assert report.input_bound_ratio == pytest.approx(10.2 / 30.2, abs=0.002)


def test_mmengine_iterations_with_validation(clock, tmp_path):
    train_cfg = {"by_epoch": False, "max_iters": 600, "val_interval": 200}
    log_processor = {"window_size": 50, "by_epoch": False}
    for path in run_mmengine(clock, tmp_path, SimulatedDataset(clock, 600), train_cfg, log_processor, 50):
        report = read_run(path).report
        assert report.input_bound_ratio == pytest.approx(STEADY_RATIO, abs=0.001)
        assert report.discarded_seconds == pytest.approx({"logged_pauses": 120}, abs=0.1)


@pytest.mark.parametrize("startup_seconds", [0, 10])
def test_mmcv_1_sleep_is_not_a_stall(clock, tmp_path, monkeypatch, startup_seconds):
    runners = pytest.importorskip("mmcv.runner")
    monkeypatch.setattr(runners.epoch_based_runner, "time", type("time", (), {"sleep": clock.advance_time}))
    model, logger = SimulatedModel(clock), logging.Logger("mmdet")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "train.log"))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    runner = runners.EpochBasedRunner(model, None, optimizer, str(tmp_path), logger, max_epochs=6)
    runner.register_timer_hook({"type": "IterTimerHook"})
    runner.register_logger_hooks({"interval": 10, "hooks": [{"type": "TextLoggerHook"}]})
    runner.run([DataLoader(SimulatedDataset(clock, 30, startup_seconds))], [("train", 1)])
    handler.close()
    for path in (tmp_path / "train.log", next(tmp_path.glob("*.log.json"))):
        report = read_run(path).report
        assert report.discarded_seconds == pytest.approx({"framework_sleep": 12})
        assert list_finding_kinds(report) == (["epoch_start"] if startup_seconds else [])
        assert report.host_wait_seconds == pytest.approx(6 * (startup_seconds + 30 * WAIT_SECONDS), abs=0.05)
