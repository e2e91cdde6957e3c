import re
import time

import pytest
import torch
from builtin_configs import Recorder, make_runner
from generated_coco import run_command
from mmengine.hooks import Hook
from plain_values import to_plain_values
from training_runs import FLIP_AND_PACK, LOAD, make_small_config, run_training

from fastload import DevicePrefetcher


class SlowHook(Hook):
    priority = "LOW"

    def after_train_iter(self, *_, **__):
        time.sleep(0.2)


def delay_sample(results):
    time.sleep(0.05)
    return results


def make_logging_config(source):
    config = make_small_config(source)
    config.default_hooks.logger.interval = 1
    return config


def test_slow_input_is_logged_and_reported(shared_source, tmp_path):
    class SlowInput(Hook):
        def before_train(self, runner):
            runner.train_dataloader.dataset.pipeline.transforms.insert(2, delay_sample)

    hook = {"trace": str(tmp_path / "trace")}
    run = run_training(make_logging_config(shared_source), tmp_path, hook, len, hooks=[SlowInput()])
    assert float(re.findall(r"Epoch\(train\).* input_bound: ([\d.]+)", run.log)[-1]) > 0.5
    assert run.report.input_bound_ratio > 0.5
    assert str(run.report) in run.log
    assert run_command("report", tmp_path / "trace").exit_code == 0


def test_other_hooks_do_not_count_as_input(shared_source, tmp_path):
    run = run_training(make_logging_config(shared_source), tmp_path, {}, len, hooks=[SlowHook()])
    assert float(re.findall(r"data_time: ([\d.]+)", run.log)[-1]) > 0.1
    assert run.report.input_bound_ratio < 0.25


def test_the_line_in_default_hooks_keeps_the_other_hooks(shared_source, tmp_path):
    config = make_small_config(shared_source)
    config.custom_hooks = [{"type": "PipelineSwitchHook", "switch_epoch": 1, "switch_pipeline": []}]
    runners = [make_runner(config, tmp_path, Recorder(len), hook) for hook in (None, {})]
    baseline, hooked = ({type(hook).__name__ for hook in runner.hooks} for runner in runners)
    assert hooked == baseline | {"FastloadHook"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"max_bytes": "8GB"}, "max_bytes must be a number"), ({"deterministic": [3]}, "names of transforms")],
)
def test_invalid_settings_raise_on_construction(settings, message, shared_source, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        make_runner(make_small_config(shared_source), tmp_path, Recorder(len), settings)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_prefetching_moves_what_the_preprocessor_would(device, shared_source, tmp_path, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA")
    monkeypatch.setattr("fastload.transfer.prefetcher.resolve_device", torch.device)
    device += ":0" * (device == "cuda")
    batches = run_training(
        make_small_config(shared_source, [*LOAD, *FLIP_AND_PACK]), tmp_path, {}, lambda batch: batch
    ).batches
    for batch, moved in zip(batches, DevicePrefetcher(batches, device), strict=True):
        sample, before = moved["data_samples"][0], batch["data_samples"][0]
        tensors = moved["inputs"][0], sample.gt_instances.bboxes.tensor, sample.ignored_instances.labels
        assert {tensor.device for tensor in tensors} == {torch.device(device)}
        assert before.gt_instances.labels.is_cpu
        assert sample.metainfo == before.metainfo
        assert sample.gt_instances.masks.compact is not None
        if device != "meta":
            assert to_plain_values(sample.cpu()) == to_plain_values(before)
