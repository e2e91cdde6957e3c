"""Snapshots of the files that a dataset refers to, which it may read or test for without being recorded."""

import os
import re
import time
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
import xxhash

from fastload.introspection.opened_files import fingerprint_file
from fastload.storage.records import Record
from fastload.system.fingerprints import NO_STAT_SIGNATURE, compute_stat_signature, digest_bytes

__all__ = ["DirectorySnapshot", "ReferencedPaths", "digest_watched_paths"]

_BARE_SUFFIX = re.compile(rb"\w{2,5}")
_IGNORED_SUFFIXES = {b"log", b"py", b"pyc", b"ipynb"}
_NON_DATA_DIRECTORY_MARKERS = {b"fastload.json", b"pyvenv.cfg", b"conda-meta"}
_ABSENT_SIGNATURE = 1
_MAX_DISTINCT_PATHS = 8
_MAX_LISTED_FILES = 2_000_000
_MAX_HASHED_FILES, _MAX_HASHED_BYTES = 200, 1 << 26


@dataclass
class ReferencedPaths:
    """The paths and file suffixes that occur in the strings of a dataset's state and code."""

    files: set[bytes] = field(default_factory=set)
    trees: set[bytes] = field(default_factory=set)
    directories: set[bytes] = field(default_factory=set)
    """The directories that are listed without their subdirectories, unlike `trees`."""
    suffixes: set[bytes] = field(default_factory=set)
    opened: set[bytes] = field(default_factory=set)
    written: set[bytes] = field(default_factory=set)

    def add(self, texts: Iterable[str], opened: Iterable[bytes], written: Iterable[bytes]) -> None:
        self.written.update(map(os.path.abspath, written))
        names = {os.fsencode(text) for text in texts if 0 < len(text) < 1024 and text.isprintable()}
        files, opened = set(), set(opened)
        self.opened |= opened
        for name in names | opened:
            self.suffixes.add(_get_suffix(name) or (name.lower() if _BARE_SUFFIX.fullmatch(name) else b"?"))
            path = os.path.abspath(os.path.expanduser(name))
            if os.path.isfile(path):
                files.add(path)
                self.suffixes.add(_get_suffix(path))
            elif os.path.isdir(path):
                self.trees.add(path)
                if name in opened:  # Some of its files may be referred to only through its listing.
                    self.suffixes.update(map(_get_suffix, os.listdir(path)))
            # The name is a pattern, or the path of a file that does not exist yet.
            elif b"/" in name.strip(b"/"):
                self.directories.add(os.path.dirname(re.split(rb"[*{%]", path)[0]))
        self.files |= files - self.written
        self.directories.update(os.path.dirname(os.path.abspath(path)) for path in opened)
        # Only a sample of a long list of paths is known, so watch the directories that contain the other
        # items.
        parents = set(map(os.path.dirname, files)) if len(files) > _MAX_DISTINCT_PATHS else set()
        if len(parents) <= _MAX_DISTINCT_PATHS:
            self.directories |= parents
        else:
            while len(parents) > _MAX_DISTINCT_PATHS:
                parents = set(map(os.path.dirname, parents))
            self.trees |= parents
        self.trees = {tree for tree in self.trees if tree.strip(b"/") and not _is_system_directory(tree)}

    def list_locations(self) -> list[str]:
        tree_prefixes = tuple(os.path.join(tree, b"") for tree in self.trees)
        return sorted(
            os.fsdecode(location)
            for location in self.trees | self.directories
            if not location.startswith(tree_prefixes)
        )

    @cached_property
    def listing(self) -> list[bytes]:
        suffixes = self.suffixes - _IGNORED_SUFFIXES
        paths = islice(_iterate_files(self.trees, self.directories), _MAX_LISTED_FILES)
        return sorted(
            {*self.files, *(path for path in paths if _get_suffix(path) in suffixes)} - self.written
        )

    def find_change_since(self, nanoseconds: int) -> bool:
        for path in self.listing:
            with suppress(OSError):
                if os.stat(path).st_ctime_ns >= nanoseconds:
                    return True
        return False


