"""The directory of a CachedDataset, with a subdirectory for each version of the dataset's code and state."""

import getpass
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from fastload.core.errors import CacheError
from fastload.storage import locks
from fastload.storage.cache_directory import CacheDirectory
from fastload.storage.disk_store import DiskStore
from fastload.system.resources import get_network_file_system

__all__ = ["VersionDirectories", "VersionMetadata", "get_read_only_reason", "open_temporary_store"]

KIND = "samples"


class VersionMetadata(msgspec.Struct):
    classes: list[str]
    locations: list[str]
    length: int
    prebuilt: bool = False

    def supersedes(self, other: "VersionMetadata") -> bool:
        """Return whether `other` appears to be an earlier state of the same data, and not another split."""
        has_same_source = (self.classes, self.locations) == (other.classes, other.locations)
        shorter, longer = sorted((self.length, other.length))
        return has_same_source and longer <= 1.5 * shorter and (self.prebuilt or not other.prebuilt)


class VersionDirectories:
    def __init__(self, path: Path, classes: list[str]) -> None:
        """Raise CacheError if `path` contains anything other than a cache of one of `classes`."""
        self.path, self._cache_directory = path, CacheDirectory(path, KIND)
        self._cache_directory.check_has_no_other_content()
        self.read_only_reason = get_read_only_reason(path)
        stored_classes = {
            name for _, metadata in self._iterate_versions() if metadata for name in metadata.classes
        }
        if stored_classes and stored_classes.isdisjoint(classes):
            raise CacheError(
                f"{path} is the cache of {', '.join(sorted(stored_classes))}, not of {', '.join(classes)}; "
                "choose another path, or delete that one"
            )

    def create(self) -> None:
        self._cache_directory.create()

    def has_prebuilt(self) -> bool:
        return any(metadata and metadata.prebuilt for _, metadata in self._iterate_versions())

    @contextmanager
    def open(self, name: str, metadata: VersionMetadata) -> Iterator[DiskStore | None]:
        """Yield the store of version `name`, or None if it is missing and cannot be created.

        Unless the directory is read-only, the block holds a lock that excludes other processes' `open`.
        """
        directory = self.path / name
        with ExitStack() as stack:
            if not self.read_only_reason:
                try:
                    stack.enter_context(locks.lock_exclusively(self.path / "versions.lock"))
                except TimeoutError as error:
                    self.read_only_reason = f"{self.path} is locked ({error})"
            if self.read_only_reason:
                yield DiskStore(directory, writable=False) if directory.is_dir() else None
                return
            versions = dict(self._iterate_versions())
            if (
                not (stored_metadata := versions.get(directory))
                or metadata.prebuilt > stored_metadata.prebuilt
            ):
                for other_directory, other_metadata in versions.items():
                    if other_directory != directory and (
                        other_metadata is None or metadata.supersedes(other_metadata)
                    ):
                        _remove_if_unused(other_directory)
                directory.mkdir(exist_ok=True)
                (directory / "about.json").write_bytes(msgspec.json.encode(metadata))
            yield DiskStore(directory, writable=True)

    def _iterate_versions(self) -> Iterator[tuple[Path, VersionMetadata | None]]:
        for directory in self.path.glob("[0-9a-f]" * 32):
            try:
                yield (
                    directory,
                    msgspec.json.decode((directory / "about.json").read_bytes(), type=VersionMetadata),
                )
            except (OSError, ValueError, msgspec.DecodeError):
                yield directory, None


def open_temporary_store(name: str) -> DiskStore:
    """Open the disk fallback for a memfd. Its last user removes it, or the next user after a kill."""
    root = Path(tempfile.gettempdir(), f"fastload-{getpass.getuser()}")
    root.mkdir(0o700, exist_ok=True)
    if hasattr(os, "getuid") and root.lstat().st_uid != os.getuid():
        raise CacheError(f"{root} belongs to another user; set TMPDIR, or give CachedDataset a path")
    _remove_unused_stores(root)
    with locks.lock_exclusively(root / "versions.lock"):
        (root / name).mkdir(exist_ok=True)
        store = DiskStore(root / name, writable=True)
    weakref.finalize(store, _release_temporary_store, root, store.lease)
    return store


def _release_temporary_store(root: Path, lease: locks.Descriptor) -> None:
    lease.close()
    with suppress(OSError):
        _remove_unused_stores(root, wait=False)  # This may run inside a block that holds the lock.


def _remove_unused_stores(root: Path, wait: bool = True) -> None:
    with locks.lock_exclusively(root / "versions.lock", wait):
        for directory in filter(Path.is_dir, root.iterdir()):
            _remove_if_unused(directory)


def _remove_if_unused(directory: Path) -> None:
    with suppress(OSError):
        if locks.try_lock_exclusively(locks.Descriptor.open_lock_file(directory / "users.lock")):
            shutil.rmtree(directory)


def get_read_only_reason(path: Path) -> str | None:
    if file_system := get_network_file_system(path):
        return f"{path} is on a network file system ({file_system}), where LMDB cannot be written safely"
    existing_path = next(
        directory for directory in (path, *path.absolute().parents) if os.path.lexists(directory)
    )
    if not os.path.isdir(existing_path):
        return None  # The path is invalid, and creating the cache raises an error for it.
    if os.access(existing_path, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids):
        return None
    return (
        f"{path} is not writable"
        if existing_path == path
        else f"{path} cannot be created, since {existing_path} is not writable"
    )
