"""Lookup, validation and writing of cached results: the core of CachedDataset and of the adapters.

A record is stored under its *subject*, such as an image's path, and holds the *identity* of all its inputs.
So a corrected label replaces its sample's record. If one run has several identities for a subject, the others
are stored under their identity.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from fastload.cache.counters import CHECKS, HITS, MISSES, CacheStats, Counters
from fastload.cache.serialization.codec import Codec, Encoded
from fastload.cache.serialization.reduction import UnstorableError
from fastload.introspection.opened_files import (
    OpenedFiles,
    are_stat_signatures_unchanged,
    refresh_fingerprints,
)
from fastload.storage.budgeted_writer import BudgetedWriter, Store
from fastload.storage.locks import lock_byte
from fastload.storage.records import Record
from fastload.system.fingerprints import digest_bytes

__all__ = ["CacheKey", "ComputeResult", "FunctionCache"]

_FIRST_RECORD_LOCK = 2  # Lower offsets are the locks for writing and for `AdapterCache`'s shared value.


class CacheKey(NamedTuple):
    """Identifies a cached call: `subject` names what is loaded, and `identity` digests all its inputs."""

    subject: str
    identity: bytes


class ComputeResult(NamedTuple):
    """A computed value, and whether and for how long it may be cached."""

    value: Any
    is_lasting: bool = True
    """False if the value's source cannot be watched. It is then valid for this run only."""
    is_storable: bool = True


class _RecordFields(NamedTuple):
    """The metadata of a record. The order of the fields is part of the cache format."""

    identity: bytes
    write_time_ns: int
    is_lasting: bool
    stream: bytes
    names: list[str]
    files: Sequence[Sequence[object]]
    compute_seconds: float = 0.0


class _Lookup(NamedTuple):
    record_key: bytes
    """The key at which the record is stored, or at which a new one must be written."""
    encoded: Encoded | None = None
    """The stored value, or None if no valid record exists."""
    compute_seconds: float = 0.0


