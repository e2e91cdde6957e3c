import os
import signal
import subprocess
import sys
import time

import pytest

# Each load is logged to a file. The rank to be killed hangs in one load, holding that sample's lock.
RANK_PROGRAM = """
import os, sys, time
from fastload import CachedDataset

class Slow:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if 0 < index < 39:
            os.write(1, b"%d " % index)
            time.sleep(600 if index == 20 and os.getsid(0) != os.getsid(os.getppid()) else 0.02)
        time.sleep(0.001)  # The first and the last sample must also be worth caching.
        return [index] * 99

dataset = CachedDataset(Slow(), *sys.argv[1:])
dataset._router.storage.counters.should_spot_check = bool
assert list(dataset) == [[index] * 99 for index in range(40)]
time.sleep(1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
@pytest.mark.parametrize("on_disk", [False, True])
def test_ranks_fill_one_cache_and_continue_when_one_is_killed(on_disk, tmp_path):
    (program := tmp_path / "rank.py").write_text(RANK_PROGRAM)
    command, log = [sys.executable, program, *[tmp_path / "cache"] * on_disk], tmp_path.with_suffix(".log")
    with open(log, "ab") as log_file:
        killed_rank = subprocess.Popen(command, stdout=log_file, start_new_session=True)
        while "20" not in log.read_text().split() and killed_rank.poll() is None:
            time.sleep(0.02)
        other_ranks = [subprocess.Popen(command, stdout=log_file) for _ in range(3)]
        time.sleep(5)
        os.kill(killed_rank.pid, signal.SIGKILL)
        assert [process.wait(60) for process in (killed_rank, *other_ranks)] == [-signal.SIGKILL, 0, 0, 0]
    assert sorted(map(int, log.read_text().split())) == sorted([*range(1, 39), 20])
