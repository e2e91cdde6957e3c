"""Filling the cache of a config's pipelines before training."""

from functools import partial
from pathlib import Path

from fastload.adapters.mmdet.accelerator import Accelerator
from fastload.adapters.mmdet.cached_prefix import CachedPrefix
from fastload.adapters.mmdet.configs import ConfigFile
from fastload.adapters.mmdet.discovery import PipelineOwner, capture_pipeline_input
from fastload.adapters.mmdet.framework import get_image_path
from fastload.cache.adapter_api import PrefillSummary, wrap_sample_errors
from fastload.core.errors import SourceError

__all__ = ["prebuild_cache"]


def prebuild_cache(config: Path, output: Path, workers: int | None = None) -> PrefillSummary:
    config_file = ConfigFile(config)
    # All splits are attached before any is filled, so that errors in the config are raised immediately, and
    # no split overwrites the records of another.
    splits = []
    for split in config_file.splits:
        accelerator = Accelerator(output, **config_file.get_settings(split))
        splits.append((accelerator, accelerator.attach(config_file.build_dataset(split))))
    sample_count = reused_count = total_bytes = 0
    for accelerator, pipelines in splits:
        distinct_prefixes = {
            (id(owner), pipeline.cached_prefix.compute_identity()): (owner, pipeline.cached_prefix)
            for owner, pipeline in pipelines
            if pipeline.cached_prefix
        }
        for owner, prefix in distinct_prefixes.values():
            prefix.cache.prefill(partial(_load_sample, owner, prefix), len(owner), workers)
            sample_count += len(owner)
        stats = accelerator.get_stats()
        reused_count, total_bytes = reused_count + stats.hits, max(total_bytes, stats.bytes)
    if not sample_count:
        raise SourceError(f"no pipeline in {config} starts with steps that can be cached")
    return PrefillSummary(sample_count, reused_count, total_bytes)


def _load_sample(owner: PipelineOwner, prefix: CachedPrefix, index: int) -> None:
    sample_name = f"{type(owner).__name__}[{index}]"
    with wrap_sample_errors(sample_name):
        results = capture_pipeline_input(owner, index)
    if results is not None:
        with wrap_sample_errors(get_image_path(results) or sample_name):
            prefix(results)