class DirectorySnapshot:
    """The stat signatures of `referenced_paths`, except the files that individual records already track."""

    def __init__(self, referenced_paths: ReferencedPaths, tracked_path_hashes: Container[int]) -> None:
        hashed_paths = ((xxhash.xxh3_64_intdigest(path), path) for path in referenced_paths.listing)
        self._paths = {key: path for key, path in hashed_paths if key not in tracked_path_hashes}
        self._tracked_path_hashes, self._opened = tracked_path_hashes, sorted(referenced_paths.opened)
        self._signatures = dict(
            zip(self._paths, _wait_for_signatures(list(self._paths.values())), strict=True)
        )

    @staticmethod
    def get_opened_paths(stored_snapshot: Record) -> list[bytes]:
        return list(stored_snapshot.fields["opened"])

    def find_first_change(self, stored_snapshot: Record) -> str | None:
        path_hashes, signatures = stored_snapshot.arrays
        stored_signatures = dict(zip(path_hashes.tolist(), signatures.tolist(), strict=True))
        for key, signature in self._signatures.items():
            if stored_signatures.pop(key, None) != signature or signature == NO_STAT_SIGNATURE:
                stored_digest = stored_snapshot.fields["digests"].get(key)
                if not stored_digest or stored_digest != fingerprint_file(self._paths[key]).digest:
                    return os.fsdecode(self._paths[key])
        return (
            None
            if all(key in self._tracked_path_hashes for key in stored_signatures)
            else "a file that no longer exists"
        )

    def to_record(self) -> Record:
        """Return the stored form of the snapshot.

        Files with the rarest suffixes also get a digest, because annotation files are often rewritten
        unchanged.
        """
        suffix_counts = Counter(map(_get_suffix, self._paths.values()))
        digests, remaining_bytes = {}, _MAX_HASHED_BYTES
        for key in sorted(self._paths, key=lambda key: suffix_counts[_get_suffix(self._paths[key])])[
            :_MAX_HASHED_FILES
        ]:
            with suppress(OSError):
                if (size := os.path.getsize(self._paths[key])) <= remaining_bytes:
                    remaining_bytes -= size
                    if (fingerprint := fingerprint_file(self._paths[key])).stat_signature == self._signatures[
                        key
                    ]:
                        digests[key] = fingerprint.digest
        arrays = [
            np.array(list(numbers), np.uint64) for numbers in (self._signatures, self._signatures.values())
        ]
        return Record({"digests": digests, "opened": self._opened}, arrays)


def digest_watched_paths(paths: Iterable[str]) -> bytes:
    """Return a digest of the files in `paths`, and of all files below the directories in `paths`."""
    parts = []
    for path in map(os.fsencode, paths):
        if not os.path.exists(path):
            raise FileNotFoundError(f"watch names {os.fsdecode(path)}, which does not exist")
        files = sorted(_iterate_files([path], [])) if os.path.isdir(path) else [path]
        contents = (
            [fingerprint_file(file).digest for file in files] if len(files) <= _MAX_HASHED_FILES else [b""]
        )
        parts.append((files, contents if all(contents) else _wait_for_signatures(files)))
    return digest_bytes(repr(parts).encode())


def _iterate_files(trees: Iterable[bytes], directories: Iterable[bytes]) -> Iterator[bytes]:
    pending = deque(
        [
            *((tree, True) for tree in sorted(trees)),
            *((directory, False) for directory in sorted(directories)),
        ]
    )
    visited = set()  # Symbolic links can form cycles.
    while pending:
        directory, recursive = pending.popleft()
        with suppress(OSError):
            status = os.stat(directory)
            if (identity := (status.st_dev, status.st_ino, recursive)) in visited:
                continue
            visited.add(identity)
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
            if _NON_DATA_DIRECTORY_MARKERS.isdisjoint(entry.name for entry in entries):
                visible = [entry for entry in entries if not entry.name.startswith((b".", b"__pycache__"))]
                pending += [(entry.path, True) for entry in visible if recursive and entry.is_dir()]
                yield from (entry.path for entry in visible if not entry.is_dir())


def _wait_for_signatures(paths: list[bytes]) -> list[int]:
    """Return the stat signatures of `paths`, waiting for files that were written too recently to have one."""
    signatures = list(map(_read_signature, paths))
    for delay_seconds in (0.03, 2):
        if NO_STAT_SIGNATURE in signatures:
            time.sleep(delay_seconds)
            signatures = [
                signature or _read_signature(path) for path, signature in zip(paths, signatures, strict=True)
            ]
    return signatures


def _read_signature(path: bytes) -> int:
    try:
        return compute_stat_signature(os.stat(path))
    except OSError:
        return _ABSENT_SIGNATURE


def _get_suffix(name: bytes) -> bytes:
    _, dot, suffix = name.rpartition(b".")
    return suffix.lower() if dot and len(suffix) <= 12 and b"/" not in suffix else b""


def _is_system_directory(directory: bytes) -> bool:
    return directory == b"/dev" or (directory + b"/").startswith((b"/proc/", b"/sys/"))
