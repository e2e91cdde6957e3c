import gc
import multiprocessing
import pickle
import struct
import threading

import msgspec
import numpy as np
import psutil
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from fastload.storage import records
from fastload.storage.lmdb_store import LmdbStore, has_valid_tree
from fastload.storage.records import BadRecordError, Record

DTYPES = npst.boolean_dtypes() | npst.integer_dtypes() | npst.floating_dtypes() | npst.byte_string_dtypes()


def make_numbered_entry(number):
    return {b"%d" % number: Record(number, [np.full(5000, number)])}


def read_number(store, number):
    record = store.read(b"%d" % number)
    assert (record.arrays[0] == number).all()
    return record.fields


def write_numbers(store, numbers):
    assert read_number(store, 0) == 0
    for number in numbers:
        store.write(make_numbered_entry(number))


@pytest.fixture
def store(tmp_path):
    store = LmdbStore(tmp_path / "data.mdb", writable=True)
    store.write(make_numbered_entry(0))
    return store


@given(st.lists(npst.arrays(DTYPES, npst.array_shapes(min_dims=0, min_side=0)), max_size=4), st.text())
def test_records_round_trip(arrays, text):
    arrays = [array.T for array in arrays]
    decoded = records.decode_record(
        b"key", memoryview(records.encode_record(b"key", Record({"text": text}, arrays)))
    )
    assert decoded.fields == {"text": text}
    assert [(array.dtype, array.shape, array.tobytes()) for array in decoded.arrays] == [
        (array.dtype, array.shape, array.tobytes()) for array in arrays
    ]


def test_bit_flips_truncation_and_a_wrong_key_are_detected():
    data = records.encode_record(b"key", Record("fields", [np.arange(9)]))
    for offset in range(len(data)):
        flipped = bytearray(data)
        flipped[offset] ^= 1
        for corrupt_data in (flipped, data[:offset]):
            with pytest.raises(BadRecordError):
                records.decode_record(b"key", memoryview(corrupt_data))
    with pytest.raises(BadRecordError, match="checksum"):
        records.decode_record(b"other", memoryview(data))


@pytest.mark.parametrize(
    ("version", "layout", "message"),
    [(2, ("<i8", [1]), "version 2"), (1, ("|O", [1]), "malformed"), (1, ("<i8", [10**9]), "malformed")],
)
def test_invalid_records_with_valid_checksums_raise(version, layout, message):
    header = msgspec.msgpack.encode((None, [layout]))
    body = struct.pack("<II", version, len(header)) + header + bytes(64)
    data = struct.pack("<Q", xxhash.xxh3_64_intdigest(body, xxhash.xxh3_64_intdigest(b"key"))) + body
    with pytest.raises(BadRecordError, match=message):
        records.decode_record(b"key", memoryview(data))


def test_an_error_has_a_complete_message_and_a_reason_that_survive_pickling(store):
    with pytest.raises(BadRecordError) as caught:
        store.read(b"other")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.reason) == ("the record is missing", "missing")


def test_objects_cannot_be_stored():
    with pytest.raises(TypeError, match="dtype object"):
        records.encode_record(b"key", Record(None, [np.array([print])]))


def test_one_file_opened_twice(store, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    other = LmdbStore(tmp_path / "link" / "data.mdb", writable=True)
    other.write(make_numbered_entry(1))
    assert read_number(store, 1) == 1
    store.close()
    assert read_number(other, 0) == read_number(pickle.loads(pickle.dumps(other)), 0) == 0


def test_the_file_is_closed_when_its_last_store_is_freed(tmp_path):
    def is_file_open():
        return any(str(tmp_path) in file.path for file in psutil.Process().open_files())

    store = LmdbStore(tmp_path / "data.mdb", writable=True)
    store.write(make_numbered_entry(0))
    assert read_number(store, 0) == 0
    assert is_file_open()
    del store
    gc.collect()
    assert not is_file_open()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_processes_share_a_store_that_the_parent_has_used(store, method):
    context = multiprocessing.get_context(method)
    writers = [
        context.Process(target=write_numbers, args=(store, range(start, 60, 3))) for start in (1, 2, 3)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert [read_number(store, number) for number in range(60)] == list(range(60))


def test_forking_during_concurrent_access_loses_no_record(store):
    stop_event, written = threading.Event(), []

    def write_records():
        while not stop_event.is_set() and len(written) < 3000:
            written.append(1000 + len(written))
            store.write(make_numbered_entry(written[-1]))

    def read_records():
        while not stop_event.is_set():
            read_number(store, 0)

    threads = [threading.Thread(target=target) for target in (write_records, read_records, read_records)]
    for thread in threads:
        thread.start()
    try:
        for number in range(1, 21):
            child = multiprocessing.get_context("fork").Process(target=write_numbers, args=(store, [number]))
            child.start()
            child.join(30)
            assert child.exitcode == 0
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
    assert all(read_number(store, number) == number for number in [*range(21), *written])
    store.close()
    assert has_valid_tree(store.path)
