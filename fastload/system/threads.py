"""Joins the background threads of an iterator."""

import sys
import threading
import time
from collections.abc import Iterable

__all__ = ["join_with_timeout"]

_JOIN_TIMEOUT_SECONDS = 2


def join_with_timeout(threads: Iterable[threading.Thread]) -> None:
    """Wait at most `_JOIN_TIMEOUT_SECONDS` in total for `threads`, which have been signalled to stop.

    The garbage collector may close an iterator on any thread, even one that holds a lock which `threads`
    need, and a thread may be blocked in user code.
    """
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for thread in threads:
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(max(deadline - time.monotonic(), 0))
