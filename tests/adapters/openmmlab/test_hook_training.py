"""A real Mask R-CNN has the same losses whichever way fastload is added to its training."""

import json
import os
import subprocess
import sys
from pathlib import Path

from builtin_configs import HOOK, load_builtin_config, shrink_mask_rcnn
from generated_coco import run_command
from plain_values import CLASSES

SCRIPT_PATH = Path(__file__).with_name("train_from_config.py")
IMAGE_COUNT, STEP_COUNT = 8, 8


def make_config(data_directory, classes, work_directory, device):
    config = load_builtin_config("mask-rcnn", data_directory, classes)
    shrink_mask_rcnn(config)
    config.train_dataloader.dataset.indices = IMAGE_COUNT
    config.update(
        {f"{split}_{part}": None for split in ("val", "test") for part in ("dataloader", "cfg", "evaluator")}
    )
    config.update(work_dir=str(work_directory), param_scheduler=None)
    if device.type == "cuda":  # Its backward pass sums in an arbitrary order, so weights would diverge.
        config.optim_wrapper.optimizer.lr = 0
    return config


def run_training(config_path, device, launcher=()):
    output_path = config_path.with_suffix(".json")
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {})
    command = [*launcher, sys.executable, SCRIPT_PATH, config_path, output_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr
    return json.loads(output_path.read_text())


def write_hook_config(config, config_path, **hook_settings):
    config.default_hooks.fastload = {"type": HOOK, **hook_settings}
    config.dump(config_path)
    return config_path


def test_losses_are_equal_for_baseline_memory_lmdb_and_watch(device, shared_source, tmp_path):
    """On real COCO images if FASTLOAD_DATA has them, and otherwise on generated ones."""
    coco_directory = Path(os.environ.get("FASTLOAD_DATA", tmp_path), "coco")
    data = (coco_directory, None) if coco_directory.is_dir() else (shared_source.directory, CLASSES)
    config = make_config(*data, tmp_path, device)
    config.dump(stock_path := tmp_path / "stock.py")
    baseline = run_training(stock_path, device)
    assert len(set(baseline["losses"]["train/loss_mask"])) == STEP_COUNT
    if os.environ.get("FASTLOAD_REQUIRE_COMPILED_OPS"):
        assert baseline["operator_path"].endswith(".so")

    in_memory = run_training(write_hook_config(config, tmp_path / "memory.py"), device)
    lmdb_path = write_hook_config(config, tmp_path / "in_lmdb.py", path=str(tmp_path / "cache"))
    assert run_command("build-cache", lmdb_path, "-o", tmp_path / "cache").exit_code == 0
    in_lmdb = run_training(lmdb_path, device)
    watch_command = [sys.executable, "-m", "fastload", "watch", "--trace", tmp_path / "trace", "--"]
    watched = run_training(stock_path, device, watch_command)

    for result in (in_memory, in_lmdb, watched):
        assert result["losses"] == baseline["losses"]
    assert in_memory["hits"] > 0 == in_lmdb["misses"] < in_lmdb["hits"]
    assert 0 < in_lmdb["input_bound_ratio"] < 1
    report = json.loads(run_command("report", tmp_path / "trace", "--json").stdout)
    assert (report["steps"], report["device"]) == (STEP_COUNT, str(device))
    assert 0 < report["input_bound_ratio"] < 1
