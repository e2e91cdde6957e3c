"""A run in a bounded number of rows, whether it was measured live or read from a trace or a log."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "Floats",
    "MemoryHistory",
    "Peak",
    "RankDelays",
    "RatioRange",
    "RunTimelines",
    "Timeline",
    "Totals",
    "sum_bins",
]

Floats = NDArray[np.float64]

_MAX_SAMPLES = 512


@dataclass
class Totals:
    """Durations in seconds, summed over `steps` steps. A step is the wait for a batch and the work on it."""

    steps: int = 0
    waiting: float = 0
    seconds: float = 0

    def add(self, steps: float, waiting: float, seconds: float) -> None:
        self.steps += int(steps)
        self.waiting += float(waiting)
        self.seconds += float(seconds)

    @property
    def ratio(self) -> float | None:
        """The fraction of `seconds` that was spent waiting, or None if `seconds` is 0."""
        return float(min(max(self.waiting / self.seconds, 0), 1)) if self.seconds > 0 else None


class RatioRange(NamedTuple):
    """The lowest and the highest input-bound ratio that the measurements allow."""

    low: float
    high: float


class Peak(NamedTuple):
    """A step that set a new maximum of device memory."""

    step: int
    instances: int
    """The largest instance count of any image in the step's batch."""
    bytes: int


class MemoryHistory:
    """One process's memory readings by name, subsampled evenly to at most `_MAX_SAMPLES`."""

    def __init__(self, rank: int | None = None) -> None:
        self.rank = rank
        self.peaks: list[Peak] = []
        self._samples: list[tuple[int, dict[str, int]]] = []
        self._reading_count, self._sampling_stride = 0, 1

    def add(self, step: int, readings: dict[str, int]) -> None:
        if self._reading_count and (self._reading_count - 1) % self._sampling_stride:
            # The last sample is off the stride, and was kept only because it was the latest.
            self._samples.pop()
        self._samples.append((step, readings))
        self._reading_count += 1
        if len(self._samples) > _MAX_SAMPLES:
            self._samples, self._sampling_stride = self._samples[::2], 2 * self._sampling_stride

    def add_peak(self, peak: Peak) -> None:
        self.peaks = [*self.peaks[1 - _MAX_SAMPLES :], peak]

    def get_series(self, name: str) -> tuple[Floats, Floats]:
        """Return the step numbers and the values of the readings called `name`."""
        points = [(step, readings[name]) for step, readings in self._samples if name in readings]
        steps, values = np.array(points, float).reshape(-1, 2).T
        return steps, values


class RankDelays(NamedTuple):
    """Seconds that each rank waited for input and delayed its peers, as (timeline rows, ranks) arrays."""

    ranks: list[int]
    waiting: Floats
    input_delay: Floats
    compute_delay: Floats


@dataclass
class Timeline:
    """The measurements of a run. Each array row holds sums over consecutive steady steps."""

    device: str
    last_step: Floats
    """The 1-based number of each row's last step."""
    steps: Floats
    seconds: Floats
    waiting: Floats | None
    """Seconds spent waiting for input, or None if the source does not record them."""
    phases: dict[str, Floats]
    """Seconds of work by phase name."""
    start: Totals
    """The first step of the run."""
    restarts: Totals
    """The first step of every later epoch."""
    host_wait_seconds: float = 0
    rank_delays: RankDelays | None = None
    memory: list[MemoryHistory] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_single_rank: bool = False
    """Whether the job may have other ranks, for which there is no data."""
    framework: str = ""
    discarded_seconds: dict[str, float] = field(default_factory=dict)
    """Time that evidence showed not to be training, by reason. The other fields exclude it."""
    uncertain_seconds: float = 0
    """Time that is counted as work, but may be validation or checkpoints."""
    unlogged_seconds: float = 0
    """Time that a log's clock shows but its windows do not. It may be waiting or work."""
    wait_rounding: float = 0
    """The largest error of a step's wait that a log's precision allows."""
    hidden_wait_reason: str = ""
    """Why the true wait may be higher by an unknown amount."""
    invalid_reason: str = ""
    """Why the ratio may be wrong in either direction."""

    def sum_steady_steps(self) -> Totals:
        waiting = 0 if self.waiting is None else self.waiting.sum()
        return Totals(int(self.steps.sum()), float(waiting), float(self.seconds.sum()))

    def sum_all_steps(self) -> Totals:
        total = self.sum_steady_steps()
        for part in (self.start, self.restarts):
            total.add(part.steps, part.waiting, part.seconds)
        return total

    def compute_ratio_range(self, totals: Totals) -> RatioRange:
        """Return the range of the ratio of `totals`, given the run's uncertain time and rounding."""
        rounding, seconds = self.wait_rounding * totals.steps, totals.seconds + self.unlogged_seconds
        low = Totals(0, totals.waiting - rounding, seconds).ratio
        high = Totals(
            0, totals.waiting + rounding + self.unlogged_seconds, seconds - self.uncertain_seconds
        ).ratio
        return RatioRange(low or 0.0, 1.0 if high is None else high)

    def add_uncertain_work(self, seconds: float) -> None:
        """Add `seconds` of work that may not be training to the last step."""
        self.uncertain_seconds += seconds
        if len(self.seconds):
            self.seconds[-1] += seconds
        else:
            self.start.seconds += seconds

    def slice_from(self, row: int) -> "Timeline":
        return replace(
            self,
            last_step=self.last_step[row:],
            steps=self.steps[row:],
            seconds=self.seconds[row:],
            waiting=None if self.waiting is None else self.waiting[row:],
            phases={name: seconds[row:] for name, seconds in self.phases.items()},
            rank_delays=None,
        )

    def get_step_parts(self) -> dict[str, Floats]:
        """Return the seconds of the input wait and of each phase of the work, by display name."""
        if self.waiting is None:
            return {}
        return {"input wait": self.waiting, **(self.phases or {"work": self.seconds - self.waiting})}


class RunTimelines(NamedTuple):
    training: Timeline
    validation: Timeline | None


def sum_bins(values: Floats, rows_per_bin: int) -> Floats:
    """Sum `values` in bins of `rows_per_bin` rows. The last bin also includes the remainder."""
    return np.add.reduceat(values, np.arange(0, max(len(values) - rows_per_bin, 0) + 1, rows_per_bin))
