"""Killed writers, full disks and corrupt files cause reloads, but no exception and no wrong sample."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
from cacheable_datasets import (
    ListDataset,
    NoiseDataset,
    assert_identical,
    build_small_disk_prefix,
    list_problem_messages,
    read_all,
    run_python,
)
from generated_coco import assert_command_fails

from fastload import CachedDataset

FORK_CONTEXT = multiprocessing.get_context("fork")


def run_in_child_process(function):
    """Run `function` in a forked process, so that a crash fails only the current test."""
    (process := FORK_CONTEXT.Process(target=function)).start()
    process.join(60)
    assert process.exitcode == 0


def verify_two_epochs(dataset, path):
    """Assert that two epochs are correct and that the second has no miss. Return the miss count."""
    cached = CachedDataset(dataset, path)
    assert_identical(read_all(cached), read_all(dataset))
    misses = cached.stats().misses
    assert_identical(read_all(cached), read_all(dataset))
    assert cached.stats().misses == misses
    return misses


def test_writers_killed_at_random_points(path):
    rng, cached = random.Random(0), CachedDataset(NoiseDataset(1500, 60_000), path)

    def write_samples():
        first_index = random.randrange(1500)
        for index in range(first_index, first_index + 1500):
            cached[index % 1499]  # The last index stays uncached, even if the kill is late.

    for _ in range(15):
        writers = [FORK_CONTEXT.Process(target=write_samples) for _ in range(2)]
        for writer in writers:
            writer.start()
        for writer in writers:
            time.sleep(rng.uniform(0, 0.012))
            writer.kill()
            writer.join()
    assert 0 < verify_two_epochs(cached.dataset, path) < 1500


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.01, 0.5, 0.99])
def test_truncated_file_is_rebuilt(disk, kept_fraction, while_open):
    def run_scenario():
        read_all(cached := CachedDataset(dataset, disk))
        (file,) = disk.glob("*/data.mdb")
        if not while_open:
            del cached
        os.truncate(file, int(file.stat().st_size * kept_fraction))
        if while_open:
            assert_identical(read_all(cached), read_all(dataset))
        verify_two_epochs(dataset, disk)

    dataset = NoiseDataset(60, 20_000)
    run_in_child_process(run_scenario)


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.5, 0.99])
def test_store_truncated_between_writes_is_refilled(path, kept_fraction):
    def run_scenario():
        cached = CachedDataset(dataset, path)
        for index in range(30):
            cached[index]
        file = next(path.glob("*/data.mdb")) if path else cached._router.storage.store.file.number
        os.truncate(file, int(os.stat(file).st_size * kept_fraction))
        for _ in range(2):
            assert_identical([cached[index] for index in reversed(range(60))][::-1], read_all(dataset))
        miss_count = cached.stats().misses
        assert_identical(read_all(cached), read_all(dataset))
        assert cached.stats().misses == miss_count

    dataset = NoiseDataset(60, 20_000)
    run_in_child_process(run_scenario)


@pytest.mark.parametrize("size", [40, 9000])
def test_flipped_bytes_are_detected(disk, size):
    def run_scenario():
        rng, reload_count = random.Random(size), 0
        verify_two_epochs(dataset, disk)
        for _ in range(40):
            (file,) = disk.glob("*/data.mdb")
            data = bytearray(file.read_bytes())
            for _ in range(rng.choice([1, 20])):
                # Often near either end of a page, where LMDB stores B-tree metadata.
                page = rng.randrange(len(data) // 4096) * 4096
                data[
                    page + rng.choice([rng.randrange(64), 4095 - rng.randrange(300), rng.randrange(4096)])
                ] ^= 255
            file.write_bytes(data)
            reload_count += verify_two_epochs(dataset, disk)
        assert reload_count

    dataset = NoiseDataset(30, size)
    run_in_child_process(run_scenario)


def test_one_corrupt_record_causes_one_reload(disk):
    verify_two_epochs(dataset := NoiseDataset(30, 9000), disk)
    (file,) = disk.glob("*/data.mdb")
    file.write_bytes(file.read_bytes().replace(dataset[7].tobytes()[:50], bytes(50)))
    assert verify_two_epochs(dataset, disk) == 1


@pytest.mark.parametrize("name", ["survey", "about.json"])
def test_corrupt_metadata_files_are_tolerated(disk, name):
    verify_two_epochs(NoiseDataset(), disk)
    (file,) = disk.glob(f"*/{name}")
    file.write_bytes(b"\xff" * 9)
    verify_two_epochs(NoiseDataset(), disk)


def test_cache_deleted_during_the_run_is_tolerated(disk):
    expected = read_all(cached := CachedDataset(NoiseDataset(), disk))
    shutil.rmtree(disk)
    assert_identical(read_all(cached), expected)


def test_corrupt_memory_store_returns_correct_samples():
    expected = read_all(cached := CachedDataset(NoiseDataset(30, 20_000)))
    file = cached._router.storage.store.file.number
    for offset in random.Random(0).sample(range(24, os.fstat(file).st_size), 3000):
        os.pwrite(file, b"\xff", offset)
    assert_identical(read_all(cached), expected)


def test_failed_write_logs_one_warning(path, caplog):
    def run_scenario():
        cached = CachedDataset(NoiseDataset(60, 50_000), path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        for _ in range(2):
            assert_identical(read_all(cached), read_all(cached.dataset))
        assert 0 < cached.stats().hits < 30
        (message,) = list_problem_messages(caplog)
        assert "cannot be written" in message

    run_in_child_process(run_scenario)


@pytest.mark.parametrize("full_at_step", [0, 10, None])
def test_full_disk_does_not_stop_the_run(tmp_path, full_at_step):
    code = """
        import pathlib, shutil, sys, numpy as np
        from fastload import CachedDataset

        class Rows:
            def __len__(self):
                return 200
            def __getitem__(self, index):
                return np.arange(index, index + 6000)

        def fill_disk():
            (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free))

        disk, full_from = pathlib.Path(sys.argv[1]), sys.argv[2]
        if full_from == "0":
            fill_disk()
        cached = CachedDataset(Rows(), disk / "cache")
        for step, index in enumerate([*range(200)] * 2, 1):
            assert (cached[index] == Rows()[index]).all()
            if str(step) == full_from:
                fill_disk()
        print(cached.stats().hits, shutil.disk_usage(disk).free)
    """
    hits, free = map(
        int, run_python(code, tmp_path, full_at_step, prefix=build_small_disk_prefix(tmp_path, "6m")).split()
    )
    assert hits == {0: 200, 10: 10}.get(full_at_step, pytest.approx(95, abs=15))
    assert full_at_step is not None or free > 1e6


def test_store_grows_beyond_the_first_sample_estimate(disk):
    dataset = ListDataset([b"", *(os.urandom(1 << 20) for _ in range(20))])
    assert [verify_two_epochs(dataset, disk) for _ in range(2)] == [21, 0]


@pytest.fixture
def simulate_nfs(monkeypatch, disk):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=disk.parent, fstype="nfs4"),
    ]
    return lambda: monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def test_a_finished_cache_is_read_from_a_network_file_system_and_never_written(disk, simulate_nfs, caplog):
    def get_modification_times():
        return {file: file.stat().st_mtime_ns for file in disk.rglob("*")}

    verify_two_epochs(NoiseDataset(), disk)
    before = get_modification_times()
    simulate_nfs()
    assert (verify_two_epochs(NoiseDataset(), disk), list_problem_messages(caplog)) == (0, [])
    assert verify_two_epochs(NoiseDataset(seed=1), disk) == 24
    assert "network file system (nfs4)" in caplog.text
    assert get_modification_times() == before


def test_nothing_is_created_on_a_network_file_system(disk, simulate_nfs, source):
    simulate_nfs()
    assert verify_two_epochs(NoiseDataset(), disk) == 24
    source.cache = disk
    assert_command_fails(source.run(), "network file system")
    assert not disk.exists()
