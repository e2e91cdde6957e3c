"""Detects changes to source files.

The content digest decides whether a file has changed. A stat signature only avoids reading an unmodified
file.
"""

import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastload.system.directory_listing import list_directory

__all__ = [
    "NO_STAT_SIGNATURE",
    "Fingerprint",
    "WatchedFiles",
    "compute_stat_signature",
    "digest_bytes",
    "digest_file",
    "hash_path",
    "list_with_fingerprint",
    "read_with_fingerprint",
]

NO_STAT_SIGNATURE = 0
_SECOND_NS = 10**9
_LISTING_SIZE = -1  # This size marks the fingerprint of a directory listing.


class Fingerprint(NamedTuple):
    size: int
    stat_signature: int
    digest: bytes


def digest_bytes(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


def hash_path(path: bytes) -> int:
    return xxhash.xxh3_64_intdigest(os.path.abspath(path))


def digest_file(path: bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return digest_bytes(file.readall())


def read_with_fingerprint(path: str | Path) -> tuple[bytes, Fingerprint]:
    with open(path, "rb") as file:
        # The signature is taken first, so that an edit during the read invalidates it.
        stat_signature = compute_stat_signature(os.fstat(file.fileno()))
        data = file.read()
    return data, Fingerprint(len(data), stat_signature, digest_bytes(data))


def list_with_fingerprint(directory: str | Path, kind: str) -> tuple[list[str], Fingerprint]:
    """Return the names and the fingerprint of a listing, which is watched under the name `directory/kind`."""
    stat_signature = (
        compute_stat_signature(os.stat(directory)) if os.path.isdir(directory) else NO_STAT_SIGNATURE
    )
    names = list_directory(directory, kind)
    return names, Fingerprint(_LISTING_SIZE, stat_signature, digest_bytes(b"/".join(map(os.fsencode, names))))


class WatchedFiles:
    """The recorded fingerprints of files and listings under `directory`. A missing file counts as unchanged.

    They are held in arrays, since reference counting would copy Python objects into every forked worker.
    """

    def __init__(self, directory: str, arrays: Sequence[NDArray[Any]]) -> None:
        self._prefix = os.fsencode(os.path.join(directory, ""))
        self._names, self._sizes, self._stat_signatures, self._digests = arrays

    @staticmethod
    def to_arrays(names: Sequence[str], fingerprints: Sequence[Fingerprint]) -> list[NDArray[np.generic]]:
        sizes, stat_signatures, digests = zip(*fingerprints, strict=True)
        return [
            np.array([os.fsencode(name) for name in names]),
            np.array(sizes, np.int64),
            np.array(stat_signatures, np.uint64),
            np.frombuffer(b"".join(digests), np.uint8).reshape(len(names), -1),
        ]

    def __len__(self) -> int:
        return len(self._names)

    def get_path(self, index: int) -> str:
        """Return the path of the file at `index`, or the directory if the entry is a listing."""
        return os.fsdecode(self._get_encoded_path(index))

    @property
    def directory(self) -> Path:
        return Path(os.fsdecode(self._prefix))

    def get_name(self, index: int) -> str:
        return os.fsdecode(self._names.item(index))

    def get_digest(self, index: int) -> bytes:
        return bytes(self._digests[index].data)

    def has_same_stat_signature(self, index: int) -> bool:
        """Return whether the file exists and its stat signature is unchanged."""
        status = self._stat_entry(index)
        return status is not None and self._has_stat_signature(index, compute_stat_signature(status))

    def has_changed(self, index: int) -> bool:
        status = self._stat_entry(index)
        return status is not None and self._has_different_content(index, status)

    def find_changed(self, max_reads: float = math.inf) -> Iterator[int]:
        """Yield the indices of changed entries, reading at most `max_reads` that `stat` cannot decide."""
        for index in range(len(self) if os.path.isdir(self._prefix) else 0):
            status = self._stat_entry(index)
            if status is None or self._has_stat_signature(index, compute_stat_signature(status)):
                continue
            max_reads -= 1
            if (max_reads >= 0 or status.st_size != self._sizes[index]) and self._has_different_content(
                index, status
            ):
                yield index

    def _has_different_content(self, index: int, status: os.stat_result) -> bool:
        if self._has_stat_signature(index, compute_stat_signature(status)):
            return False
        if self._sizes[index] not in (status.st_size, _LISTING_SIZE):
            return True
        try:
            if self._sizes[index] == _LISTING_SIZE:
                names, fingerprint = list_with_fingerprint(
                    self.get_path(index), os.path.basename(self.get_name(index))
                )
                if not names:  # An empty directory counts as missing.
                    return False
            else:
                fingerprint = read_with_fingerprint(self.get_path(index))[1]
        except OSError:
            return True  # The stat signature differs, and the content cannot be compared.
        if fingerprint.digest != self.get_digest(index):
            return True
        self._stat_signatures[index] = fingerprint.stat_signature
        return False

    def _has_stat_signature(self, index: int, stat_signature: int) -> bool:
        return stat_signature != NO_STAT_SIGNATURE and stat_signature == self._stat_signatures.item(index)

    def _get_encoded_path(self, index: int) -> bytes:
        name: bytes = self._names.item(index)
        name = os.path.dirname(name) if self._sizes.item(index) == _LISTING_SIZE else name
        return name if os.path.isabs(name) else self._prefix + name

    def _stat_entry(self, index: int) -> os.stat_result | None:
        try:
            return os.stat(self._get_encoded_path(index))
        except OSError:
            return None


def compute_stat_signature(status: os.stat_result) -> int:
    # A file written within the last tick of its file system's clock could change again unnoticed.
    resolution_ns = _SECOND_NS // 50 if status.st_ctime_ns % (_SECOND_NS // 100) else 2 * _SECOND_NS
    now = time.time_ns()
    if abs(now - status.st_ctime_ns) < resolution_ns or abs(now - status.st_mtime_ns) < resolution_ns:
        return NO_STAT_SIGNATURE
    # ctime detects an edit that restores mtime, and the inode detects a replaced file.
    parts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return xxhash.xxh3_64_intdigest(b"%d %d %d %d" % parts)
