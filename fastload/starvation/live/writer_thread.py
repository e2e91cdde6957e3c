"""A background thread that writes traces and reads memory, so that slow I/O cannot block training."""

import logging
import os
import threading
from multiprocessing.util import Finalize
from typing import Protocol

from fastload.starvation.live.host_memory import read_host_memory
from fastload.starvation.traces.writer import TraceWriter
from fastload.system.time_budget import TimeBudget

__all__ = ["flush", "get_lock", "register_recorder"]

_INTERVAL_SECONDS, _FLUSH_TIMEOUT_SECONDS = 0.25, 2


class _Recorder(Protocol):
    """The part of a recorder that the writer thread uses."""

    trace: TraceWriter | None
    is_closed: bool

    def process_rows(self) -> None: ...

    def is_memory_reading_due(self) -> bool: ...

    def add_memory(self, readings: dict[str, int]) -> None: ...


class _WriterThread:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.recorders: set[_Recorder] = set()
        self.is_running = self.flushes_at_exit = False
        self.wake_event = threading.Event()
        self.flush_events: list[threading.Event] = []
        self._memory_reading_budget = TimeBudget(share=0.01, burst=0.6)

    def run(self) -> None:
        while True:
            self.wake_event.wait(_INTERVAL_SECONDS)
            self.wake_event.clear()
            with self.lock:
                recorders, flush_events, self.flush_events = list(self.recorders), self.flush_events, []
            for recorder in recorders:
                self._process_recorder(recorder)
            for event in flush_events:
                event.set()
            with self.lock:
                if not (self.recorders or self.flush_events):
                    self.is_running = False
                    return

    def _process_recorder(self, recorder: _Recorder) -> None:
        is_finished = recorder.is_closed
        try:
            recorder.process_rows()
            if recorder.trace:
                recorder.trace.write()
            if recorder.is_memory_reading_due() and self._memory_reading_budget.has_time_left():
                with self._memory_reading_budget:
                    recorder.add_memory(read_host_memory())
        except Exception as error:
            logging.getLogger("fastload").warning("fastload: recording failed: %r", error)
            is_finished = True
        if is_finished:
            self.recorders.discard(recorder)


def get_lock() -> threading.RLock:
    """Return the lock that guards all recorders and traces. It is never held during disk I/O."""
    return _writer_thread.lock


def register_recorder(recorder: _Recorder) -> None:
    thread = _writer_thread
    with thread.lock:
        thread.recorders.add(recorder)
        if not thread.is_running:
            threading.Thread(target=thread.run, name="fastload-trace-writer", daemon=True).start()
            thread.is_running = True
        if not thread.flushes_at_exit:
            Finalize(None, flush, exitpriority=0)  # Unlike atexit, this also runs in a forked rank.
            thread.flushes_at_exit = True


def flush() -> None:
    """Wait until all recorded steps are written, for at most `_FLUSH_TIMEOUT_SECONDS`."""
    thread, flushed = _writer_thread, threading.Event()
    with thread.lock:
        if not (thread.is_running and any(recorder.trace for recorder in list(thread.recorders))):
            return
        thread.flush_events.append(flushed)
    thread.wake_event.set()
    flushed.wait(_FLUSH_TIMEOUT_SECONDS)


def _reset_after_fork() -> None:
    global _writer_thread
    _writer_thread = _WriterThread()


_writer_thread = _WriterThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
