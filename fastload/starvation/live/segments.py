"""The events that a timer collects for one iterator and for one row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastload.starvation.columns import CONTINUED, SPLIT
from fastload.starvation.live.clocks import HOST_CLOCK, Clock, DeviceSpec
from fastload.starvation.traces.format import Loader

__all__ = ["LoaderPass", "Segment"]

_MAX_SYNC_INTERVALS = 512


@dataclass(eq=False, slots=True)
class LoaderPass:
    """The state of one iterator over a loader."""

    loader: Loader
    device: DeviceSpec
    """None selects the device that the program uses at the first fetch."""
    extra_wait: float = 0
    """Seconds to add to the next step's wait, such as the creation of the iterator."""
    clock: Clock = HOST_CLOCK
    batch_count: int = 0
    has_ended: bool = False
    end_time: float = math.inf
    """The host time at which the iterator was exhausted or released."""
    has_stored_batch: bool = False
    """Whether a step returned at once, so that its batch may be processed after the pass has ended."""
    has_inference_step: bool = False
    """Whether a step computed without a backward pass."""


@dataclass(slots=True)
class _SyncInterval:
    start: object
    is_in_backward: bool
    update_start: object
    """The segment's `update_start` when the interval began."""
    end: object = None


@dataclass(eq=False, slots=True)
class Segment:
    """An interval with at most one fetch and one backward pass, which becomes one row.

    The fields from `request` to `end` are events of `clock`, in order. None means not recorded.
    """

    loader_pass: LoaderPass
    clock: Clock
    record_event: Callable[[], object]
    """Returns an event inside the step, or None if none can be recorded. It never raises."""
    start_time: float
    """The host time of `ready`."""
    request: Any
    ready: Any
    backward_start: Any = None
    backward_end: Any = None
    update_start: Any = None
    """The end of the optimizer step, or `backward_end` if there has been none."""
    end: object = None
    edge: int = 0
    host_wait: float = 0
    extra_wait: float = 0
    outside_seconds: float = 0
    instances: int = 0
    sync_intervals: tuple[_SyncInterval, ...] = ()
    is_after_pass: bool = False
    """Whether the segment began at the end of a pass, and no backward pass has shown it to be training."""
    fast_path_pass: LoaderPass | None = None
    """`loader_pass` while the segment is on the host clock, with no flag, extra wait or sync interval."""

    def start_sync(self) -> bool:
        """Return whether an interval was opened, in which case the caller must call `end_sync`."""
        intervals = self.sync_intervals
        if len(intervals) >= _MAX_SYNC_INTERVALS or (intervals and intervals[-1].end is None):
            return False
        if (event := self.record_event()) is None:
            return False
        is_in_backward = self.backward_start is not None and self.backward_end is None
        self.sync_intervals = (*intervals, _SyncInterval(event, is_in_backward, self.update_start))
        self.fast_path_pass = None
        return True

    def end_sync(self) -> None:
        if self.sync_intervals and (interval := self.sync_intervals[-1]).end is None:
            event = self.record_event()
            interval.end = interval.start if event is None else event

    def split(self) -> "Segment":
        """End this segment at `update_start`, and return the segment that continues from there."""
        start, intervals = self.update_start, self.sync_intervals
        remainder = Segment(self.loader_pass, self.clock, self.record_event, self.start_time, start, start)
        remainder.edge, self.end = CONTINUED | SPLIT, start
        self.sync_intervals = tuple(interval for interval in intervals if interval.update_start is not start)
        remainder.sync_intervals = intervals[len(self.sync_intervals) :]
        for interval in remainder.sync_intervals:
            interval.update_start = None
        return remainder

    def build_row(self) -> list[float]:
        """Return the loader's id followed by the values of `COLUMNS`. `end` must be complete."""
        get_seconds = self.clock.get_elapsed_seconds
        backward = optimizer = update = sync = 0.0
        if self.backward_end is not None and self.backward_start is not None:
            forward = get_seconds(self.ready, self.backward_start)
            backward = get_seconds(self.backward_start, self.backward_end)
            optimizer = get_seconds(self.backward_end, self.update_start)
            update = get_seconds(self.update_start, self.end)
        elif self.edge & SPLIT:  # No further backward pass followed the split.
            forward, update = 0.0, get_seconds(self.ready, self.end)
        else:
            forward = get_seconds(self.ready, self.end)
        for interval in self.sync_intervals:
            seconds = 0 if interval.end is None else get_seconds(interval.start, interval.end)
            sync += seconds
            if interval.is_in_backward:
                backward -= seconds
            elif interval.update_start is None and forward:
                forward -= seconds
            elif interval.update_start is self.update_start:
                update -= seconds
            else:
                optimizer -= seconds
        outside = min(self.outside_seconds, forward)
        waits = get_seconds(self.request, self.ready) + self.extra_wait, self.host_wait + self.extra_wait
        loader_id = self.loader_pass.loader.id
        return [loader_id, self.edge, *waits, forward - outside, backward, update, sync, optimizer, outside]
