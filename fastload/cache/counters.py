"""Statistics and flags that a cache shares with its workers, and the sampling of spot checks."""

import ctypes
import logging
import math
import multiprocessing
import os
import random
import zlib
from multiprocessing.reduction import ForkingPickler

import numpy as np

__all__ = ["CHECKS", "HITS", "MISSES", "CacheStats", "Counters", "get_spot_check_rate"]

HITS, MISSES, CHECKS = range(3)
# Layout, in 8-byte slots: the counter table, the disabled flag, one flag per warning, and the totals.
_COLUMN_COUNT, _ROW_COUNT = 4, 1024
_TABLE_LENGTH = _COLUMN_COUNT * _ROW_COUNT
_DISABLED_FLAG_OFFSET, _WARNING_FLAG_COUNT = _TABLE_LENGTH, 255
_TOTALS_OFFSET, _TOTAL_COUNT = _DISABLED_FLAG_OFFSET + 1 + _WARNING_FLAG_COUNT, 32
_INITIAL_RATE, _FINAL_RATE, _DECAY_HITS = 0.1, 0.01, 1000
_RATE_UPDATE_INTERVAL = 32

_log = logging.getLogger("fastload")
_spot_check_rng = random.Random()  # Spot checks must not advance the user's generators.
_row_offset = 0


def _initialize_process() -> None:
    """Select this process's row of counters, and its own sequence of spot checks."""
    global _row_offset
    _row_offset = os.getpid() % _ROW_COUNT * _COLUMN_COUNT
    _spot_check_rng.seed()


_initialize_process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_initialize_process)


def get_spot_check_rate(hits: int) -> float:
    """Return the probability that a hit is compared with the source, after `hits` earlier hits."""
    return _FINAL_RATE + (_INITIAL_RATE - _FINAL_RATE) * math.exp(-hits / _DECAY_HITS)


class CacheStats(dict[str, int]):
    """Cache statistics, readable as attributes and as dict items.

    Attributes:
        hits: The number of calls that found a valid record.
        misses: The number of calls that found none.
        checks: The number of hits that were also computed and compared with the record.
        entries: The number of records in the cache.
        bytes: The size of the cache.
    """

    def __getattr__(self, name: str) -> int:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Counters:
    """Counters and flags in shared memory. They can be pickled only while a worker is being spawned.

    Each process increments the row that its process id selects, so no lock is needed.
    """

    def __init__(self) -> None:
        self._attach_memory(multiprocessing.RawArray(ctypes.c_longlong, _TOTALS_OFFSET + _TOTAL_COUNT))

    def __getstate__(self) -> bytes:
        """Use ForkingPickler explicitly: only it can pass shared memory, and detectron2 uses another one."""
        return bytes(ForkingPickler.dumps(self._shared_array))

    def __setstate__(self, pickled: bytes) -> None:
        self._attach_memory(ForkingPickler.loads(pickled))

    def _attach_memory(self, shared_array: "ctypes.Array[ctypes.c_longlong]") -> None:
        self._shared_array = shared_array
        self._slots = memoryview(self._shared_array).cast("B").cast("q")
        self.totals = memoryview(self._shared_array).cast("B").cast("d")[_TOTALS_OFFSET:]
        """Shared floats whose meaning the owner defines."""
        self._spot_check_rate = get_spot_check_rate(self.get_total(HITS))

    def add(self, column: int) -> None:
        self._slots[_row_offset + column] += 1

    def get_total(self, column: int) -> int:
        return int(np.frombuffer(self._slots, np.int64, _TABLE_LENGTH)[column::_COLUMN_COUNT].sum())

    def build_stats(self, entries: int, byte_count: int) -> CacheStats:
        hits, misses, checks = map(self.get_total, (HITS, MISSES, CHECKS))
        return CacheStats(hits=hits, misses=misses, checks=checks, entries=entries, bytes=byte_count)

    def should_spot_check(self) -> bool:
        """Decide at random whether the current hit gets a spot check."""
        if not self._slots[_row_offset + HITS] % _RATE_UPDATE_INTERVAL:
            self._spot_check_rate = get_spot_check_rate(self.get_total(HITS))
        return _spot_check_rng.random() < self._spot_check_rate

    @property
    def are_methods_disabled(self) -> bool:
        return bool(self._slots[_DISABLED_FLAG_OFFSET])

    def disable_methods(self) -> None:
        self._slots[_DISABLED_FLAG_OFFSET] = 1

    def warn_once(self, topic: str, message: str) -> None:
        """Log `message`, unless this process or one of its workers has logged a message for `topic`."""
        offset = _DISABLED_FLAG_OFFSET + 1 + zlib.crc32(topic.encode()) % _WARNING_FLAG_COUNT
        if not self._slots[offset]:
            self._slots[offset] = 1
            _log.warning("fastload: %s", message)
