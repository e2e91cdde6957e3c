"""Short runs of mmdet's built-in configs on generated data."""

import gc
from pathlib import Path
from typing import NamedTuple

from builtin_configs import Recorder, load_builtin_config, make_runner, release_runner
from mmdet.registry import DATASETS
from mmengine.registry import init_default_scope
from plain_values import CLASSES, to_plain_values

from fastload.adapters.mmdet import FastloadDataset, FastloadHook

LOAD = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations", "with_mask": True}]
FLIP_AND_PACK = [{"type": "RandomFlip", "prob": 0.5}, {"type": "PackDetInputs"}]


class RunResult(NamedTuple):
    batches: list
    log: str
    stats: dict | None
    report: object


def make_small_config(source, pipeline=None, **loader):
    config = load_builtin_config("mask-rcnn", source.directory, CLASSES)
    config.train_dataloader.dataset.pipeline = pipeline or [*LOAD, *FLIP_AND_PACK]
    config.train_dataloader.update(loader)
    return config


def run_training(
    config, directory, hook=None, observe=to_plain_values, with_validation=False, hooks=(), action="train"
):
    gc.collect()  # An earlier run's cache in memory would make this one warm.
    runner = make_runner(config, directory, Recorder(observe), hook, with_validation)
    for extra_hook in hooks:
        runner.register_hook(extra_hook)
    getattr(runner, action)()
    fastload_hook = next(
        (candidate for candidate in runner.hooks if isinstance(candidate, FastloadHook)), None
    )
    log = Path(runner.logger._log_file)
    run = RunResult(
        runner.model.seen,
        log.read_text(),
        fastload_hook and fastload_hook.stats(),
        fastload_hook and fastload_hook.report(),
    )
    log.unlink()  # A run that starts in the same second would append to it.
    release_runner(runner)
    return run


def make_dataset_config(source, pipeline):
    init_default_scope("mmdet")
    paths = {
        "data_root": str(source.directory),
        "ann_file": "instances.json",
        "data_prefix": {"img": "images/"},
    }
    return {"type": "CocoDataset", "metainfo": {"classes": CLASSES}, "pipeline": pipeline, **paths}


def build_dataset_pair(source, pipeline, **settings):
    """Return the dataset without fastload, and the same dataset with it."""
    config = make_dataset_config(source, pipeline)
    return DATASETS.build(config), FastloadDataset(config, **settings)


def get_cache_stats(dataset):
    return dataset.pipeline.cached_prefix.cache.stats()
