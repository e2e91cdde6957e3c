"""The LMDB environments through which this process writes.

py-lmdb allows one environment per file in a process, and counts one that was inherited through a fork. Stores
therefore share environments by device and inode, and a fork waits for the current write and closes them all.
"""

import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb

__all__ = ["open_environment", "write_lock"]

_MAP_HEADROOM_BYTES = 1 << 27  # Address space for later writes, before the file must be mapped again.
# lib_version keeps the user's environment variables from changing the file format.
_OPEN_KWARGS: dict[str, Any] = {"subdir": False, "lock": False, "sync": False, "lib_version": 0}

write_lock = threading.Lock()
"""A thread holds this lock from `open_environment` until the end of its transaction."""
_environments: "weakref.WeakValueDictionary[tuple[int, int], lmdb.Environment]" = (
    weakref.WeakValueDictionary()
)


def open_environment(path: Path, status: os.stat_result, growth_bytes: int) -> lmdb.Environment:
    """Return an environment for `path` whose map has room for `growth_bytes` more bytes.

    The caller holds `write_lock` and the file lock, under which it has read `status`. The environment stays
    open until its last reference is dropped, its map becomes too small, or the process forks.
    """
    file_id, required_size = (status.st_dev, status.st_ino), status.st_size + growth_bytes
    if (environment := _environments.get(file_id)) is not None:
        if status.st_size and environment.info()["map_size"] >= required_size:
            return environment
        _environments.pop(file_id).close()
    environment = lmdb.open(str(path), map_size=required_size + _MAP_HEADROOM_BYTES, **_OPEN_KWARGS)
    _environments[file_id] = environment
    return environment


def _prepare_for_fork() -> None:
    write_lock.acquire()
    while _environments:
        with suppress(KeyError):
            _environments.popitem()[1].close()


os.register_at_fork(
    before=_prepare_for_fork, after_in_parent=write_lock.release, after_in_child=write_lock.release
)
