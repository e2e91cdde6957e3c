"""Selection, opening and validation of the store for the current state of a dataset."""

import errno
import os
from collections import Counter
from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastload.cache.counters import Counters
from fastload.cache.function_cache import CacheKey, FunctionCache
from fastload.cache.methods import CachedMethod
from fastload.cache.serialization.codec import Codec
from fastload.core.errors import CacheError
from fastload.introspection.directory_snapshot import DirectorySnapshot, ReferencedPaths, digest_watched_paths
from fastload.storage.budgeted_writer import BudgetedWriter, Store
from fastload.storage.disk_store import DiskStore
from fastload.storage.memory_store import MemoryStore
from fastload.storage.records import Record
from fastload.storage.version_directories import VersionDirectories, VersionMetadata, open_temporary_store
from fastload.system.fingerprints import digest_bytes

__all__ = ["CacheOptions", "DatasetCache"]

_SLOTS_PER_SAMPLE, _MIN_SLOT_COUNT, _UNSIZED_SLOT_COUNT = 32, 1 << 14, 1 << 22

# Part of every cache key. Version 0.1.0 wrote records that may be wrong, and this keeps them unused.
_KEY_VERSION = b"calls 1"

_opaque_dataset_counts: Counter[bytes] = Counter()


@dataclass(frozen=True)
class CacheOptions:
    """The validated arguments of CachedDataset. `prebuilding` is true during `fastload build-cache`."""

    path: Path | None
    max_bytes: int | None
    watch: tuple[str, ...]
    methods: tuple[str, ...] = ()
    prebuilding: bool = False


