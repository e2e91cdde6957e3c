"""Address space limits, cgroup limits, and file systems that cannot be written."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from generated_coco import assert_matches_source

from fastload import DetectionDataset
from fastload.system import resources

TWO_EPOCH_PROGRAM = """
import sys
from fastload import CachedDataset

class Bytes:
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return bytes([index]) * 5000

cached = CachedDataset(Bytes(), sys.argv[1])
for _ in range(2):
    assert [cached[index] for index in range(20)] == [Bytes()[index] for index in range(20)]
print(cached.stats().hits)
"""
LIMIT_ADDRESS_SPACE = ["sh", "-c", 'ulimit -v 8388608 && exec "$@"', "sh", sys.executable]


def test_a_build_under_an_address_space_limit(source):
    args = ["-m", "fastload", "build-cache", source.json_path, "-o", source.cache, "--workers", "1"]
    subprocess.run([*LIMIT_ADDRESS_SPACE, *args], check=True)
    assert_matches_source(DetectionDataset(source.cache), source.json_path, source.directory / "images")


def test_a_sample_cache_under_an_address_space_limit(tmp_path):
    (script := tmp_path / "job.py").write_text(TWO_EPOCH_PROGRAM)
    result = subprocess.run(
        [*LIMIT_ADDRESS_SPACE, script, tmp_path / "cache"], capture_output=True, text=True
    )
    assert (result.stdout, len(list(tmp_path.glob("cache/*/data.mdb")))) == ("20\n", 1)


def test_a_new_path_on_a_read_only_mount_is_cached_in_memory(tmp_path):
    (mount_point := tmp_path / "mount").mkdir()
    mount = 'mount -t tmpfs -o ro tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, mount_point]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    (script := tmp_path / "job.py").write_text(TWO_EPOCH_PROGRAM)
    command = [*prefix, sys.executable, script, mount_point / "new" / "cache"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "20\n"
    assert f"{mount_point} is not writable" in result.stderr


@pytest.mark.parametrize(("high", "expected"), [("60000000", 60_000_000), ("max", 100_000_000)])
def test_cgroup_memory_high_limits_memory(tmp_path, monkeypatch, high, expected):
    (group := tmp_path / "job").mkdir()
    (tmp_path / "cgroup").write_text("0::/job\n")
    (group / "memory.max").write_text("100000000\n")
    (group / "memory.high").write_text(f"{high}\n")
    (group / "memory.stat").write_text("anon 1000\nshmem 500\nfile 70000\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert (resources.get_usable_memory(), resources.get_available_memory()) == (expected, expected - 1500)


@pytest.mark.parametrize(
    ("file_system", "is_local"),
    [
        *((name, False) for name in ("fuse", "fuse.sshfs", "9p", "virtiofs")),
        *((name, True) for name in ("ext4", "fuseblk", "fuse.fuse-overlayfs")),
    ],
)
def test_file_systems_that_are_not_local(tmp_path, monkeypatch, file_system, is_local):
    mounts = [SimpleNamespace(mountpoint=tmp_path, fstype=file_system)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert resources.get_network_file_system(tmp_path / "cache") == (None if is_local else file_system)
