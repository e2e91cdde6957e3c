"""The cache for adapters, which know a framework's loading steps and compute the cache keys themselves."""

import os
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from fastload.cache.counters import Counters
from fastload.cache.function_cache import CacheKey, ComputeResult, FunctionCache
from fastload.cache.serialization.codec import Codec
from fastload.core.errors import CacheError, RandomnessError
from fastload.storage import locks
from fastload.storage.budgeted_writer import BudgetedWriter, Store
from fastload.storage.cache_directory import CacheDirectory
from fastload.storage.disk_store import DiskStore
from fastload.storage.memory_store import MemoryStore
from fastload.storage.records import Record
from fastload.storage.version_directories import get_read_only_reason, open_temporary_store
from fastload.system.fingerprints import digest_bytes

__all__ = ["AdapterCache", "CacheKey", "ComputeResult"]

_CACHE_KIND = "steps"
_SLOT_COUNT = 1 << 21
_AGREEMENT_LOCK_OFFSET = 1  # The byte of the store's file that the shared value locks.


class AdapterCache(FunctionCache):
    """A function cache that workers and other local processes share.

    Args:
        name: Identifies the memory store, together with the working directory and `max_bytes`.
        path: The cache directory, or None for a cache in memory.
        max_bytes: The size limit, or None for the default.

    Raises:
        CacheError: `path` has other content or cannot be written.
    """

    def __init__(self, name: str, path: Path | None, max_bytes: int | None) -> None:
        super().__init__(Codec(), Counters())
        self._name = digest_bytes(repr((name, os.getcwd(), max_bytes)).encode()).hex()
        self._max_bytes = max_bytes
        self._set_store(self._open_disk_store(path) if path else None)

    def __deepcopy__(self, _: object) -> "AdapterCache":
        return self

    def __getstate__(self) -> dict[str, object]:
        store = self.store
        disk_store_args = (
            self.is_on_disk and isinstance(store, DiskStore) and (store.directory, store.writable)
        )
        return {**vars(self), "store": disk_store_args, "counters": get_spawning_popen() and self.counters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, counters=state["counters"] or Counters())
        self._set_store(DiskStore(*state["store"]) if state["store"] else None)

    def load_result(
        self, cache_key: CacheKey, compute: Callable[[], ComputeResult], spot_checks: bool = False
    ) -> Any:
        """Call `get_or_compute`, but do not store None. A failed spot check raises RandomnessError."""

        def compute_outcome() -> ComputeResult:
            outcome = compute()
            return outcome._replace(is_storable=outcome.value is not None)

        return self.get_or_compute(cache_key, compute_outcome, spot_checks)

    def get_or_set_shared_value(self, topic: bytes, proposal: int) -> int:
        """Return the first `proposal` that any process using the store has made for `topic`."""
        with locks.lock_byte(self.store.file, _AGREEMENT_LOCK_OFFSET):
            if record := self.store.find(key := b"a" + topic):
                return int(record.fields)
            self._write_record(self.store, key, Record(proposal))
        return proposal

    def _discard_store(self) -> None:
        self.store.clear()
        self._set_store(self.store if self.is_on_disk and self.store.writable else None)

    def _report_mismatch(self, cache_key: CacheKey) -> None:
        raise RandomnessError(
            f"loading {cache_key.subject} no longer gives what was cached, so the cache was emptied. "
            "Either the step is random, or one of its inputs has changed; in that case, restart the run"
        )

    def _set_store(self, store: Store | None) -> None:
        self.is_on_disk = store is not None
        if store is None:
            store = (
                MemoryStore(self._name, _SLOT_COUNT)
                if MemoryStore.is_supported()
                else open_temporary_store(self._name)
            )
        self.store, self.budget = store, BudgetedWriter(store, self._max_bytes)

    def _open_disk_store(self, path: Path) -> DiskStore | None:
        directory, records_path = CacheDirectory(path, _CACHE_KIND), path / "records"
        directory.check_has_no_other_content()
        if not (reason := get_read_only_reason(path)):
            try:
                directory.create()
                with locks.lock_exclusively(path / "open.lock"):
                    records_path.mkdir(exist_ok=True)
                    if not (store := DiskStore(records_path, writable=True)).is_valid():
                        self.counters.warn_once("corrupt", f"{store} is corrupt; samples are loaded again")
                        store.clear()
                return store
            except TimeoutError as error:
                reason = f"{path} is locked ({error})"
            except OSError as error:
                raise CacheError(f"cannot write {path}: {error.strerror}") from error
        if records_path.is_dir() and (store := DiskStore(records_path, writable=False)).is_valid():
            return store
        self.counters.warn_once("read-only", f"{reason}; it has no usable cache; caching in memory")
        return None
