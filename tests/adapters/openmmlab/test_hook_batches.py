"""The same seed gives the same batches, in the same order, with the hook and without it."""

import copy
import json
import pickle

import pytest
import torch
from builtin_configs import (
    CONFIGS,
    get_innermost_config,
    load_builtin_config,
    make_runner,
    release_runner,
    shrink_mask_rcnn,
)
from mmengine.hooks import Hook
from plain_values import CLASSES, to_plain_values
from training_runs import FLIP_AND_PACK, LOAD, make_small_config, run_training

from fastload.adapters.mmdet import CompactMasks

SWITCHED_PIPELINE = [*LOAD, {"type": "Resize", "scale": (48, 48)}, *FLIP_AND_PACK]


def assert_hook_preserves_batches(config, directory, hook=None, **kwargs):
    baseline, hooked = (
        run_training(config, directory, **kwargs),
        run_training(config, directory, hook or {}, **kwargs),
    )
    assert baseline.batches
    assert hooked.batches == baseline.batches
    return hooked


@pytest.mark.parametrize("name", CONFIGS)
def test_builtin_configs_cold_and_warm(name, shared_source, tmp_path):
    config = load_builtin_config(name, shared_source.directory, CLASSES)
    cold = assert_hook_preserves_batches(
        config, tmp_path, {"path": str(tmp_path / "cache")}, with_validation=True
    )
    warm = run_training(config, tmp_path, {"path": str(tmp_path / "cache")}, with_validation=True)
    assert warm.batches == cold.batches
    assert cold.stats.misses > 0 == warm.stats.misses < warm.stats.hits
    assert cold.batches[:4] != cold.batches[len(cold.batches) // 2 :][:4]


@pytest.mark.parametrize("name", CONFIGS)
def test_builtin_configs_on_real_coco(name, real_data, tmp_path):
    config = load_builtin_config(name, real_data / "coco")
    get_innermost_config(config.train_dataloader.dataset).indices = 30
    assert assert_hook_preserves_batches(config, tmp_path).stats.hits >= 20


@pytest.mark.parametrize(
    "loader",
    [
        {"num_workers": 0, "persistent_workers": False},
        {"persistent_workers": False},
        {"multiprocessing_context": "spawn", "num_workers": 1},
        {"num_batch_per_epoch": 3, "batch_sampler": None},
        {"sampler": {"type": "ClassAwareSampler", "_delete_": True}},
    ],
    ids=["no workers", "new workers", "spawn", "sliced", "class-aware"],
)
def test_loader_settings(loader, shared_source, tmp_path):
    config = make_small_config(shared_source)
    config.merge_from_dict({"train_dataloader": copy.deepcopy(loader)})
    assert assert_hook_preserves_batches(config, tmp_path).stats.hits > 0


@pytest.mark.parametrize("wrapper", ["RepeatDataset", "ClassBalancedDataset", "ConcatDataset"])
def test_dataset_wrappers(wrapper, source, tmp_path):
    config = make_small_config(source)
    inner = config.train_dataloader.dataset
    # The same images at the same indices, with other labels.
    for annotation in source.content["annotations"]:
        annotation["category_id"] = 3
    (source.directory / "other.json").write_text(json.dumps(source.content))
    config.train_dataloader.dataset = {"type": wrapper} | {
        "RepeatDataset": {"dataset": inner, "times": 2},
        "ClassBalancedDataset": {"dataset": inner, "oversample_thr": 2},
        "ConcatDataset": {"datasets": [inner, {**inner, "ann_file": "other.json"}]},
    }[wrapper]
    config.train_cfg.max_epochs = 3
    stats = assert_hook_preserves_batches(config, tmp_path).stats
    assert stats.hits > stats.misses


def test_model_receives_compact_masks_and_log_names_cached_steps(shared_source, tmp_path):
    def is_compact(batch):
        batch_masks = [sample.gt_instances.masks for sample in batch["data_samples"]]
        return all(type(masks) is CompactMasks and masks.compact is not None for masks in batch_masks)

    run = run_training(load_builtin_config("lsj", shared_source.directory, CLASSES), tmp_path, {}, is_compact)
    assert all(run.batches)
    (line,) = [line for line in run.log.splitlines() if "fastload: caching" in line]
    assert line.endswith(
        "LoadImageFromFile, LoadAnnotations for 9 samples of CocoDataset in memory, about 0.3 MB"
    )


def test_retained_batches_do_not_change(shared_source, tmp_path):
    config = load_builtin_config("mask-rcnn", shared_source.directory, CLASSES)
    config.train_cfg.max_epochs = 4
    kept = run_training(config, tmp_path, {}, lambda batch: (batch, to_plain_values(batch))).batches
    assert all(to_plain_values(batch) == snapshot for batch, snapshot in kept)


@pytest.mark.parametrize("persistent", [True, False])
def test_pipeline_switch(persistent, shared_source, tmp_path):
    config = make_small_config(shared_source, persistent_workers=persistent)
    config.train_cfg.max_epochs = 3
    config.custom_hooks = [
        {"type": "PipelineSwitchHook", "switch_epoch": 1, "switch_pipeline": SWITCHED_PIPELINE}
    ]
    run = assert_hook_preserves_batches(config, tmp_path)
    assert ("(3, 48, 48)" in str(run.batches[0]), "(3, 48, 48)" in str(run.batches[-1])) == (False, True)
    assert run.stats.hits + run.stats.misses == 27
    assert run.log.count("fastload: caching") == 2


def test_yolox_mode_switch(shared_source, tmp_path):
    config = load_builtin_config("yolox", shared_source.directory, CLASSES)
    config.train_cfg.max_epochs = 3
    config.custom_hooks = [{"type": "YOLOXModeSwitchHook", "num_last_epochs": 1}]
    assert "No mosaic and mixup" in assert_hook_preserves_batches(config, tmp_path).log


def test_hooks_that_edit_the_loader_and_the_steps(shared_source, tmp_path):
    class LoaderEditingHook(Hook):
        priority = "LOWEST"

        def before_train_epoch(self, runner):
            loader = runner.train_dataloader
            assert isinstance(loader, torch.utils.data.DataLoader)
            loader.batch_sampler.batch_size = 1 + runner.epoch
            steps = loader.dataset.pipeline.transforms
            if runner.epoch == 1:
                steps[2].scale = (40, 30)
            elif runner.epoch == 2:
                steps[0].to_float32 = True
            elif runner.epoch == 3:
                del steps[2]

    config = make_small_config(shared_source, SWITCHED_PIPELINE, persistent_workers=False)
    config.train_cfg.max_epochs = 4
    assert_hook_preserves_batches(config, tmp_path, hooks=[LoaderEditingHook()])


def test_hooks_that_copy_the_loader(shared_source, tmp_path):
    class LoaderCopyingHook(Hook):
        def after_train_epoch(self, runner):
            loader = runner.train_dataloader
            assert len(list(loader.dataset.pipeline)) == len(SWITCHED_PIPELINE)
            for other in (pickle.loads(pickle.dumps(loader)), type(loader)(loader.dataset, collate_fn=list)):
                runner.model.seen += map(to_plain_values, other)

    config = make_small_config(shared_source, num_workers=0, persistent_workers=False)
    config.custom_hooks = [
        {"type": "PipelineSwitchHook", "switch_epoch": 0, "switch_pipeline": SWITCHED_PIPELINE}
    ]
    assert_hook_preserves_batches(config, tmp_path, hooks=[LoaderCopyingHook()])


def test_log_reports_cache_only_if_workers_use_it(shared_source, tmp_path):
    config = make_small_config(shared_source, persistent_workers=True)
    config.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 7}
    run = run_training(config, tmp_path, {})
    assert ("fastload: caching" in run.log) == (run.stats.misses > 0)


