"""Records in an anonymous file (memfd) that any process of the same user can find by name.

A memfd is not in /dev/shm, so Docker's limit on that does not apply, and the kernel frees it when the last
descriptor closes. It is accessed with system calls and never mapped, so it cannot cause a bus error.
"""

import errno
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import xxhash

from fastload.core.errors import CacheError
from fastload.storage import records
from fastload.storage.locks import Descriptor, lock_for_writing
from fastload.storage.records import BadRecordError, Record
from fastload.system.memfd import create_memory_file
from fastload.system.resources import get_available_memory, get_usable_memory

__all__ = ["MemoryStore"]

_HEADER = struct.Struct("<QQQ")
_SLOT = struct.Struct("<QQQ")  # hash of the key, offset, length
_MAX_PROBES = 64
_MAX_CHUNKS_PER_WRITE = 1024
_NAME_LOCK_TIMEOUT_SECONDS = 10


class _Header(NamedTuple):
    record_bytes: int
    entry_count: int
    first_write_time_ns: int


class _Slot(NamedTuple):
    slot_offset: int | None
    """The offset of the key's slot or of the first free one, or None if probing found neither."""
    key_hash: int
    record_offset: int
    record_bytes: int


class MemoryStore:
    """A sparse file with a header, a hash table of `slot_count` slots, and the records."""

    default_capacity_fraction = 0.5
    writable = True

    def __init__(self, name: str, slot_count: int) -> None:
        self._slot_count, self._records_offset = slot_count, _HEADER.size + slot_count * _SLOT.size
        self.file = _open_memory_file(f"fastload-{name}-{slot_count}")

    def __str__(self) -> str:
        return "the cache in memory"

    @staticmethod
    def is_supported() -> bool:
        try:
            file = Descriptor(create_memory_file("fastload"))
            Descriptor(os.open(f"/proc/self/fd/{file.number}", os.O_RDWR))
        except OSError:
            return False
        return True

    def find(self, key: bytes) -> Record | None:
        """Return the record, whose arrays the caller owns, or None if it is missing or corrupt."""
        slot = self._find_slot(key)
        if not slot.record_bytes:
            return None
        try:
            return records.read_record(key, self.file.number, slot.record_offset, slot.record_bytes)
        except (BadRecordError, MemoryError, OSError, OverflowError, ValueError):
            return None

    def write(self, key: bytes, chunks: Sequence[bytes | memoryview]) -> None:
        """Write a record under the caller's write lock on `file`. A kill leaves it complete or missing."""
        header, slot, length = self._read_header(), self._find_slot(key), sum(map(len, chunks))
        if slot.slot_offset is None:
            raise CacheError(
                f"memory store has no free slot after {_MAX_PROBES} probes (slot_count={self._slot_count})"
            )
        offset, total_bytes = slot.record_offset, header.record_bytes
        if length > slot.record_bytes:
            offset, total_bytes = self._records_offset + total_bytes, total_bytes + length
        entry_count = header.entry_count + (not slot.record_bytes)
        self._write_chunks(chunks if len(chunks) <= _MAX_CHUNKS_PER_WRITE else [b"".join(chunks)], offset)
        self._write_chunks(
            [_HEADER.pack(total_bytes, entry_count, header.first_write_time_ns or time.time_ns())], 0
        )
        self._write_chunks([_SLOT.pack(slot.key_hash, offset, length)], slot.slot_offset)

    def record_opened_files(self, files: Sequence[bytes]) -> None:
        """Do nothing: only a persistent store needs to know which files the samples depend on."""

    def clear(self) -> None:
        with lock_for_writing(self.file, required=False):
            os.ftruncate(self.file.number, 0)

    def count_entries(self) -> int:
        return self._read_header().entry_count

    def get_size(self) -> int:
        return self._read_header().record_bytes

    def estimate_size_with(self, record_bytes: int) -> int:
        return self.get_size() + record_bytes

    def get_capacity(self) -> int:
        return min(get_usable_memory(), self.get_size() + get_available_memory())

    def get_first_write_time(self) -> int:
        """Return the time in nanoseconds since the Unix epoch, or 0 if the store is empty."""
        return self._read_header().first_write_time_ns

    def _read_header(self) -> _Header:
        return _Header._make(_HEADER.unpack(self._read_bytes(_HEADER.size, 0)))

    def _find_slot(self, key: bytes) -> _Slot:
        key_hash = xxhash.xxh3_64_intdigest(key)
        for probe in range(_MAX_PROBES):
            slot_offset = _HEADER.size + (key_hash + probe) % self._slot_count * _SLOT.size
            stored_hash, offset, length = _SLOT.unpack(self._read_bytes(_SLOT.size, slot_offset))
            if stored_hash == key_hash or not length:
                return _Slot(slot_offset, key_hash, offset, length)
        return _Slot(None, key_hash, 0, 0)

    def _read_bytes(self, length: int, offset: int) -> bytes:
        return os.pread(self.file.number, length, offset).ljust(length, b"\0")

    def _write_chunks(self, chunks: Sequence[bytes | memoryview], offset: int) -> None:
        expected_bytes = sum(map(len, chunks))
        if (written_bytes := os.pwritev(self.file.number, chunks, offset)) != expected_bytes:
            raise CacheError(f"pwritev wrote only {written_bytes} of {expected_bytes} bytes")


def _open_memory_file(name: str) -> Descriptor:
    link = f"/memfd:{name} (deleted)"
    with _lock_name(name):
        pids = (entry for entry in os.listdir("/proc") if entry.isdigit())
        for pid in (str(os.getppid()), *pids):
            with suppress(OSError):  # The process has exited, or access to it is denied.
                if os.stat(f"/proc/{pid}").st_uid == os.getuid() and (
                    file := _open_file_of_process(pid, link)
                ):
                    return file
        return Descriptor(create_memory_file(name))


def _open_file_of_process(pid: str, link: str) -> Descriptor | None:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.readlink(path := f"/proc/{pid}/fd/{number}") == link:
                file = Descriptor(os.open(path, os.O_RDWR))
                # The process may have closed the descriptor and reused its number since `readlink`.
                if os.readlink(f"/proc/self/fd/{file.number}") == link:
                    return file
    return None


@contextmanager
def _lock_name(name: str) -> Iterator[None]:
    """Lock `name` by binding an abstract socket, which leaves no file. Nothing listens on the socket."""
    deadline = time.monotonic() + _NAME_LOCK_TIMEOUT_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:  # Without the lock, the worst case is a second copy.
            try:
                lock.bind(f"\0{name}-{os.getuid()}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break
                time.sleep(0.005)
        yield