class DatasetCache(FunctionCache):
    """The function cache of one CachedDataset.

    Each state of the dataset has its own store, named by the *dataset cache key*: a digest of the watched
    paths and of the cache keys of `methods`. `store` is the one that `select_store` last selected. It also
    holds the results of decoders.
    """

    def __init__(
        self,
        options: CacheOptions,
        methods: Sequence[CachedMethod],
        datasets: Sequence[object],
        codec: Codec,
        counters: Counters,
    ) -> None:
        super().__init__(codec, counters)
        self._options, self._methods = options, methods
        self._watched_digest = digest_watched_paths(options.watch)
        self._sample_count = sum(len(dataset) for dataset in datasets if isinstance(dataset, Sized))
        self._class_names = sorted(
            {type(item).__name__ for item in (*datasets, *(method.dataset for method in methods))}
        )
        self._versions = VersionDirectories(options.path, self._class_names) if options.path else None
        self._dataset_key = self._ordinal = b""
        if any(method.dependencies.dependency_graph.opaque for method in methods):
            # Two datasets may differ only in opaque objects, so number them. Ranks create theirs in the
            # same order.
            _opaque_dataset_counts[dataset_key := self._compute_dataset_key()] += 1
            self._ordinal = b"%d" % _opaque_dataset_counts[dataset_key]
        self._initial_disk_store: DiskStore | None = None
        self.select_store()

    def __getstate__(self) -> dict[str, object]:
        """Return the state for a spawned worker, which opens the same store without validating it again."""
        disk_store_args = isinstance(self.store, DiskStore) and (self.store.directory, self.store.writable)
        return {**vars(self), "store": disk_store_args, "_initial_disk_store": None, "_methods": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.store = DiskStore(*state["store"]) if state["store"] else MemoryStore(*self._memory_store_args)

    def attach_methods(self, methods: Sequence[CachedMethod]) -> None:
        """Set `methods` in a spawned worker, whose globals and cache key may differ from its parent's."""
        self._methods = methods
        self.select_store()

    def select_store(self) -> None:
        """Open another store if the dataset cache key has changed."""
        if (dataset_key := self._compute_dataset_key()) == self._dataset_key:
            return
        store = None
        if self._versions:
            try:
                if not self._versions.read_only_reason:
                    self._versions.create()  # The directory may have been deleted during the run.
                store = self._open_disk_store(self._versions, dataset_key)
            except (CacheError, OSError) as error:
                self._fall_back_to_memory(error)
        self.store, self._dataset_key = store or self._open_memory_store(dataset_key), dataset_key
        # The next run starts in the initial state. Keep that store open, so that no later one replaces it.
        self._initial_disk_store = self._initial_disk_store or store
        self.budget = BudgetedWriter(self.store, self._options.max_bytes)

    def _report_full_store(self, store: Store) -> None:
        if not self._options.prebuilding:
            super()._report_full_store(store)

    def _report_mismatch(self, cache_key: CacheKey) -> None:
        self.counters.disable_methods()
        self.counters.warn_once(
            "mismatch",
            f"{cache_key.subject} no longer gives what was cached: it is random, or reads an input that is "
            "not tracked. The cache was emptied, and only decoders are cached for the rest of this run",
        )

    def _discard_store(self) -> None:
        if isinstance(self.store, MemoryStore):
            self.store.clear()
        elif self.store.writable:
            with suppress(OSError):
                _reset_store(self.store, _collect_referenced_paths(self._methods))
        else:
            self._versions, self._dataset_key = None, b""
            self.select_store()

    def _compute_dataset_key(self) -> bytes:
        keys = [method.cache_key for method in self._methods] or [repr(self._class_names).encode()]
        return digest_bytes(b"".join([_KEY_VERSION, self._watched_digest, *keys]))

    def _open_memory_store(self, dataset_key: bytes) -> Store:
        content = [method.evidence.content for method in self._methods]
        name = digest_bytes(
            repr((dataset_key, content, os.getcwd(), self._options.max_bytes, self._ordinal)).encode()
        )
        if not MemoryStore.is_supported():
            store = open_temporary_store(name.hex())
            self._validate_store(store)
            return store
        self._memory_store_args = (
            name.hex(),
            max(_MIN_SLOT_COUNT, _SLOTS_PER_SAMPLE * self._sample_count or _UNSIZED_SLOT_COUNT),
        )
        memory_store = MemoryStore(*self._memory_store_args)
        # Ranks open the store before its first write, so they skip this directory scan.
        if (first_write_time := memory_store.get_first_write_time()) and _collect_referenced_paths(
            self._methods
        ).find_change_since(first_write_time):
            memory_store.clear()
        return memory_store

    def _open_disk_store(self, versions: VersionDirectories, dataset_key: bytes) -> DiskStore | None:
        metadata = VersionMetadata(
            self._class_names,
            _collect_referenced_paths(self._methods).list_locations(),
            self._sample_count,
            self._options.prebuilding,
        )
        with versions.open(dataset_key.hex(), metadata) as store:
            is_usable = store is not None and self._validate_store(store)
        if not is_usable:
            if self._options.prebuilding:
                raise CacheError(f"{versions.read_only_reason}; build elsewhere and copy it there")
            message = f"{versions.read_only_reason}; it has no current cache of this dataset"
            self.counters.warn_once("read-only", f"{message}; caching in memory instead")
        elif (
            store
            and not (self._dataset_key or metadata.prebuilt or store.count_entries())
            and versions.has_prebuilt()
        ):
            message = f"the dataset's code, state or files are not those that {versions.path} was built from"
            self.counters.warn_once("prebuilt", f"{message}; samples are loaded again")
        return store if is_usable else None

    def _validate_store(self, store: DiskStore) -> bool:
        """Clear `store` if it is corrupt or may be stale. Return False if it needs that but is read-only."""
        stored_snapshot = store.read_snapshot()
        referenced_paths = _collect_referenced_paths(self._methods, stored_snapshot)
        snapshot = DirectorySnapshot(referenced_paths, store.read_opened_files())
        if not (is_valid := store.is_valid()):
            self.counters.warn_once("corrupt", f"{store} is corrupt; samples are loaded again")
        if stored_snapshot and is_valid and not (changed_path := snapshot.find_first_change(stored_snapshot)):
            return True
        if not store.writable:
            return False
        if stored_snapshot and is_valid and store.count_entries():
            self.counters.warn_once(
                "changed", f"{changed_path} has changed; all samples in {store} are loaded again"
            )
        _reset_store(store, referenced_paths)
        return True

    def _fall_back_to_memory(self, error: Exception) -> None:
        """Fall back to memory if `error` means that the disk is full. Raise any other, as `path` is
        invalid.
        """
        cause = error.__cause__ or error
        if self._options.prebuilding or getattr(cause, "errno", None) not in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
        ):
            raise error
        self.counters.warn_once(
            "full", f"{self._options.path} cannot be written ({cause}); caching in memory instead"
        )
        self._versions = None


def _reset_store(store: DiskStore, referenced_paths: ReferencedPaths) -> None:
    store.clear()
    store.save_snapshot(DirectorySnapshot(referenced_paths, ()).to_record())


def _collect_referenced_paths(
    methods: Sequence[CachedMethod], stored_snapshot: Record | None = None
) -> ReferencedPaths:
    referenced_paths = ReferencedPaths()
    for method in methods:
        referenced_paths.add(
            method.dependencies.dependency_graph.texts, method.evidence.opened, method.evidence.written
        )
    if stored_snapshot:  # A file that is read once per process may not have been read by this run's probes.
        referenced_paths.add((), DirectorySnapshot.get_opened_paths(stored_snapshot), ())
    return referenced_paths
