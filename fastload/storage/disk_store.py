"""One version of a dataset's samples in an LMDB file, which is recreated if it is corrupt."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastload.storage import locks, records
from fastload.storage.lmdb_store import CorruptStoreError, LmdbStore, has_valid_tree
from fastload.storage.locks import Descriptor
from fastload.storage.records import BadRecordError, Record
from fastload.system.fingerprints import hash_path

__all__ = ["DiskStore"]

_TREE_GROWTH_BYTES = 1 << 15
_MAX_ALWAYS_VERIFIED_BYTES = 1 << 28
_SNAPSHOT_KEY = b"survey"


class DiskStore:
    default_capacity_fraction = 0.8

    def __init__(self, directory: Path, writable: bool) -> None:
        self.directory, self.writable = directory, writable
        self._data_path, self._opened_files_path = directory / "data.mdb", directory / "explained"
        self._snapshot_path, self._verified_path = directory / "survey", directory / "verified"
        self._data_path_string = str(self._data_path)
        self.file = Descriptor(os.open(os.devnull, os.O_RDWR))
        self._is_only_user = False
        if writable:
            self.file = Descriptor.open_lock_file(directory / "samples.lock")
            self.lease = Descriptor.open_lock_file(directory / "users.lock")
            self._is_only_user = locks.try_lock_exclusively(self.lease)
            locks.acquire_shared_lock(self.lease)
        self._lmdb: LmdbStore | None = None
        self._inode = 0

    def __str__(self) -> str:
        return str(self.directory.parent)

    def is_valid(self) -> bool:
        """Verify the tree, which LMDB uses unchecked. Skip that if another process may be writing it."""
        if not self._data_path.exists() or (self.writable and not self._is_only_user):
            return True
        status = self._data_path.stat()
        stat_signature = f"{status.st_size} {status.st_mtime_ns}".encode()
        with suppress(OSError):
            if (
                status.st_size > _MAX_ALWAYS_VERIFIED_BYTES
                and self._verified_path.read_bytes() == stat_signature
            ):
                return True
        if not has_valid_tree(self._data_path):
            return False
        with suppress(OSError):
            if self.writable:
                self._verified_path.write_bytes(stat_signature)
        return True

    def find(self, key: bytes) -> Record | None:
        """Return the record, whose arrays the caller owns, or None if it is missing or corrupt."""
        try:
            return store.find(key) if (store := self._get_current_store()) else None
        except BadRecordError:
            return None

    def write(self, key: bytes, chunks: Sequence[bytes | memoryview]) -> None:
        """Write the encoded record `chunks` under `key`. The caller holds the write lock on `file`."""
        store, encoded = (
            self._get_current_store() or LmdbStore(self._data_path, writable=True),
            {key: b"".join(chunks)},
        )
        try:
            store.write_encoded(encoded)
        except CorruptStoreError:
            # The list of opened files is kept, since it already has the files of this record.
            self._data_path.unlink(missing_ok=True)
            store.write_encoded(encoded)

    def record_opened_files(self, files: Sequence[bytes]) -> None:
        """Record that samples depend on `files`. Each sample's record detects changes to its own files."""
        if files and self.writable:
            with open(self._opened_files_path, "ab", buffering=0) as file:
                file.write(b"".join(hash_path(path).to_bytes(8, "little") for path in files))

    def read_opened_files(self) -> set[int]:
        data = self._opened_files_path.read_bytes() if self._opened_files_path.exists() else b""
        return set(np.frombuffer(data, "<u8", len(data) // 8).tolist())

    def read_snapshot(self) -> Record | None:
        try:
            return records.decode_record(_SNAPSHOT_KEY, memoryview(self._snapshot_path.read_bytes()))
        except (BadRecordError, FileNotFoundError):
            return None

    def save_snapshot(self, record: Record) -> None:
        temporary_path = self._snapshot_path.with_suffix(".new")
        temporary_path.write_bytes(records.encode_record(_SNAPSHOT_KEY, record))
        temporary_path.replace(self._snapshot_path)

    def clear(self) -> None:
        """Delete all records. Other processes detect the new inode and reopen the file."""
        if self.writable:
            with locks.lock_for_writing(self.file, required=False), suppress(OSError):
                self._lmdb = None
                for path in (self._data_path, Path(f"{self._data_path}-lock"), self._opened_files_path):
                    path.unlink(missing_ok=True)

    def sync(self) -> None:
        if store := self._get_current_store():
            store.sync()

    def count_entries(self) -> int:
        with suppress(BadRecordError):
            return store.count_entries() if (store := self._get_current_store()) else 0
        return 0

    def get_size(self) -> int:
        try:
            return os.stat(self._data_path_string).st_size
        except OSError:
            return 0

    def estimate_size_with(self, record_bytes: int) -> int:
        return self.get_size() + record_bytes + _TREE_GROWTH_BYTES

    def get_capacity(self) -> int:
        return self.get_size() + shutil.disk_usage(self.directory).free

    def _get_current_store(self) -> LmdbStore | None:
        """Return the store of the file that is now at the path, which `clear` may have replaced."""
        try:
            inode = os.stat(self._data_path_string).st_ino
        except OSError:
            self._lmdb = None
            return None
        if (store := self._lmdb) is None or inode != self._inode:
            # Another user or machine may be writing a file that is read-only for this process.
            store = LmdbStore(self._data_path, writable=True)
            self._lmdb, self._inode = store, inode
        return store
