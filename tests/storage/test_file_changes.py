"""Truncating, overwriting and rebuilding a cache that is open."""

import multiprocessing
import os
import random

import lmdb
import numpy as np
import pytest
from generated_coco import CocoSource, snapshot_batch
from torch.utils.data import DataLoader

from fastload import CacheError, DetectionDataset, DetectionLoader
from fastload.storage import records
from fastload.storage.lmdb_store import LmdbStore
from fastload.storage.records import BadRecordError, Record


def run_in_child(function):
    """Run `function` in a child process, so that a bus error fails only this test."""
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_lookups_equal_those_of_lmdb(tmp_path):
    rng, store = random.Random(0), LmdbStore(tmp_path / "data.mdb", writable=True)
    keys = [rng.randbytes(rng.choice([1, 2, 30, 300, 500])) for _ in range(2000)]
    for _ in range(10):
        sizes = {key: rng.choice([0, 50, 1900, 2100, 20_000]) for key in rng.sample(keys, 200)}
        store.write({key: Record(rng.random(), [np.ones(size, np.uint8)]) for key, size in sizes.items()})
    store.close()
    with lmdb.open(str(store.path), subdir=False, readonly=True) as environment, environment.begin() as txn:
        expected = dict(txn.cursor())
        assert environment.stat()["depth"] >= 3
    assert (store.count_entries(), store.find_corrupt_keys()) == (len(expected), [])
    assert [store.read_encoded(key) for key in keys] == [expected.get(key, b"") for key in keys]
    last_key = max(expected)
    store.write_encoded({last_key: records.encode_record(b"other", Record(None))})
    assert store.find_corrupt_keys() == [last_key]


def test_reads_succeed_while_a_writer_reuses_pages(tmp_path):
    def write_records():
        for number in range(5000):
            store.write({b"%d" % (number % 50): Record(number % 50, [np.full(600, number)])})

    store = LmdbStore(tmp_path / "data.mdb", writable=True)
    store.write({b"%d" % number: Record(number) for number in range(50)})
    (writer := multiprocessing.get_context("fork").Process(target=write_records)).start()
    while writer.is_alive():
        assert [store.read(b"%d" % number).fields for number in range(50)] == list(range(50))
    assert (writer.exitcode, store.read(b"49").arrays[0][0]) == (0, 4999)


@pytest.mark.parametrize("decoded", ["all", "none"])
@pytest.mark.parametrize("change", ["empty", "header only", "other cache"])
def test_changing_an_open_detection_cache_raises(source, tmp_path, change, decoded):
    def read_changed_cache():
        dataset = DetectionDataset(source.cache)
        dataset[0]
        file.write_bytes(content)
        with pytest.raises(CacheError, match="overwritten while open"):
            dataset[9]
        with pytest.raises(CacheError, match="overwritten while open"):
            list(DetectionLoader(dataset, 2))

    file = source.build(decoded=decoded, workers=1) / "data.mdb"
    content = file.read_bytes()[: 8192 if change == "header only" else 0]
    if change == "other cache":
        content = (
            CocoSource(tmp_path / "other" / "data", count=2).build(workers=1) / "data.mdb"
        ).read_bytes()
    run_in_child(read_changed_cache)


@pytest.mark.parametrize("writable", [False, True])
def test_overwriting_during_reads_gives_the_record_or_an_error(tmp_path, writable):
    def overwrite_file():
        for _ in range(100):
            path.write_bytes(content)

    def read_during_overwrites():
        store, error_count = LmdbStore(path, writable), 0
        store.read(b"key")
        (writer := multiprocessing.get_context("fork").Process(target=overwrite_file)).start()
        while writer.is_alive():
            try:
                assert np.array_equal(store.read(b"key").arrays[0], expected)
            except BadRecordError:
                error_count += 1
        assert error_count

    path, expected = tmp_path / "data.mdb", np.arange(100_000)
    LmdbStore(path, writable=True).write({b"key": Record(None, [expected])})
    content = path.read_bytes()
    run_in_child(read_during_overwrites)


def test_workers_read_the_file_that_their_parent_opened(source, start_method):
    dataset = DetectionDataset(source.build(decoded="all", workers=1))
    expected, inode = (
        [snapshot_batch(vars(sample)) for sample in dataset],
        os.stat(source.cache / "data.mdb").st_ino,
    )
    assert os.stat(source.build(decoded="none", workers=1) / "data.mdb").st_ino != inode
    assert list(map(snapshot_batch, DataLoader(dataset, None, num_workers=1, collate_fn=vars))) == expected
