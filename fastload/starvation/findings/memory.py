"""Findings about memory pressure, leaks, and peaks that only look like leaks."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastload.starvation.findings.finding import Finding
from fastload.starvation.timeline import MemoryHistory, Timeline
from fastload.system.resources import format_bytes

__all__ = ["describe_pressure_after", "find_memory_problems"]


class _Counter(NamedTuple):
    min_increase: int
    min_increase_per_step: float
    describe: Callable[[int], str]


class _Increases(NamedTuple):
    descriptions: dict[str, str]
    """A clause for each counter that increased, by reading name."""
    first_step: int | None

    def __str__(self) -> str:
        return "; ".join(self.descriptions.values())


# The counters that indicate memory pressure, by reading name.
_PRESSURE_COUNTERS: dict[str, _Counter] = {
    "retries": _Counter(3, 0.001, "the GPU's allocator had to free its cache and retry {:,} times".format),
    "swap": _Counter(100_000_000, 0, lambda rise: f"{format_bytes(rise)} went to swap"),
    "major_faults": _Counter(10_000, 100, "{:,} page faults had to read the disk".format),
}
_MIN_SAMPLES, _MIN_GROWTH_BYTES, _MIN_GROWTH_FRACTION = 10, 100_000_000, 0.05
_MIN_PEAKS, _MIN_CORRELATION, _MIN_PEAK_GROWTH = 4, 0.9, 1.2
_LEAK_ADVICE = {
    "host": (
        "Host memory, with the workers',",
        "Look for losses or batches kept in a list, and for large Python containers in a dataset, which "
        "forked workers copy as they read.",
    ),
    "device": (
        "Device memory between steps",
        "Look for tensors kept across steps, such as a loss without .item().",
    ),
}


def find_memory_problems(timeline: Timeline) -> Iterator[Finding]:
    """Yield each kind of memory finding once, for the first rank that has it."""
    rules = (
        _find_pressure,
        lambda history: _find_growth(history, "host"),
        lambda history: _find_growth(history, "device"),
        _find_instance_peaks,
    )
    for rule in rules:
        if finding := next(filter(None, map(rule, timeline.memory)), None):
            yield finding


def describe_pressure_after(histories: Sequence[MemoryHistory], step: float) -> str | None:
    """Describe the counters that increase faster after `step`. Return None if no counter was recorded."""
    if not any(len(history.get_series(name)[0]) > 1 for history in histories for name in _PRESSURE_COUNTERS):
        return None
    return next(filter(None, (str(_find_increases(history, step)) for history in histories)), "")


def _find_increases(history: MemoryHistory, after_step: float = 0) -> _Increases:
    descriptions, start_steps = {}, []
    for name, counter in _PRESSURE_COUNTERS.items():
        steps, values = history.get_series(name)
        increases, after = np.maximum(np.diff(values), 0), steps[1:] > after_step
        # Require increases in several readings, because loading libraries and the first batches also reads
        # the disk.
        if np.count_nonzero(increases[after]) < 2:
            continue
        first = np.flatnonzero(after & (increases > increases[after].max() / 10))[0]
        rate = increases[first:].sum() / max(steps[-1] - steps[first], 1)
        earlier_rate = increases[~after].sum() / max(after_step - steps[0], 1)
        if increases[after].sum() >= counter.min_increase and rate >= max(
            counter.min_increase_per_step, 2 * earlier_rate
        ):
            descriptions[name] = counter.describe(int(increases[after].sum()))
            start_steps.append(int(steps[first]))
    return _Increases(descriptions, min(start_steps, default=None))


def _find_pressure(history: MemoryHistory) -> Finding | None:
    increases = _find_increases(history)
    if (step := increases.first_step) is None:
        return None
    advice = (
        "Try a smaller batch, or PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        if "retries" in increases.descriptions
        else "Use fewer workers or a smaller max_bytes, or get more memory. If mapped data is only being "
        "read for the first time, this ends with the first epoch."
    )
    return Finding(
        "memory_pressure",
        f"From about step {step:,}{_format_rank_suffix(history)}, {increases}.",
        advice,
        step,
        history.rank,
    )


def _find_growth(history: MemoryHistory, name: str) -> Finding | None:
    steps, values = history.get_series(name)
    if len(values) < _MIN_SAMPLES:
        return None
    # Skip the first fifth as warm-up. A leak raises the minimum of every later fifth.
    minimum_indices = np.array(
        [part[values[part].argmin()] for part in np.array_split(np.arange(len(values)), 5)[1:]]
    )
    increases, (before, after) = np.diff(values[minimum_indices]), values[minimum_indices[[0, -1]]]
    if (
        after - before < max(_MIN_GROWTH_BYTES, _MIN_GROWTH_FRACTION * before)
        or increases.min() < increases.mean() / 3
    ):
        return None
    first, last = steps[minimum_indices[[0, -1]]]
    subject, advice = _LEAK_ADVICE[name]
    evidence = (
        f"{subject} grew steadily from {format_bytes(before)} to {format_bytes(after)}"
        f"{_format_rank_suffix(history)} between steps {first:,.0f} and {last:,.0f}."
    )
    return Finding("memory_growth", evidence, advice, rank=history.rank)


def _find_instance_peaks(history: MemoryHistory) -> Finding | None:
    # The first steps allocate the optimiser's state, whatever their batches.
    peaks = [peak for peak in history.peaks if peak.step > 2]
    if len(peaks) < _MIN_PEAKS or _find_growth(history, "device"):
        return None
    _, instances, sizes = np.array(peaks, float).T
    if not instances.std() or sizes[-1] < _MIN_PEAK_GROWTH * sizes[0]:
        return None
    if np.corrcoef(instances, sizes)[0, 1] < _MIN_CORRELATION:
        return None
    first, last = peaks[0], peaks[-1]
    return Finding(
        "memory_peaks",
        f"Device memory{_format_rank_suffix(history)} peaks with the most crowded image so far, from "
        f"{format_bytes(first.bytes)} at {first.instances:,} instances to {format_bytes(last.bytes)} at "
        f"{last.instances:,}. It is not a leak.",
        "Match crowded images to anchors on the CPU (gpu_assign_thr in mmdet); `fastload profile` gives a "
        "threshold.",
        last.step,
        history.rank,
    )


def _format_rank_suffix(history: MemoryHistory) -> str:
    return "" if history.rank is None else f" on rank {history.rank}"
