"""All processes on a machine share one copy of the cache, which stays within its budget."""

import collections
import multiprocessing
import os
import pickle
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from cacheable_datasets import (
    NoiseDataset,
    assert_identical,
    build_small_disk_prefix,
    read_all,
    read_loader_epoch,
    run_python,
    start_python,
)

from fastload import CachedDataset
from fastload.system import resources

# This script does not import torch, so a rank starts in a fraction of a second.
RANK_SCRIPT = """
import sys, time, numpy as np
from fastload import CachedDataset

class Slow:
    def __len__(self):
        return int(sys.argv[3])
    def __getitem__(self, index):
        with open(sys.argv[2], "a") as log:
            print(index, file=log)
        time.sleep(0.002)
        return np.random.default_rng(index).integers(0, 256, 1_000_000, np.uint8)

cached = CachedDataset(Slow(), sys.argv[1] or None)
print("ready", flush=True)
input()
print(sum(int(sample[::999].sum()) for sample in cached), cached.stats().misses, flush=True)
input()
"""


def advance_ranks(processes):
    for process in processes:
        print(file=process.stdin, flush=True)
    return [process.stdout.readline().split() for process in processes]


def start_ranks(count, path, log, sample_count, **kwargs):
    argv = repr(["", str(path or ""), str(log), sample_count])
    code = RANK_SCRIPT.replace("import sys, time,", f"ARGUMENTS = {argv}\nimport time,")
    processes = [start_python(code.replace("sys.argv", "ARGUMENTS"), **kwargs) for _ in range(count)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * count
    return processes


def stat_memfd_files(process):
    links = Path(f"/proc/{process.pid}/fd").iterdir()
    return {(status := link.stat()).st_ino: status for link in links if "memfd:fastload" in os.readlink(link)}


@pytest.mark.parametrize(
    "kwargs",
    [
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "fork", "persistent_workers": True},
        {"multiprocessing_context": "spawn", "num_workers": 1},
        {"multiprocessing_context": "forkserver", "num_workers": 1},
    ],
    ids=lambda kwargs: "-".join(map(str, kwargs.values())),
)
def test_the_second_epoch_loads_nothing(tmp_path, path, kwargs):
    cached = CachedDataset(NoiseDataset(64, log=tmp_path / "loads.txt"), path)
    expected = read_all(NoiseDataset(64))
    assert_identical(cached[5], expected[5])
    for _ in range(2):
        (tmp_path / "loads.txt").write_text("")
        checks = cached.stats().checks
        actual = read_loader_epoch(cached, shuffle=True, **{"num_workers": 2, **kwargs})
        assert sorted(map(bytes, actual)) == sorted(map(bytes, expected))
    stats = cached.stats()
    assert (stats.hits, stats.misses, stats.entries) == (65, 64, 64)
    assert len((tmp_path / "loads.txt").read_text().split()) == stats.checks - checks < 24


def test_four_ranks_load_each_sample_once_and_hold_one_copy(tmp_path, path):
    ranks = start_ranks(4, path, tmp_path / "loads.txt", 200)
    try:
        before = sum(psutil.Process(rank.pid).memory_full_info().pss for rank in ranks)
        totals, misses = zip(*advance_ranks(ranks), strict=True)
        pss_growth = sum(psutil.Process(rank.pid).memory_full_info().pss for rank in ranks) - before
        files = {inode: status for rank in ranks for inode, status in stat_memfd_files(rank).items()}
    finally:
        advance_ranks(ranks)
    assert (len(set(totals)), sum(map(int, misses))) == (1, 200)
    stored = [file.stat() for file in path.glob("*/data.mdb")] if path else files.values()
    assert 190e6 < pss_growth + sum(512 * status.st_blocks for status in stored) < 260e6


def test_late_rank_attaches_after_the_first_exits(tmp_path):
    first, second = start_ranks(2, None, tmp_path / "loads.txt", 20)
    advance_ranks([first])
    first.kill()
    (third,) = start_ranks(1, None, tmp_path / "loads.txt", 20)
    assert [misses for _, misses in advance_ranks([second, third])] == ["0", "0"]
    advance_ranks([second, third])


