"""Keeps background CUDA work from invalidating a CUDA graph that the training thread captures.

In torch's default capture mode, an allocation or an event query on any thread aborts the capture.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

__all__ = ["exclude_graph_capture", "ignore_captures_of_other_threads", "install_capture_lock"]

_THREAD_LOCAL_CAPTURE_MODE = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

_condition = threading.Condition()
_capturing_threads: dict[int, int] = {}
"""Maps the id of each graph that is being captured to the thread that began the capture."""


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def ignore_captures_of_other_threads() -> None:
    """Allow the calling thread to allocate and to query events while another thread captures a graph."""
    mode = ctypes.c_int(_THREAD_LOCAL_CAPTURE_MODE)
    # torch has no Python binding for this call.
    if status := _load_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode failed with CUDA error {status}")


@contextmanager
def exclude_graph_capture() -> Iterator[None]:
    """Wait until no other thread captures a graph, and delay new captures until the block ends.

    This is for work on threads whose capture mode fastload cannot set, such as DALI's. It has an effect
    only after `install_capture_lock`.
    """
    thread_id = threading.get_ident()
    with _condition:
        _condition.wait_for(lambda: set(_capturing_threads.values()) <= {thread_id})
        yield


@cache
def install_capture_lock(graph_class: Any = torch.cuda.CUDAGraph) -> None:
    """Wrap `capture_begin` and `capture_end` of `graph_class`, so that they respect `exclude_graph_capture`.

    torch's own capture hooks run after the capture has begun, which is too late.
    """
    graph_class.capture_begin = _wrap_capture_begin(graph_class.capture_begin)
    graph_class.capture_end = _wrap_capture_end(graph_class.capture_end)


def _wrap_capture_begin(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def capture_begin(graph: object, *args: object, **kwargs: object) -> None:
        with _condition:
            original(graph, *args, **kwargs)
            _capturing_threads[id(graph)] = threading.get_ident()

    return capture_begin


def _wrap_capture_end(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def capture_end(graph: object, *args: object, **kwargs: object) -> None:
        try:
            original(graph, *args, **kwargs)
        finally:
            with _condition:
                _capturing_threads.pop(id(graph), None)
                _condition.notify_all()

    return capture_end
