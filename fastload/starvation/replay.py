"""Checking a measured ratio by running the user's step on batches that are already loaded."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fastload.starvation.live.clocks import Clock

__all__ = ["Replay", "measure_replayed_step"]

BatchT = TypeVar("BatchT")

_ROUND_COUNT = 4
_MAX_RATIO_DIFFERENCE = 0.05


@dataclass(frozen=True)
class Replay:
    """The result of `StarvationDetector.replay`.

    Attributes:
        measured_ratio: The detector's steady input-bound ratio.
        replayed_ratio: The fraction of a steady step's time that preloaded batches save.
        speedup: The speed-up that a loader with no delay would give.
    """

    measured_ratio: float
    replayed_ratio: float
    speedup: float

    @property
    def confirms(self) -> bool:
        """Whether `measured_ratio` and `replayed_ratio` differ by at most 0.05."""
        return abs(self.measured_ratio - self.replayed_ratio) <= _MAX_RATIO_DIFFERENCE

    def __str__(self) -> str:
        if self.confirms:
            outcome = "The replay confirms the measurement."
        elif self.replayed_ratio > self.measured_ratio:
            outcome = "Loading also slows the step itself, as it does when they share cores."
        else:
            outcome = "These batches are slower than most, or `step` is not the training loop's step."
        return (
            f"With its batches ready, a step is {self.speedup:.2f}x as fast. Input costs "
            f"{self.replayed_ratio:.1%} of the time against the measured {self.measured_ratio:.1%}. {outcome}"
        )


def measure_replayed_step(step: Callable[[BatchT], object], batches: Sequence[BatchT], clock: Clock) -> float:
    round_seconds = []
    for _ in range(_ROUND_COUNT):
        copies = copy.deepcopy(batches)  # The step may edit its batch, or move it to the device.
        clock.wait_for_event(clock.record_event())
        start = time.perf_counter()
        for batch in copies:
            step(batch)
        clock.wait_for_event(clock.record_event())
        round_seconds.append(time.perf_counter() - start)
    return sorted(round_seconds[1:])[len(round_seconds[1:]) // 2] / len(batches)  # The first round warms up.
