"""Filling a cache directory before training."""

from bisect import bisect_right
from collections.abc import Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fastload.cache.dataset import CachedDataset
from fastload.cache.dataset_store import CacheOptions
from fastload.cache.function_cache import FunctionCache
from fastload.core.errors import CacheError, SourceError
from fastload.introspection.nesting import is_index_wrapper
from fastload.storage.disk_store import DiskStore
from fastload.storage.parallel_writer import track_progress, wrap_sample_errors, write_in_parallel
from fastload.system.resources import count_usable_cores

__all__ = ["PrefillSummary", "SampleSource", "fill_store", "prefill_cache"]


class PrefillSummary(NamedTuple):
    samples: int
    reused: int
    """The number of samples that were already in the cache."""
    bytes: int


class SampleSource(Protocol):
    """Loads samples through `cache`. It is pickled on platforms that spawn workers."""

    @property
    def cache(self) -> FunctionCache: ...

    def load_sample(self, index: int) -> None: ...


def prefill_cache(
    dataset: object, output: Path, workers: int | None = None, show_progress: bool = False
) -> PrefillSummary:
    """Store each sample of `dataset` that is missing from `output`. In sample mode, no transform runs."""
    options = CacheOptions(output.resolve(), None, (), prebuilding=True)
    if isinstance(dataset, CachedDataset):  # Its `max_bytes` and `watch` apply.
        dataset, options = dataset.__wrapped__, replace(dataset._options, path=options.path, prebuilding=True)
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise SourceError(f"the factory must return a dataset with a length, not {type(dataset).__name__}")
    cached = CachedDataset._from_options(dataset, None, options)
    router, sample_count, reused_count = cached._router, len(dataset), 0
    store = router.storage.store
    if sample_count:
        reused_count = fill_store(_DatasetSource(cached), sample_count, workers, show_progress)
        if not store.count_entries():
            raise SourceError(f"{type(dataset).__name__} has nothing to cache: {router.reason}")
    return PrefillSummary(sample_count, reused_count, store.get_size())


def fill_store(source: SampleSource, sample_count: int, worker_count: int | None, show_progress: bool) -> int:
    """Load every sample in worker processes, and return the number of samples that caused no miss.

    Raises:
        CacheError: The store is full or cannot be written.
    """
    store = source.cache.store
    assert isinstance(store, DiskStore)
    worker_count = worker_count or count_usable_cores()
    results = write_in_parallel(store, partial(_fill_sample, source), sample_count, worker_count)
    return sum(track_progress(results, sample_count, "sample") if show_progress else results)


def _fill_sample(source: SampleSource, index: int) -> bool:
    """Return whether the sample was already in the cache."""
    cache = source.cache
    miss_count = cache.miss_count
    source.load_sample(index)
    if reason := cache.budget.disabled_reason:
        raise CacheError(f"{reason}; the samples so far are kept")
    return cache.miss_count == miss_count


@dataclass
class _DatasetSource:
    cached: CachedDataset

    @property
    def cache(self) -> FunctionCache:
        cache: FunctionCache = self.cached._router.storage
        return cache

    def load_sample(self, index: int) -> None:
        router = self.cached._router
        storage = router.storage
        dataset, inner_index = _resolve_index(self.cached.__wrapped__, index)
        item_methods = (
            method
            for method in router.methods
            if method.dataset is dataset and not method.failure and method.name == "__getitem__"
        )
        method = next(item_methods, None)
        with wrap_sample_errors(f"{type(dataset).__name__}[{inner_index}]"):
            if method and (key := method.build_cache_key(storage, (inner_index,), {})):
                storage.get_or_compute(key, partial(method.compute, (inner_index,), {}))
            else:
                router.read(index)


def _resolve_index(dataset: Any, index: int) -> tuple[object, int]:
    """Follow `index` through every Subset and ConcatDataset, and return the inner dataset and index."""
    while is_index_wrapper(dataset):
        if hasattr(dataset, "indices"):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            member_index = bisect_right(dataset.cumulative_sizes, index)
            index -= [0, *dataset.cumulative_sizes][member_index]
            dataset = dataset.datasets[member_index]
    return dataset, index
