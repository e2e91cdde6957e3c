"""The rank of this process in a torch.distributed job, and values that all ranks share."""

import itertools
import os
import sys
import uuid
from contextlib import suppress
from typing import Protocol

__all__ = ["broadcast_integer", "get_job_name", "get_rank_and_world_size"]

_broadcast_counter = itertools.count()


class _KeyValueStore(Protocol):
    def get(self, key: str, /) -> bytes: ...
    def compare_set(self, key: str, expected_value: str, new_value: str, /) -> bytes: ...


def get_rank_and_world_size() -> tuple[int, int] | None:
    """Return the rank and the world size, or None outside a process group."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def get_job_name() -> str:
    """Return a unique job id that all ranks share, or "" outside a process group. No collective runs."""
    if get_rank_and_world_size():
        with suppress(Exception):  # The store may have closed when rank 0 exited.
            return _get_store().compare_set(_make_key("job"), "", uuid.uuid4().hex).decode()
    return ""


def broadcast_integer(value: int) -> int:
    """Return rank 0's `value` on every rank. All ranks must call this, in the same order.

    The value goes through the process group's key-value store. An NCCL broadcast would run on the current
    CUDA device, which is device 0 on every rank of a program that never calls `torch.cuda.set_device`.
    """
    store, key = _get_store(), _make_key(f"broadcast/{next(_broadcast_counter)}")
    if sys.modules["torch.distributed"].get_rank() == 0:
        # `set` would be wrong: if the store outlived an earlier attempt of this job, other ranks may have
        # read the key.
        store.compare_set(key, "", str(value))
    return int(store.get(key))


def _get_store() -> _KeyValueStore:
    store: _KeyValueStore = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return store


def _make_key(name: str) -> str:
    return f"fastload/{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
