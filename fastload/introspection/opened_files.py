"""Recording of the files and directories that a load reads, with their fingerprints before the read."""

import os
import pathlib
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from types import FrameType
from typing import Any, NamedTuple

from fastload.introspection.code import is_user_file
from fastload.introspection.replacements import Binding, Replacements
from fastload.system.fingerprints import NO_STAT_SIGNATURE, compute_stat_signature, digest_bytes, digest_file

__all__ = [
    "FileFingerprint",
    "OpenedFiles",
    "are_stat_signatures_unchanged",
    "fingerprint_file",
    "refresh_fingerprints",
]

_ABSENT_SIGNATURE = 1
_DIRECTORY_DIGEST_PREFIX = b"directory"
_MIN_HASHED_BYTES = 1 << 16
_MAX_HASHED_BYTES = 1 << 25
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_AUDIT_EVENTS = frozenset(("open", "os.listdir", "os.scandir"))
_SYSTEM_PATH_PREFIXES = (b"/proc/", b"/sys/", b"/dev/fd/")
# These functions raise no audit event, because they open files from C or only test for their existence.
_NATIVE_READERS = (
    ("os", "stat"),
    ("os", "lstat"),
    ("os", "access"),
    ("os", "readlink"),
    ("cv2", "imread"),
    ("cv2", "imreadmulti"),
    ("torchvision.io", "read_file"),
    ("torchvision.io.image", "read_file"),
    ("SimpleITK", "ReadImage"),
)
# The inputs of a load cannot be recorded after one of these calls. The keys are qualified names.
_UNTRACKED_CALLS = {
    "urandom": "seeds a generator from the system",
    "Random.seed": "seeds a generator from the system",
    "Thread.start": "starts a thread",
    "ThreadPoolExecutor.submit": "uses a thread pool",
}
_UNTRACKED_NAMES = (
    ("os", "urandom"),
    ("random", "_urandom"),
    ("random", "Random.seed"),
    ("threading", "Thread.start"),
    ("concurrent.futures.thread", "ThreadPoolExecutor.submit"),
)
_PATHLIB_BINDINGS: list[Binding] = []
if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 keeps its own reference to os.stat.
    vars(accessor)["stat"] = accessor.stat
    _PATHLIB_BINDINGS.append((vars(accessor), "stat", accessor.stat))


class FileFingerprint(NamedTuple):
    path: bytes
    """The path as the dataset passed it, so a relative path is resolved in the current working directory."""
    stat_signature: int
    digest: bytes
    """The digest of a file's content or of a directory's entry names.

    It is empty for a large file, which is validated only by `stat_signature`.
    """


def fingerprint_file(path: bytes) -> FileFingerprint:
    try:
        status = os.stat(path)
        stat_signature = compute_stat_signature(status)
        if stat.S_ISDIR(status.st_mode):
            return FileFingerprint(path, stat_signature, digest_bytes(b"/".join(sorted(os.listdir(path)))))
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_HASHED_BYTES:
            return FileFingerprint(path, stat_signature, b"")
        # The digest is cached, because many samples may share one file.
        return FileFingerprint(
            path,
            stat_signature,
            digest_file(path)
            if stat_signature == NO_STAT_SIGNATURE
            else _digest_file_cached(path, stat_signature),
        )
    except (OSError, ValueError):
        return FileFingerprint(path, _ABSENT_SIGNATURE, b"absent")


def are_stat_signatures_unchanged(fingerprints: Iterable[Sequence[Any]]) -> bool:
    """Return whether `stat` alone shows that all `fingerprints` are still valid."""
    for path, stat_signature, digest in fingerprints:
        try:
            status = os.stat(path)
            current_signature = (
                _get_directory_signature(status)
                if digest.startswith(_DIRECTORY_DIGEST_PREFIX)
                else compute_stat_signature(status)
            )
        except OSError:
            current_signature = _ABSENT_SIGNATURE
        if current_signature != stat_signature or stat_signature == NO_STAT_SIGNATURE:
            return False
    return True


def refresh_fingerprints(fingerprints: Iterable[Sequence[Any]]) -> list[FileFingerprint] | None:
    """Return `fingerprints` with current stat signatures, or None if the content of any file has changed."""
    refreshed = []
    for stored in map(FileFingerprint._make, fingerprints):
        refreshed.append(
            stored if are_stat_signatures_unchanged([stored]) else _recompute_fingerprint(stored)
        )
        if refreshed[-1] is not stored and (not stored.digest or refreshed[-1].digest != stored.digest):
            return None
    return refreshed


def _get_directory_signature(status: os.stat_result) -> int:
    """Return a signature that ignores the entries, for a directory whose existence alone was tested."""
    return status.st_ino + 2 if stat.S_ISDIR(status.st_mode) else NO_STAT_SIGNATURE


def _fingerprint_without_hashing(path: bytes) -> FileFingerprint:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return fingerprint_file(path)
    if stat.S_ISDIR(status.st_mode):
        target = digest_bytes(os.readlink(path)) if os.path.islink(path) else b""
        return FileFingerprint(path, _get_directory_signature(status), _DIRECTORY_DIGEST_PREFIX + target)
    return (
        fingerprint_file(path)
        if (stat_signature := compute_stat_signature(status)) == NO_STAT_SIGNATURE
        else FileFingerprint(path, stat_signature, b"")
    )