def test_sigkill_leaves_no_files(tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    prefix = build_small_disk_prefix("/dev/shm", "64m")  # Other processes use the machine's.
    (rank,) = start_ranks(
        1, None, tmp_path / "loads.txt", 20, env={"TMPDIR": str(temporary_directory)}, prefix=prefix
    )
    advance_ranks([rank])
    assert stat_memfd_files(rank)
    descriptor = os.open(f"/proc/{rank.pid}/root/dev/shm", os.O_RDONLY)
    rank.send_signal(signal.SIGKILL)
    rank.wait()
    names = [name for name in os.listdir(descriptor) if not name.startswith("__KMP")]  # LLVM OpenMP's file.
    os.close(descriptor)
    assert (os.listdir(temporary_directory), names) == ([], [])


def test_cache_can_exceed_dev_shm():
    code = """
        from torch.utils.data import DataLoader
        from cacheable_datasets import NoiseDataset
        from fastload import CachedDataset
        cached = CachedDataset(NoiseDataset(100, 1_000_000))
        for _ in range(2):
            assert sum(map(len, DataLoader(cached, 2, num_workers=2, multiprocessing_context="fork"))) == 100
        print(cached.stats().hits, cached.stats().bytes > 100e6)
    """
    assert run_python(code, prefix=build_small_disk_prefix("/dev/shm", "64m")).split() == ["100", "True"]


def test_temporary_store_is_used_without_memfd(monkeypatch, tmp_path, fork_start_method):
    monkeypatch.setattr("fastload.system.memfd._library", None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cached = CachedDataset(NoiseDataset())
    for _ in range(2):
        assert_identical(read_loader_epoch(cached, num_workers=2), read_all(NoiseDataset()))
    assert (cached.stats().hits, len(list(tmp_path.rglob("data.mdb")))) == (24, 1)
    del cached
    assert not list(tmp_path.rglob("data.mdb"))


def measure_uss_growth(cached, indices, results):
    before = psutil.Process().memory_full_info().uss
    collections.deque(map(cached.__getitem__, indices), maxlen=0)
    results.put(psutil.Process().memory_full_info().uss - before)


def test_workers_do_not_copy_the_cache(no_checks):
    cached = CachedDataset(NoiseDataset(4000, 20_000))
    collections.deque(cached, maxlen=0)
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for start in (0, 1):
        context.Process(target=measure_uss_growth, args=(cached, range(start, 4000, 2), results)).start()
    assert max(results.get(), results.get()) < cached.stats().bytes / 10
    assert cached.stats().hits == 4000


@pytest.mark.parametrize("workers", [0, 2])
def test_full_cache_keeps_its_records_and_warns_once(path, workers, capfd, monkeypatch, fork_start_method):
    monkeypatch.setattr("logging.root.handlers", [])  # As in a program that has not set up logging.
    cached = CachedDataset(NoiseDataset(40, 50_000), path, max_bytes=1_000_000)
    for _ in range(3):
        assert_identical(read_loader_epoch(cached, num_workers=workers), read_all(cached.dataset))
    stats = cached.stats()
    assert 800_000 < stats.bytes <= 1_000_000
    assert stats.hits == 2 * stats.entries
    assert capfd.readouterr().err.count("is full at") == 1


@pytest.mark.parametrize(("used_bytes", "max_bytes_expected"), [(0, 50e6), (80_000_000, 20e6)])
def test_the_default_budget_respects_a_cgroup_limit(tmp_path, monkeypatch, used_bytes, max_bytes_expected):
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "memory.max").write_text("100000000\n")
    (tmp_path / "memory.stat").write_text(f"anon {used_bytes}\nfile 15000000\nshmem 0\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    cached = CachedDataset(NoiseDataset(120, 1_000_000))
    collections.deque(cached, maxlen=0)
    assert max_bytes_expected / 3 < cached.stats().bytes <= max_bytes_expected


def test_path_and_its_symlink_share_a_store(disk, start_method):
    train = CachedDataset(NoiseDataset(), disk)
    disk.with_name("link").symlink_to(disk)
    validation = CachedDataset(NoiseDataset(), disk.with_name("link"))
    expected = read_all(train)
    assert_identical([validation[0], read_loader_epoch(validation, num_workers=2)], [expected[0], expected])
    del train
    assert_identical([validation[0], read_loader_epoch(validation, num_workers=2)], [expected[0], expected])
    assert validation.stats().misses == 0


def test_slow_fill_does_not_time_out_a_collective(tmp_path, path):
    code = """
        import datetime, sys, time, torch, torch.distributed as dist
        from fastload import CachedDataset

        class Slow:
            def __len__(self):
                return 40
            def __getitem__(self, index):
                time.sleep(0.1)
                return index

        address, rank, path = sys.argv[1:]
        dist.init_process_group("gloo", address, rank=int(rank), world_size=2)
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        total = torch.tensor(sum(cached := CachedDataset(Slow(), path or None)))
        dist.all_reduce(total, group=group)
        print(int(total), cached.stats().misses)
    """
    environment = {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        start_python(code, f"file://{tmp_path}/rendezvous", rank, path or "", env=environment)
        for rank in (0, 1)
    ]
    totals, misses = zip(*(rank.communicate(timeout=60)[0].split()[-2:] for rank in ranks), strict=True)
    assert (totals, sum(map(int, misses))) == (("1560", "1560"), 40)


class SeparatelyPickledDataset:
    """As by detectron2's PicklableWrapper, which does not use multiprocessing's pickler."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self.dataset),)


def test_wrapper_reaches_a_spawned_worker_through_another_pickler():
    cached = CachedDataset(NoiseDataset(2))
    kwargs = {"num_workers": 1, "multiprocessing_context": "spawn"}
    assert_identical(read_loader_epoch(SeparatelyPickledDataset(cached), **kwargs), read_all(NoiseDataset(2)))
    assert cached.stats().misses == 2
