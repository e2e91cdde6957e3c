"""Reads the memory use of this process and its descendants from /proc. Other systems give no readings."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

__all__ = ["read_host_memory"]

# Count only anonymous pages, because mapped files such as a cache would look like a leak. Use proportional
# sizes, because a page that a forked worker copies does not change its resident size.
_SIZE_PATTERN = re.compile(r"^(Pss_Anon|SwapPss): +(\d+)", re.MULTILINE)
_READING_NAMES = {"Pss_Anon": "host", "SwapPss": "swap"}
_MAJOR_FAULTS_INDEX, _CHILD_MAJOR_FAULTS_INDEX = 9, 10


def read_host_memory() -> dict[str, int]:
    readings: Counter[str] = Counter()
    process_directories = [Path("/proc", str(os.getpid()))]
    for process in process_directories:
        # OSError means that the process has exited.
        with suppress(OSError):
            for name, kilobytes in _SIZE_PATTERN.findall((process / "smaps_rollup").read_text()):
                readings[_READING_NAMES[name]] += 1024 * int(kilobytes)
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            readings["major_faults"] += int(fields[_MAJOR_FAULTS_INDEX]) + int(
                fields[_CHILD_MAJOR_FAULTS_INDEX]
            )
            # psutil would read every process on the machine to find these.
            for task in os.listdir(process / "task"):
                with suppress(OSError):
                    children = (process / "task" / task / "children").read_text().split()
                    process_directories += [Path("/proc", child) for child in children]
    return dict(readings)
