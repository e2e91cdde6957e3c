"""Writes records to a store until the store reaches its byte limit or fails."""

import math
import time
from collections.abc import Sequence
from numbers import Real

from fastload.core.errors import CacheError
from fastload.storage import records
from fastload.storage.disk_store import DiskStore
from fastload.storage.locks import lock_for_writing
from fastload.storage.memory_store import MemoryStore
from fastload.storage.records import Record
from fastload.system.resources import format_bytes

__all__ = ["BudgetedWriter", "Store", "validate_max_bytes"]

Store = MemoryStore | DiskStore

_MAX_CAPACITY_FRACTION = 0.9  # Applies when the user sets max_bytes.
_LIMIT_UPDATE_INTERVAL_SECONDS = 0.5
_RETRY_INTERVAL_SECONDS = 60.0


def validate_max_bytes(max_bytes: object) -> int | None:
    if max_bytes is None:
        return None
    if not (isinstance(max_bytes, Real) and float(max_bytes) >= 0):
        raise ValueError(f"max_bytes must be a number of bytes, got {max_bytes!r}")
    return int(min(float(max_bytes), 1 << 62))


class BudgetedWriter:
    def __init__(self, store: Store, max_bytes: int | None) -> None:
        self._failure = None if store.writable else "is read-only"
        self._retry_time = math.inf
        self._max_bytes, self._byte_limit, self._limit_update_time = max_bytes, 0.0, -math.inf

    @property
    def disabled_reason(self) -> str | None:
        return self._failure if time.monotonic() < self._retry_time else None

    def write(self, store: Store, key: bytes, record: Record, files: Sequence[bytes] = ()) -> bool:
        """Return whether the record was written.

        A failure ends this process's writing. A lock timeout only pauses it, since the holder may resume.
        """
        chunks, retry_time = records.encode_chunks(key, record), math.inf
        try:
            self._failure = self._write_with_lock(store, key, chunks, files)
        except TimeoutError as error:
            self._failure, retry_time = (
                f"{store} is locked ({error})",
                time.monotonic() + _RETRY_INTERVAL_SECONDS,
            )
        except (CacheError, OSError) as error:
            self._failure = f"{store} cannot be written ({error})"
        self._retry_time = retry_time
        return self._failure is None

    def _write_with_lock(
        self, store: Store, key: bytes, chunks: Sequence[bytes | memoryview], files: Sequence[bytes]
    ) -> str | None:
        """Write the record and return None, or return the reason if it exceeds the byte limit."""
        while True:
            size = store.get_size()
            try:
                with lock_for_writing(store.file):
                    if store.estimate_size_with(sum(map(len, chunks))) > self.get_byte_limit(store):
                        return (
                            f"{store} is full at {format_bytes(store.get_size())} (max_bytes sets the limit)"
                        )
                    store.record_opened_files(files)
                    store.write(key, chunks)
                    return None
            except TimeoutError:
                if store.get_size() == size:  # Otherwise the lock is contended, and its holders are running.
                    raise

    def get_byte_limit(self, store: Store) -> float:
        """Return a fraction of the store's current capacity, which shrinks as the model and other caches
        grow.
        """
        if time.monotonic() > self._limit_update_time + _LIMIT_UPDATE_INTERVAL_SECONDS:
            fraction = store.default_capacity_fraction if self._max_bytes is None else _MAX_CAPACITY_FRACTION
            self._byte_limit = min(
                fraction * store.get_capacity(), math.inf if self._max_bytes is None else self._max_bytes
            )
            self._limit_update_time = time.monotonic()
        return self._byte_limit

    def describe_failure(self, store: Store) -> str:
        return f"{self._failure}; the other samples come from the dataset itself"
