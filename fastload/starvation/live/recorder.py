"""Collects one timer's steps for its report and for the trace."""

import copy
import time
from collections.abc import Sequence

import numpy as np

from fastload.starvation.columns import COLUMNS, CONTINUED
from fastload.starvation.live import writer_thread
from fastload.starvation.live.clocks import DeviceMemory
from fastload.starvation.pauses import STEP_COLUMNS, PauseFilter
from fastload.starvation.steps import StepReducer
from fastload.starvation.timeline import MemoryHistory, Peak, Timeline
from fastload.starvation.traces.format import Loader, Memory, NewPeak, Note
from fastload.starvation.traces.writer import TraceWriter

__all__ = ["Recorder"]

_ROW_LENGTH = 1 + len(COLUMNS)
_MAX_QUEUED_VALUES, _RECENT_STEPS = 1024 * _ROW_LENGTH, 100
_MIN_PEAK_GROWTH = 1.01
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS, _READINGS_PER_RUN = 0.2, 30, 200


class Recorder:
    """The loop only appends rows. They are processed in blocks, mostly on the writer thread."""

    def __init__(self, trace: TraceWriter | None) -> None:
        self.trace, self.is_closed = trace, False
        self.framework = ""
        self._values: list[float] = []  # The queued rows, concatenated.
        self._pause_filter, self._reducer, self._memory = PauseFilter(), StepReducer([0]), MemoryHistory()
        self._recent_steps = np.empty((0, len(STEP_COLUMNS)))
        self.device, self._notes = "cpu", list[str]()
        self._device_memory: DeviceMemory | None = None
        self._peak_bytes = self._steps_at_reading = 0
        self._start_time, self._next_reading_time = time.monotonic(), 0.0

    def register_loader(self, loader: Loader) -> None:
        self.framework = loader.framework
        if self.trace:
            self.trace.register_loader(loader)

    def add_row(self, row: Sequence[float]) -> None:
        """Queue `row`, which is the loader's id followed by the values of `COLUMNS`."""
        self._values.extend(row)
        value_count = len(self._values)
        if value_count <= _ROW_LENGTH:
            writer_thread.register_recorder(self)
        elif value_count >= _MAX_QUEUED_VALUES:
            self.process_rows()

    def add_device_memory(self, memory: DeviceMemory, instances: int, steps_ahead: int) -> None:
        self._device_memory = memory
        if memory.peak > _MIN_PEAK_GROWTH * self._peak_bytes:
            self._peak_bytes = memory.peak
            with writer_thread.get_lock():
                self.process_rows()
                self._memory.add_peak(Peak(self._reducer.steps + steps_ahead, instances, memory.peak))
                if self.trace:
                    self.trace.add(NewPeak(steps_ahead, instances, memory.peak))

    def add_note(self, text: str) -> None:
        self._notes.append(text)
        if self.trace:
            with writer_thread.get_lock():
                self.trace.add(Note(text))
            writer_thread.register_recorder(self)

    def process_rows(self) -> None:
        with writer_thread.get_lock():
            # The loop may append meanwhile, but always a whole row.
            if values := self._values[:]:
                del self._values[: len(values)]
                rows = np.fromiter(values, float, len(values)).reshape(-1, _ROW_LENGTH)
                if self.trace:
                    self.trace.add_steps(rows, self.device)
                steps = self._pause_filter.filter_rows(rows[:, 1:])
                self._recent_steps = np.vstack([self._recent_steps, steps[-_RECENT_STEPS:]])[-_RECENT_STEPS:]
                self._reducer.add(steps[None])

    def is_memory_reading_due(self) -> bool:
        return self._reducer.steps > self._steps_at_reading and time.monotonic() >= self._next_reading_time

    def add_memory(self, readings: dict[str, int]) -> None:
        if memory := self._device_memory:
            readings = {
                **readings,
                "device": memory.allocated,
                "peak": self._peak_bytes,
                "retries": memory.retries,
            }
        now = time.monotonic()
        interval = min((now - self._start_time) / _READINGS_PER_RUN, _MAX_INTERVAL_SECONDS)
        self._next_reading_time, self._steps_at_reading = (
            now + max(interval, _MIN_INTERVAL_SECONDS),
            self._reducer.steps,
        )
        with writer_thread.get_lock():
            self._memory.add(self._reducer.steps, readings)
            if self.trace:
                self.trace.add(Memory(readings))

    def close(self) -> None:
        self.is_closed = True

    def build_timeline(self) -> Timeline:
        with writer_thread.get_lock():
            self.process_rows()
            timeline = self._reducer.build_timeline(self.device)
            timeline.memory.append(copy.deepcopy(self._memory))
        timeline.notes += self._notes
        timeline.framework = self.framework
        return timeline

    def current(self) -> dict[str, float]:
        with writer_thread.get_lock():
            self.process_rows()
            parts = (self._reducer.start, self._reducer.restarts, self._reducer.steady)
            if not (seconds := sum(part.seconds for part in parts)):
                return {}
            recent = dict(zip(STEP_COLUMNS, self._recent_steps.T, strict=True))
            step_count = max(int(np.count_nonzero(recent["edge"].astype(int) & CONTINUED == 0)), 1)
            means = {name: float(values.sum() / step_count) for name, values in recent.items()}
            step_seconds = sum(means[name] for name in ("wait", "forward", "backward", "update", "sync"))
            return {
                "input_bound_ratio": sum(part.waiting for part in parts) / seconds,
                "recent_ratio": means["wait"] / step_seconds if step_seconds else 0.0,
                "step_seconds": step_seconds,
                "wait_seconds": means["wait"],
                "host_wait_seconds": means["host_wait"],
            }