class FunctionCache(ABC):
    """Subclasses open `store`, and define what a failed spot check does."""

    store: Store
    budget: BudgetedWriter

    def __init__(self, codec: Codec, counters: Counters) -> None:
        self.codec, self.counters, self._start_time_ns = codec, counters, time.time_ns()
        self.saved_seconds = 0.0
        """The compute time that this process's hits have avoided."""
        self.hit_seconds = 0.0
        """The time that those hits took."""
        self.miss_count = self.compute_count = 0
        """This process's misses on a writable store, and all its calls of `compute`."""

    def get_or_compute(
        self, cache_key: CacheKey, compute: Callable[[], ComputeResult], spot_checks: bool = True
    ) -> Any:
        """Return a private copy of the value for `cache_key`, and call `compute` if no valid record exists.

        A record is invalid once a file that `compute` read has changed. If `spot_checks` is true, a random
        sample of the hits is also computed and compared with the record.
        """
        store, start = self.store, time.perf_counter()
        lookup = self._find_record(store, cache_key)
        if (stored := lookup.encoded) is None:
            if self.budget.disabled_reason:
                self.counters.add(MISSES)
                self.compute_count += 1
                return compute().value
            # Ranks that request the same record wait for the first one, and do not compute it again.
            offset = _FIRST_RECORD_LOCK + int.from_bytes(cache_key.identity[:4], "little")
            with lock_byte(store.file, offset) if store.writable else nullcontext():
                start = time.perf_counter()  # The wait for the lock is not part of a hit's cost.
                lookup = self._find_record(store, cache_key)
                if (stored := lookup.encoded) is None:
                    return self._compute_and_write(store, lookup.record_key, cache_key, compute)
        if self.codec.can_decode(stored) and not (spot_checks and self.counters.should_spot_check()):
            self.counters.add(HITS)
            self.saved_seconds += lookup.compute_seconds
            value = self.decode(stored)
            self.hit_seconds += time.perf_counter() - start
            return value
        self.compute_count += 1
        value = compute().value
        if self.verify_record(cache_key, value):
            self.counters.add(HITS)
            self.counters.add(CHECKS)
        else:
            self.counters.add(MISSES)
            self._report_mismatch(cache_key)
        return value

    def verify_record(self, cache_key: CacheKey, value: object) -> bool:
        """Compare `value` with the record for `cache_key`. If they differ, discard the store and return
        False.
        """
        stored, fresh = self._find_record(self.store, cache_key).encoded, self.encode(cache_key, value)
        if not (stored and fresh) or (self.codec.can_decode(stored) and self.codec.are_same(stored, fresh)):
            return True
        self._discard_store()
        return False

    def encode(self, cache_key: CacheKey, value: object) -> Encoded | None:
        """Return `value` in serialized form, or log a warning and return None if it cannot be stored."""
        try:
            return self.codec.encode(value)
        except UnstorableError as error:
            self.counters.warn_once(
                "unstorable", f"{cache_key.subject} cannot be stored and is not cached: {error}"
            )
            return None

    def decode(self, encoded: Encoded) -> Any:
        return self.codec.decode(encoded)

    def stats(self) -> CacheStats:
        return self.counters.build_stats(self.store.count_entries(), self.store.get_size())

    @abstractmethod
    def _discard_store(self) -> None:
        """Stop serving the records in `store`."""

    @abstractmethod
    def _report_mismatch(self, cache_key: CacheKey) -> None:
        """Called after a spot check of `cache_key` has failed."""

    def _report_full_store(self, store: Store) -> None:
        self.counters.warn_once("full", self.budget.describe_failure(store))

    def _compute_and_write(
        self, store: Store, record_key: bytes, cache_key: CacheKey, compute: Callable[[], ComputeResult]
    ) -> object:
        self.compute_count += 1
        files, start = OpenedFiles(), time.perf_counter()
        try:
            with files:
                outcome = compute()
        except Exception:
            # Record the files, so that repairing a corrupt one does not invalidate other records.
            with suppress(OSError):
                store.record_opened_files(files.paths)
            raise
        compute_seconds = time.perf_counter() - start
        self.miss_count += 1
        self.counters.add(MISSES)
        if outcome.is_storable and (encoded := self.encode(cache_key, outcome.value)):
            fingerprints = files.get_fingerprints(max_hashed_bytes=encoded.size)
            content = encoded.stream, [*encoded.names], fingerprints
            fields = _RecordFields(
                cache_key.identity, time.time_ns(), outcome.is_lasting, *content, compute_seconds
            )
            self._write_record(
                store, record_key, Record(fields, encoded.buffers), [*files.paths, *files.written]
            )
        return outcome.value

    def _find_record(self, store: Store, cache_key: CacheKey) -> _Lookup:
        record_key = subject_key = b"s" + digest_bytes(cache_key.subject.encode(errors="surrogatepass"))
        if (record := store.find(record_key)) is None:
            return _Lookup(record_key)
        if (fields := _RecordFields(*record.fields)).identity != cache_key.identity:
            record_key = b"i" + cache_key.identity
            if (record := store.find(record_key)) is None:
                return _Lookup(subject_key if fields.write_time_ns < self._start_time_ns else record_key)
            fields = _RecordFields(*record.fields)
        if not fields.is_lasting and fields.write_time_ns < self._start_time_ns:
            return _Lookup(record_key)
        if not are_stat_signatures_unchanged(fields.files):
            if (fingerprints := refresh_fingerprints(fields.files)) is None:
                return _Lookup(record_key)
            if are_stat_signatures_unchanged(
                fingerprints
            ):  # Store the new stat signatures to avoid hashing again.
                self._write_record(
                    store, record_key, Record(fields._replace(files=fingerprints), record.arrays)
                )
        return _Lookup(
            record_key, Encoded(fields.stream, fields.names, record.arrays), fields.compute_seconds
        )

    def _write_record(
        self, store: Store, record_key: bytes, record: Record, paths: Sequence[bytes] = ()
    ) -> None:
        if not (self.budget.disabled_reason or self.budget.write(store, record_key, record, paths)):
            self._report_full_store(store)
