"""Asks the disk for records before they are needed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from fastload.detection.loading.nested_datasets import (
    MapDataset,
    is_built_cache,
    iterate_members,
    locate_sample,
)
from fastload.detection.loading.planning import BatchRequest

__all__ = ["iterate_with_read_ahead"]

_READ_AHEAD_SAMPLES, _SAMPLES_PER_TASK, _THREAD_COUNT = 128, 16, 4


def iterate_with_read_ahead(dataset: MapDataset, requests: Sequence[BatchRequest]) -> Iterator[BatchRequest]:
    """Yield `requests`. If the page cache cannot hold a cache, request its upcoming samples meanwhile."""
    if not any(is_built_cache(member) and member.outgrows_memory for member in iterate_members(dataset)):
        yield from requests
        return
    executor = ThreadPoolExecutor(_THREAD_COUNT, "fastload-read-ahead")
    upcoming_indices = (index for request in requests for index in request.indices.tolist())
    requested_count = 0
    try:
        for request in requests:
            while requested_count < _READ_AHEAD_SAMPLES + len(request.indices):
                if indices := list(islice(upcoming_indices, _SAMPLES_PER_TASK)):
                    executor.submit(_request_samples, dataset, indices)
                requested_count += _SAMPLES_PER_TASK
            requested_count -= len(request.indices)
            yield request
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _request_samples(dataset: MapDataset, indices: list[int]) -> None:
    for member, index in (locate_sample(dataset, index) for index in indices):
        if is_built_cache(member) and member.outgrows_memory:
            member.request_read_ahead(index)
