"""CachedDataset is a transparent proxy for its dataset."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cacheable_datasets import ListDataset, NoiseDataset, assert_identical, assert_same_samples, read_all
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset, TensorDataset, random_split

from fastload import CachedDataset


def test_attributes_and_methods_are_forwarded():
    class DescribedDataset(NoiseDataset):
        def describe(self):
            return f"{self.count} samples"

    cached = CachedDataset(dataset := DescribedDataset())
    cached.count = 3
    assert (len(cached), dataset.count, cached.describe(), cached.dataset) == (3, 3, "3 samples", dataset)
    assert "describe" in dir(cached)
    assert not hasattr(cached, "absent")


@pytest.mark.parametrize(
    "build_dataset",
    [
        lambda wrap: wrap(Subset(NoiseDataset(), [3, 1, 4])),
        lambda wrap: Subset(wrap(NoiseDataset()), np.array([3, 1, 4])),
        lambda wrap: wrap(ConcatDataset([NoiseDataset(2), NoiseDataset(1, seed=1)])),
        lambda wrap: wrap(NoiseDataset(2)) + Subset(NoiseDataset(), [2]),
        lambda wrap: wrap(Subset(wrap(NoiseDataset()), [3, 1, 4])),
    ],
)
def test_batched_reads_go_through_the_cache(build_dataset):
    wrappers = []
    dataset = build_dataset(lambda inner: wrappers.append(CachedDataset(inner)) or wrappers[-1])
    for _ in range(2):
        assert_identical(
            list(DataLoader(dataset, 2)), list(DataLoader(build_dataset(lambda inner: inner), 2))
        )
    assert wrappers[0].stats().hits == wrappers[0].stats().misses >= 2


def test_splits_of_one_dataset_share_a_cache():
    halves = [CachedDataset(half) for half in random_split(NoiseDataset(), [12, 12])]
    for half in halves:
        assert_same_samples(half, half.__wrapped__)
    assert halves[0].stats().entries == 24


def test_subset_index_past_the_end_raises():
    cached = CachedDataset(Subset(NoiseDataset(), [3, 1]))
    assert_identical(cached[-1], NoiseDataset()[1])
    with pytest.raises(IndexError):
        cached[2]


def test_distinct_keys_have_distinct_records(path):
    keys = [1, "1", (1, 2), -1, 1.5]
    cached = CachedDataset(ListDataset({key: repr(key) for key in keys}), path)
    assert [cached[key] for key in keys * 2] == [repr(key) for key in keys * 2]
    assert [cached[np.int64(1)], cached[torch.tensor(1)]] == ["1", "1"]
    assert (cached.stats().entries, cached.stats().hits) == (5, 7)


@pytest.mark.parametrize("dataset", [[], [1, 2], np.eye(3), TensorDataset(torch.eye(3), torch.arange(3))])
def test_plain_sequences_are_supported(dataset, path):
    cached = CachedDataset(dataset, path)
    assert_same_samples(cached, dataset)
    assert_identical(cached[:1], dataset[:1])
    with pytest.raises(IndexError):
        cached[3]


def test_sample_error_is_raised_on_read():
    class FailingDataset(NoiseDataset):
        def __getitem__(self, index):
            return 6 // index

    cached = CachedDataset(FailingDataset())
    assert [cached[2], cached[2], cached.stats().hits] == [3, 3, 1]
    with pytest.raises(ZeroDivisionError):
        cached[0]


@pytest.mark.parametrize(
    ("args", "kwargs", "error"),
    [
        ([iter([])], {}, "must be map-style"),
        ([ChainDataset([])], {}, "must be map-style"),
        (["train.cache"], {}, "must be map-style"),
        ([[1]], {"transform": [abs]}, "function of one sample"),
        ([[1]], {"max_bytes": -1}, "number of bytes"),
        ([[1]], {"methods": [len]}, "list of method names"),
        ([NoiseDataset()], {"methods": ["absent"]}, "'absent', which is not a method of NoiseDataset"),
        ([[1]], {"max_bytes": "8GB"}, "number of bytes"),
    ],
)
def test_invalid_arguments_raise(args, kwargs, error):
    with pytest.raises((TypeError, ValueError), match=error):
        CachedDataset(*args, **kwargs)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_share_the_cache(duplicate, path):
    expected = read_all(cached := CachedDataset(NoiseDataset(), path))
    assert_identical(read_all(duplicate_dataset := duplicate(cached)), expected)
    assert duplicate_dataset.stats().misses == 0


def test_concurrent_threads_read_correct_samples(path):
    cached = CachedDataset(NoiseDataset(200, 5000), path)
    with ThreadPoolExecutor(6) as pool:
        actual = list(pool.map(cached.__getitem__, [*range(200)] * 4))
    assert_identical(actual, read_all(cached.dataset) * 4)
    assert cached.stats().entries == 200


@pytest.mark.parametrize("dataset", [NoiseDataset(), Subset(ListDataset([1], abs), [0])])
def test_memory_is_freed_with_the_last_reference(dataset):
    gc.disable()
    try:
        cached = CachedDataset(dataset)
        read_all(cached)
        store = weakref.ref(cached._router.storage.store)
        del cached
        assert store() is None
    finally:
        gc.enable()
