"""Installing compact masks and one shared cache in the pipelines of a run's datasets."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from typing import NamedTuple

from fastload.adapters.mmdet.cached_prefix import Step
from fastload.adapters.mmdet.discovery import (
    PipelineOwner,
    capture_pipeline_input,
    find_pipeline_owners,
    replace_pipelines,
)
from fastload.adapters.mmdet.framework import STORAGE_CLIENTS, Results, Transform, get_image_path, get_logger
from fastload.adapters.mmdet.pipeline import Pipeline
from fastload.adapters.mmdet.prefix_selection import SelectedPrefix, select_prefix
from fastload.adapters.mmdet.shortcuts import find_edits
from fastload.adapters.mmdet.steps import get_step_name, is_declared, is_known_deterministic, is_known_loader
from fastload.cache.adapter_api import CacheSettings, CacheStats, StepCache, create_empty_stats
from fastload.introspection.digests import select_spaced_indices
from fastload.introspection.randomness import RandomGenerators
from fastload.system.resources import format_bytes

__all__ = ["Accelerator", "OwnedPipeline"]

_MAX_PROBE_SAMPLES = 8


class OwnedPipeline(NamedTuple):
    owner: PipelineOwner
    pipeline: Pipeline


class Accelerator:
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        max_bytes: float | None = None,
        deterministic: Iterable[str] = (),
    ) -> None:
        self.settings = CacheSettings.parse(path, max_bytes)
        names = [deterministic] if isinstance(deterministic, str) else list(deterministic)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"deterministic must list the names of transforms, got {deterministic!r}")
        self._declared_names = frozenset(names)
        self._cache: StepCache | None = None
        self._logged_classes: set[str] = set()

    def attach(self, dataset: object, use_cache: bool = True) -> list[OwnedPipeline]:
        """Accelerate and return the pipelines under `dataset`, including any edited since the last call."""
        pipelines = [
            OwnedPipeline(owner, pipeline)
            for owner in find_pipeline_owners(dataset)
            for pipeline in replace_pipelines(owner)
        ]
        generators = RandomGenerators({})
        states, messages = generators.save_states(), {}
        try:
            for owner, pipeline in pipelines if use_cache else ():
                # A hook does not enable a cache that a FastloadDataset has disabled.
                pipeline.may_cache &= self.settings.max_bytes != 0
                if pipeline.may_cache and (message := self._update_prefix(owner, pipeline)):
                    messages[
                        id(owner), pipeline.cached_prefix and pipeline.cached_prefix.compute_identity()
                    ] = message
        finally:
            generators.restore_states(states)
        for message in messages.values():
            get_logger().info(f"fastload: {message}")
        self._log_edits(step for _, pipeline in pipelines for step in pipeline.transforms)
        return pipelines

    def get_stats(self) -> CacheStats:
        return self._cache.stats() if self._cache else create_empty_stats()

    def _log_edits(self, steps: Iterable[Transform]) -> None:
        for step in steps:
            for class_name, edits in find_edits(step).items():
                if class_name not in self._logged_classes:
                    self._logged_classes.add(class_name)
                    get_logger().warning(
                        f"fastload: the faster equivalent of {class_name} is switched off, since your "
                        f"copy of {', '.join(edits)} is not that of a supported release"
                    )

    def _update_prefix(self, owner: PipelineOwner, pipeline: Pipeline) -> str | None:
        """Select a cached prefix if the deterministic steps have changed, and return the message to log."""
        candidates = list(takewhile(self._is_deterministic, pipeline.transforms))
        prefix, previous = pipeline.cached_prefix, pipeline.candidate_steps
        is_from_wrapper = (
            prefix and prefix.cache is not self._cache and prefix.is_prefix_of(pipeline.transforms)
        )
        if is_from_wrapper or (previous is not None and list(map(id, previous)) == list(map(id, candidates))):
            for step in prefix.steps if prefix else ():
                step.refresh_state()
            return None
        pipeline.cached_prefix, pipeline.candidate_steps = None, candidates
        if not (pipeline.transforms and isinstance(owner.pipeline, Pipeline)):
            return None
        first_step, owner_name = pipeline.transforms[0], type(owner).__name__
        if not (is_known_loader(first_step) or is_declared(first_step, self._declared_names)):
            message = (
                f"caching nothing of {owner_name}: its pipeline starts with {get_step_name(first_step)}, "
                "which is not declared deterministic"
            )
        elif selected := self._select_prefix(owner, candidates):
            pipeline.cached_prefix, pipeline.bytes_per_sample = selected.prefix, selected.bytes_per_sample
            return _describe_selection(owner, selected)
        else:
            message = f"caching nothing of {owner_name}: no prefix of its pipeline is faster from a cache"
        return message if pipeline is owner.pipeline else None

    def _select_prefix(self, owner: PipelineOwner, candidates: list[Transform]) -> SelectedPrefix | None:
        # `len` initializes a lazy dataset. It is called before the block, so that this is not undone.
        samples, sample_count = _iterate_probe_samples(owner), len(owner)
        # Workers must open their own files and connections, as they would have without the probes.
        with _preserve_dicts(vars(owner), *STORAGE_CLIENTS):
            if (first_sample := next(samples, None)) is None or "img" in first_sample:
                return None
            dataset_name = f"{get_image_path(first_sample)} {sample_count}"
            self._cache = self._cache or StepCache(dataset_name, self.settings)
            steps = list(map(Step, candidates))
            return select_prefix(steps, chain([first_sample], samples), self._cache, dataset_name)

    def _is_deterministic(self, step: Transform) -> bool:
        return is_known_deterministic(step) or is_declared(step, self._declared_names)


def _describe_selection(owner: PipelineOwner, selected: SelectedPrefix) -> str:
    cache = selected.prefix.cache
    step_names = ", ".join(get_step_name(step.transform) for step in selected.prefix.steps)
    total_bytes, byte_limit = int(selected.bytes_per_sample * len(owner)), cache.get_byte_limit()
    location = cache.settings.path if cache.is_on_disk else "memory"
    message = (
        f"caching {step_names} for {len(owner):,} samples of {type(owner).__name__} in {location}, "
        f"about {format_bytes(total_bytes)}"
    )
    if byte_limit is not None and total_bytes > byte_limit:
        return f"{message}, of which {format_bytes(byte_limit)} fit"
    return message


@contextmanager
def _preserve_dicts(*mappings: dict[str, object]) -> Iterator[None]:
    snapshots = list(map(dict, mappings))
    try:
        yield
    finally:
        for mapping, snapshot in zip(mappings, snapshots, strict=True):
            mapping.update(snapshot)
            for key in mapping.keys() - snapshot.keys():
                del mapping[key]


def _iterate_probe_samples(owner: PipelineOwner) -> Iterator[Results]:
    for index in select_spaced_indices(len(owner), _MAX_PROBE_SAMPLES):
        with suppress(Exception):  # Training raises the error if it reads this sample.
            if (sample := capture_pipeline_input(owner, index)) is not None:
                yield sample
