import gc
import logging
from pathlib import Path

import mmdet
import pytest
import torch
from generated_coco import run_command
from mmcv import Config
from mmcv.runner import build_runner
from mmdet.apis import set_random_seed
from mmdet.datasets import build_dataloader, build_dataset
from plain_values import CLASSES, to_plain_values
from snippets import get_snippet

from fastload.adapters.mmdet import CompactMasks

CONFIGS = {
    "mask-rcnn": "mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py",
    "multi-scale": "mask_rcnn/mask_rcnn_r50_caffe_fpn_mstrain_1x_coco.py",
    "lsj": "strong_baselines/mask_rcnn_r50_fpn_syncbn-all_rpn-2conv_lsj_50e_coco.py",
    "yolox": "yolox/yolox_s_8x8_300e_coco.py",
}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def train_step(self, batch, optimizer):
        self.seen.append(to_plain_values(batch))
        return {"log_vars": {"loss": 0.0}, "num_samples": 2}


def load_builtin_config(name, source):
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / CONFIGS[name])
    for dataset in (config.data.train, config.data.val):
        dataset.update({"times": 1} if "times" in dataset else {})
        inner = dataset.get("dataset", dataset)
        inner.update(
            ann_file=str(source.json_path), img_prefix=str(source.directory / "images"), classes=CLASSES
        )
    return config


def run_training(dataset_config, directory, hook=None, runner_type="EpochBasedRunner"):
    gc.collect()
    set_random_seed(3)
    dataset = build_dataset(dataset_config)
    loader = build_dataloader(dataset, 2, 2, dist=False, seed=3, runner_type=runner_type)
    length = {"max_epochs": 2} if runner_type == "EpochBasedRunner" else {"max_iters": 12}
    parts = {"model": Recorder(), "work_dir": str(directory), "logger": logging.getLogger("runner")}
    parts["optimizer"] = torch.optim.SGD([torch.zeros(1)], 0.1)
    runner = build_runner({"type": runner_type, **length}, parts)
    runner.register_timer_hook({"type": "IterTimerHook"})
    runner.register_logger_hooks({"interval": 1, "hooks": [{"type": "TextLoggerHook"}]})
    if hook is not None:
        runner.register_hook_from_cfg({"type": "FastloadHook", **hook})
    runner.run([loader], [("train", 1)])
    return runner.model.seen, next(
        (candidate for candidate in runner.hooks if hasattr(candidate, "stats")), None
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_batches_are_the_same_with_the_wrapper_and_with_the_hook(name, shared_source, tmp_path):
    config, path = load_builtin_config(name, shared_source).data.train, str(tmp_path / "cache")
    baseline, _ = run_training(config, tmp_path)
    assert run_training({"type": "FastloadDataset", "dataset": config, "path": path}, tmp_path)[0] == baseline
    batches, hook = run_training(config, tmp_path, {"path": path})
    assert batches == baseline
    assert hook.stats().hits > 0 == hook.stats().misses


@pytest.mark.parametrize("runner_type", ["EpochBasedRunner", "IterBasedRunner"])
def test_the_detector_logs_and_reports(runner_type, shared_source, tmp_path, caplog):
    config = load_builtin_config("mask-rcnn", shared_source).data.train
    with caplog.at_level(logging.INFO, "runner"):
        batches, hook = run_training(
            {"type": "FastloadDataset", "dataset": config}, tmp_path, {}, runner_type
        )
    assert "input_bound: " in caplog.text
    assert str(hook.report()) in caplog.text
    assert batches == run_training(config, tmp_path, runner_type=runner_type)[0]


@pytest.mark.parametrize("name", ["mask-rcnn", "multi-scale"])
def test_only_a_fixed_resize_can_be_cached(name, shared_source, monkeypatch):
    monkeypatch.setattr("fastload.adapters.mmdet.prefix_selection._MIN_RELATIVE_EFFICIENCY", float("-inf"))
    config = load_builtin_config(name, shared_source).data.train
    config.pipeline.insert(2, {"type": "FilterAnnotations", "min_gt_bbox_wh": (17, 17)})
    baseline, cached = build_dataset(config), build_dataset({"type": "FastloadDataset", "dataset": config})
    assert len(cached.pipeline.cached_prefix.steps) == (4 if name == "mask-rcnn" else 3)
    for seed in range(3):
        samples = [set_random_seed(seed) or to_plain_values(dataset[0]) for dataset in (baseline, cached)]
        assert samples[0] == samples[1]


def test_the_dataset_keeps_its_class_and_has_compact_masks(shared_source):
    data = load_builtin_config("mask-rcnn", shared_source).data
    cached = build_dataset({"type": "FastloadDataset", "dataset": data.train})
    assert type(cached[0]["gt_masks"].data) is CompactMasks
    assert (type(cached).__name__, cached.CLASSES, len(cached.flag)) == ("CocoDataset", CLASSES, 9)
    validation = build_dataset({"type": "FastloadDataset", "dataset": data.val}, {"test_mode": True})
    assert to_plain_values(validation[2]) == to_plain_values(build_dataset(data.val, {"test_mode": True})[2])


def test_the_commands_and_a_corrected_label(source, tmp_path):
    config, cache = load_builtin_config("mask-rcnn", source), tmp_path / "cache"
    (tmp_path / "config.py").write_text(f"data = {config.data.to_dict()!r}")
    assert "19 samples" in run_command("build-cache", tmp_path / "config.py", "-o", cache).output
    assert "DefaultFormatBundle" in run_command("profile", tmp_path / "config.py", "--samples", 4).output
    source.content["annotations"][0]["segmentation"] = [[1, 1, 30, 2, 9, 40]]
    source.save()
    batches, hook = run_training(config.data.train, tmp_path, {"path": str(cache)})
    assert batches == run_training(config.data.train, tmp_path)[0]
    assert hook.stats().misses == 1


def test_the_documented_config(shared_source, tmp_path):
    (tmp_path / "base.py").write_text(
        f"data = {load_builtin_config('mask-rcnn', shared_source).data.to_dict()!r}"
    )
    (tmp_path / "config.py").write_text(
        '_base_ = "base.py"\n' + get_snippet("docs/mmdet.md", "custom_imports")
    )
    config = Config.fromfile(tmp_path / "config.py")
    assert type(build_dataset(config.data.train)[0]["gt_masks"].data) is CompactMasks
    assert run_training(config.data.train, tmp_path, config.custom_hooks[-1])[1].report().steps > 0
