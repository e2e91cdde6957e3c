"""The interface of the cache for adapters, which import no other module of `cache` or `storage`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastload.cache.adapter_cache import AdapterCache
from fastload.cache.counters import CacheStats, Counters
from fastload.cache.dataset import CachedDataset
from fastload.cache.function_cache import CacheKey, ComputeResult
from fastload.cache.prefill import PrefillSummary, fill_store
from fastload.cache.serialization.codec import Encoded
from fastload.core.errors import CacheError
from fastload.storage import records
from fastload.storage.budgeted_writer import validate_max_bytes
from fastload.storage.parallel_writer import wrap_sample_errors

__all__ = [
    "CacheKey",
    "CacheSettings",
    "CacheStats",
    "CachedDataset",
    "ComputeResult",
    "PrefillSummary",
    "StepCache",
    "create_empty_stats",
    "wrap_sample_errors",
]


class CacheSettings(NamedTuple):
    path: Path | None
    max_bytes: int | None

    @classmethod
    def parse(cls, path: str | os.PathLike[str] | None, max_bytes: float | None) -> "CacheSettings":
        """Resolve `path`, and raise ValueError if `max_bytes` is not a non-negative number."""
        return cls(None if path is None else Path(path).expanduser().resolve(), validate_max_bytes(max_bytes))


def create_empty_stats() -> CacheStats:
    """Return the statistics of an adapter that has no cache."""
    return Counters().build_stats(0, 0)


class ProbeRecord(NamedTuple):
    """A record that is not in the store, with which an adapter measures the size and the cost of a hit."""

    encoded: Encoded
    stored_bytes: bytes


class StepCache(AdapterCache):
    """A cache for the results of a framework's loading steps.

    Processes share it if they have the same `settings.path`, or without a path the same `name`.
    """

    def __init__(self, name: str, settings: CacheSettings) -> None:
        super().__init__(name, settings.path, settings.max_bytes)
        self.settings = settings

    def get_byte_limit(self) -> int | None:
        """Return the size to which the store may grow, or None if it is read-only."""
        return int(self.budget.get_byte_limit(self.store)) if self.store.writable else None

    def encode_probe(self, key: CacheKey, value: object) -> ProbeRecord | None:
        """Return the record that `value` would have, or None if it cannot be stored."""
        if (encoded := self.encode(key, value)) is None:
            return None
        return ProbeRecord(
            encoded, records.encode_record(b"", records.Record(encoded.stream, encoded.buffers))
        )

    def decode_probe(self, probe: ProbeRecord) -> object:
        """Copy and decode `probe`, as a hit does."""
        buffers = records.decode_record(b"", memoryview(probe.stored_bytes)).copy().arrays
        return self.decode(probe.encoded._replace(buffers=buffers))

    def are_probes_equal(self, first: ProbeRecord, second: ProbeRecord) -> bool:
        return self.codec.are_same(first.encoded, second.encoded)

    def prefill(
        self, load_sample: Callable[[int], object], sample_count: int, worker_count: int | None
    ) -> None:
        """Call `load_sample`, which reads through this cache, for each index in worker processes.

        Raises:
            CacheError: The cache is not in a writable directory, or it reached `max_bytes`.
        """
        if not (self.is_on_disk and self.store.writable):
            raise CacheError(
                f"{self.settings.path} cannot be written; build on a local disk, and copy the cache"
            )
        fill_store(_StepSource(self, load_sample), sample_count, worker_count, show_progress=True)


@dataclass
class _StepSource:
    cache: StepCache
    load_function: Callable[[int], object]

    def load_sample(self, index: int) -> None:
        self.load_function(index)