def _add_digest(fingerprint: FileFingerprint, max_bytes: int) -> FileFingerprint:
    """Return `fingerprint` with a digest, if the file is unmodified and has at most `max_bytes` bytes."""
    path, stat_signature, digest = fingerprint
    if digest or stat_signature == NO_STAT_SIGNATURE:
        return fingerprint
    with suppress(OSError):
        status = os.stat(path)
        if (
            stat.S_ISREG(status.st_mode)
            and status.st_size <= min(max_bytes, _MAX_HASHED_BYTES)
            and compute_stat_signature(status) == stat_signature
        ):
            digest = _digest_file_cached(path, stat_signature)
            if are_stat_signatures_unchanged([fingerprint]):
                return FileFingerprint(path, stat_signature, digest)
    return fingerprint


def _recompute_fingerprint(stored: FileFingerprint) -> FileFingerprint:
    is_hashed = stored.digest and not stored.digest.startswith(_DIRECTORY_DIGEST_PREFIX)
    return fingerprint_file(stored.path) if is_hashed else _fingerprint_without_hashing(stored.path)


@lru_cache(256)
def _digest_file_cached(path: bytes, stat_signature: int) -> bytes:
    return digest_file(path)


class OpenedFiles:
    """A context manager that records the files that the current thread opens.

    `aliases` are bindings that hold a native reader under another name, as after `from cv2 import imread`.
    """

    def __init__(self, aliases: Sequence[Binding] = ()) -> None:
        self.written: set[bytes] = set()
        self._fingerprints: dict[bytes, FileFingerprint] = {}
        self._aliases = aliases
        self.untracked_input: str | None = None
        """A description of the operation that makes the block's result unsafe to cache, or None."""

    @staticmethod
    def find_aliases(bindings: Iterable[Binding]) -> list[Binding]:
        return _reader_replacements.find_aliases(bindings)

    @property
    def paths(self) -> list[bytes]:
        """The paths that the block read, excluding the temporary files that it also wrote."""
        return [path for path in self._fingerprints if path not in self.written]

    @property
    def fingerprints(self) -> list[FileFingerprint]:
        return self.get_fingerprints(_MAX_HASHED_BYTES)

    def get_fingerprints(self, max_hashed_bytes: int) -> list[FileFingerprint]:
        """Return the fingerprints of `paths`, without digests for files larger than `max_hashed_bytes`.

        The limit keeps the cost of a miss proportional to the size of its result.
        """
        max_hashed_bytes = max(max_hashed_bytes, _MIN_HASHED_BYTES)
        return [_add_digest(self._fingerprints[path], max_hashed_bytes) for path in self.paths]

    def __enter__(self) -> "OpenedFiles":
        _install_audit_hook()
        _reader_replacements.install([*self._aliases, *_PATHLIB_BINDINGS])
        self._entry_frame: FrameType | None = sys._getframe(1)
        self._outer, _thread_state.recording = _thread_state.recording, self
        return self

    def __exit__(self, *_: object) -> None:
        _thread_state.recording, self._entry_frame = self._outer, None
        _reader_replacements.uninstall()
        if self._outer:
            self._outer._fingerprints = self._fingerprints | self._outer._fingerprints
            self._outer.written |= self.written

    def is_importing_library(self) -> bool:
        """Return whether the block is importing a library, whose top-level code reads no sample data."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._entry_frame:
            if frame.f_code.co_name == "<module>":
                return not is_user_file(frame.f_code.co_filename)
            frame = frame.f_back
        return False

    def record_access(self, file: object, flags: int = 0, is_listing: bool = False) -> None:
        if not isinstance(file, (str, bytes, os.PathLike)):
            return
        path = os.fsencode(file)
        if flags & _WRITE_FLAGS:
            self.written.add(path)
            if not flags & os.O_APPEND:  # A file that is opened for appending is assumed to be a log.
                self.untracked_input = f"writes {os.fsdecode(path)}"
        elif (
            (is_listing or path not in self._fingerprints)
            and not path.startswith(_SYSTEM_PATH_PREFIXES)
            and not path.endswith(b".py")
        ):
            # Recording is suspended, so that the reads for the fingerprint are not recorded.
            _thread_state.recording = None
            try:
                self._fingerprints[path] = (
                    fingerprint_file(path) if is_listing else _fingerprint_without_hashing(path)
                )
            finally:
                _thread_state.recording = self


class _ThreadState(threading.local):
    recording: OpenedFiles | None = None


def _record_and_call(
    reader: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    if (recording := _thread_state.recording) and recording.is_importing_library():
        recording = None
    if recording and (effect := _UNTRACKED_CALLS.get(getattr(reader, "__qualname__", ""))):
        if reader.__name__ != "seed" or (*args, kwargs.get("a"))[1] is None:
            recording.untracked_input = effect
    elif recording and kwargs.get("dir_fd") is None:
        file = args[0] if args else kwargs.get("filename", kwargs.get("path"))
        recording.record_access(file)
    return reader(*args, **kwargs)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDIT_EVENTS and (recording := _thread_state.recording):
        is_importing = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
        if not (is_importing or recording.is_importing_library()):
            path = os.curdir if args[0] is None else args[0]  # `os.listdir()` reports None.
            recording.record_access(path, args[2] if event == "open" else 0, is_listing=event != "open")


_thread_state, _reader_replacements = (
    _ThreadState(),
    Replacements((*_NATIVE_READERS, *_UNTRACKED_NAMES), _record_and_call),
)