def test_resuming_at_an_epoch(shared_source, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    config = make_small_config(shared_source)
    config.default_hooks.checkpoint = {"type": "CheckpointHook", "interval": 1}
    run_training(config, tmp_path, {})
    config.update(resume=True, load_from=str(tmp_path / "epoch_1.pth"))
    assert len(assert_hook_preserves_batches(config, tmp_path).batches) == 5


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", ["InfiniteSampler", "DefaultSampler"])
def test_iteration_based_loop_and_its_resume(workers, sampler, shared_source, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    config = make_small_config(shared_source, num_workers=workers, persistent_workers=False)
    config.train_dataloader.sampler = {"type": sampler}
    config.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 14, "val_interval": 6}
    config.default_hooks.checkpoint = {"type": "CheckpointHook", "interval": 7, "by_epoch": False}
    run = assert_hook_preserves_batches(config, tmp_path, with_validation=True)
    assert run.report.input_bound_ratio is not None
    config.update(resume=True, load_from=str(tmp_path / "iter_7.pth"))
    assert len(assert_hook_preserves_batches(config, tmp_path).batches) == 7


def test_the_wrapper_serves_workers_that_start_before_hooks(shared_source, tmp_path):
    config = make_small_config(shared_source, sampler={"type": "InfiniteSampler"})
    config.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 12}
    hooked = assert_hook_preserves_batches(config, tmp_path)
    assert ("Wrap the training dataset" in hooked.log) == (hooked.stats.hits == 0)
    inner = config.train_dataloader.dataset
    config.train_dataloader.dataset = {"type": "fastload.adapters.mmdet.FastloadDataset", "dataset": inner}
    config.train_dataloader.collate_fn = {"type": "fastload.adapters.mmdet.collate"}
    for hook in (None, {}):
        run = run_training(config, tmp_path, hook, lambda batch: (repr(batch), to_plain_values(batch)))
        assert [batch for _, batch in run.batches] == hooked.batches
        assert "CompactMasks" in run.batches[0][0]
        assert "Wrap the training dataset" not in run.log
        assert run.log.count("fastload: caching") == 1


def test_a_test_run_caches_only_to_a_path(shared_source, tmp_path):
    config, kwargs = make_small_config(shared_source), {"with_validation": True, "action": "test"}
    assert assert_hook_preserves_batches(config, tmp_path, **kwargs).stats.entries == 0
    assert run_training(config, tmp_path, {"path": str(tmp_path / "cache")}, **kwargs).stats.misses == 10


def test_mask_rcnn_has_the_same_losses(shared_source, tmp_path):
    resize = {"type": "Resize", "scale": (160, 96), "keep_ratio": True}
    config = make_small_config(shared_source, [*LOAD, resize, *FLIP_AND_PACK])
    config.train_dataloader.dataset.indices = 4
    config.val_dataloader.dataset.pipeline[1], config.val_dataloader.dataset.indices = resize, 2
    shrink_mask_rcnn(config)
    config.model.test_cfg.rpn.max_per_img = 10
    for head in (config.model.roi_head.bbox_head, config.model.roi_head.mask_head):
        head.num_classes = 3

    def collect_losses(hook):
        runner = make_runner(config, tmp_path, hook=hook, with_validation=True)
        runner.train()
        scalars = runner.message_hub.log_scalars
        release_runner(runner)
        return {name: values.data[0].tolist() for name, values in scalars.items() if "loss" in name}

    baseline = collect_losses(None)
    assert len(set(baseline["train/loss_mask"])) == 4
    assert collect_losses({}) == baseline
