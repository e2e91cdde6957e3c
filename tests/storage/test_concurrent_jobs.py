"""Other containers and suspended jobs neither clear a cache nor block its users."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

from fastload import CachedDataset
from fastload.cache.adapter_cache import AdapterCache, CacheKey, ComputeResult
from fastload.storage import budgeted_writer, locks

PROGRAM = """
import os, sys
from fastload import CachedDataset

class Bytes:
    def __len__(self):
        return 50
    def __getitem__(self, index):
        return bytes([index]) * 5000

cached = CachedDataset(Bytes(), sys.argv[1])
assert [cached[index] for index in range(50)] == [Bytes()[index] for index in range(50)]
print(os.getpid(), cached.stats().hits, cached.stats().misses, flush=True)
sys.stdin.read()
"""


class RangeDataset:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return np.arange(index, index + 2000)


def assert_correct_epoch(cached):
    for index in range(10):
        assert np.array_equal(cached[index], np.arange(index, index + 2000))


@pytest.fixture
def short_timeout(monkeypatch, fork_start_method):
    monkeypatch.setattr(locks, "TIMEOUT_SECONDS", 0.1)


@contextmanager
def hold_in_other_process(create_lock, suspend=True):
    def hold_lock():
        with create_lock():
            is_locked.set()
            time.sleep(60 if suspend else 5 * locks.TIMEOUT_SECONDS)

    is_locked = multiprocessing.Event()
    (process := multiprocessing.Process(target=hold_lock)).start()
    try:
        assert is_locked.wait(30)
        if suspend:
            os.kill(process.pid, signal.SIGSTOP)
        yield
    finally:
        process.kill()
        process.join()


def test_containers_with_equal_pids_share_a_cache(tmp_path):
    prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("creating a PID namespace needs root")
    (script := tmp_path / "job.py").write_text(PROGRAM)
    command = [*prefix, sys.executable, script, tmp_path / "cache"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first_job:
        assert first_job.stdout.readline().split() == ["1", "0", "50"]
        assert subprocess.check_output(command, input="", text=True).split() == ["1", "50", "0"]


def test_a_suspended_loader_does_not_block_the_same_sample(tmp_path, short_timeout):
    file = locks.Descriptor.open_lock_file(tmp_path / "lock")
    with hold_in_other_process(lambda: locks.lock_byte(file, 7)):
        with locks.lock_byte(file, 7) as is_locked:
            assert not is_locked
        with locks.lock_byte(file, 8) as is_locked:
            assert is_locked


def test_a_suspended_writer_pauses_writes_and_not_reads(tmp_path, short_timeout, monkeypatch, caplog):
    monkeypatch.setattr(budgeted_writer, "_RETRY_INTERVAL_SECONDS", 0.0)
    cached = CachedDataset(RangeDataset(), tmp_path / "cache")
    for index in range(8):
        cached[index]
    (lock_path,) = tmp_path.glob("cache/*/samples.lock")
    with hold_in_other_process(lambda: locks.lock_for_writing(locks.Descriptor.open_lock_file(lock_path))):
        assert_correct_epoch(cached)
    assert (cached.stats().hits, cached.stats().entries, len(caplog.messages)) == (8, 8, 1)
    assert "write lock" in caplog.text
    assert_correct_epoch(cached)
    assert cached.stats().entries == 10


def test_a_job_suspended_while_opening_does_not_block_readers(tmp_path, short_timeout):
    assert_correct_epoch(CachedDataset(RangeDataset(), tmp_path / "cache"))
    with hold_in_other_process(lambda: locks.lock_exclusively(tmp_path / "cache" / "versions.lock")):
        assert_correct_epoch(cached := CachedDataset(RangeDataset(), tmp_path / "cache"))
    assert cached.stats().hits == 10


def test_a_job_suspended_while_opening_does_not_block_an_adapter(tmp_path, short_timeout):
    key = CacheKey("0.png", b"identity")
    AdapterCache("adapter", tmp_path / "cache", None).load_result(key, lambda: ComputeResult("stored"))
    with hold_in_other_process(lambda: locks.lock_exclusively(tmp_path / "cache" / "open.lock")):
        assert AdapterCache("adapter", tmp_path / "cache", None).load_result(key, pytest.fail) == "stored"


def test_a_lock_with_heartbeats_is_awaited_beyond_the_timeout(tmp_path, monkeypatch, fork_start_method):
    @contextmanager
    def lock_and_write():
        with locks.lock_exclusively(tmp_path / "lock"):
            yield
            (tmp_path / "result").touch()

    monkeypatch.setattr(locks, "TIMEOUT_SECONDS", 0.3)
    with hold_in_other_process(lock_and_write, suspend=False), locks.lock_exclusively(tmp_path / "lock"):
        assert (tmp_path / "result").exists()
