"""Findings about step times that increase or vary."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastload.starvation.findings.finding import Finding, format_duration
from fastload.starvation.findings.memory import describe_pressure_after
from fastload.starvation.timeline import Floats, Timeline, sum_bins

__all__ = ["find_step_time_changes"]

_MAX_BINS, _MIN_BINS, _BINS_PER_SIDE, _STEPS_PER_BIN = 60, 8, 3, 5
_MIN_SLOWDOWN, _MIN_STANDARD_ERRORS, _MIN_JUMP_FRACTION = 1.15, 6, 0.7
# Smaller changes are scheduling noise.
_MIN_CHANGE_SECONDS = 0.001
_UNSTABLE_SPREAD, _UNSTABLE_JITTER, _REFERENCE_BIN_STEPS, _MIN_UNSTABLE_BINS = 0.37, 0.26, 50, 12
_MIN_MEDIAN_WORK_FRACTION = 0.1
_WATCH_ADVICE = "Run `fastload watch`, which shows every rank and the memory."


class _ChangePoint(NamedTuple):
    """The index that best splits a series into two constant levels."""

    bin_index: int
    standard_errors: float
    """The second level minus the first, in standard errors."""


def find_step_time_changes(timeline: Timeline) -> Iterator[Finding]:
    if len(timeline.steps) >= _MIN_BINS and (
        finding := _find_slowdown(timeline) or _find_instability(timeline)
    ):
        yield finding


def _find_slowdown(timeline: Timeline) -> Finding | None:
    rows_per_bin = max(-(-len(timeline.steps) // _MAX_BINS), _count_rows_for(timeline, _STEPS_PER_BIN))
    times = _compute_step_means(timeline, timeline.seconds, rows_per_bin)
    if len(times) < _MIN_BINS:
        return None
    change_index, standard_errors = _find_change_point(np.log(times))
    # A slow start, as while a cache fills, would hide a later slowdown, so search after it.
    if standard_errors <= -_MIN_STANDARD_ERRORS:
        return _find_slowdown(timeline.slice_from((change_index + 1) * rows_per_bin))
    end_bin_count = max(_BINS_PER_SIDE, len(times) // 5)
    early, late = (
        slice(min(end_bin_count, change_index)),
        slice(max(len(times) - end_bin_count, change_index), None),
    )
    before, after = np.median(times[early]), np.median(times[late])
    if standard_errors < _MIN_STANDARD_ERRORS or after < max(
        _MIN_SLOWDOWN * before, before + _MIN_CHANGE_SECONDS
    ):
        return None
    jump = np.median(times[change_index:][:_BINS_PER_SIDE]) - np.median(
        times[:change_index][-_BINS_PER_SIDE:]
    )
    step = None
    if jump >= _MIN_JUMP_FRACTION * (after - before):
        early, late = slice(change_index), slice(change_index, None)
        before, after = np.median(times[early]), np.median(times[late])
        step, step_range = _locate_jump(timeline, change_index, rows_per_bin)
        evidence = f"Steps jump from {format_duration(before)} to {format_duration(after)} {step_range}"
    else:
        first, last = timeline.last_step[[0, -1]]
        step_range = f"between steps {first:,.0f} and {last:,.0f}"
        evidence = f"Steps drift from {format_duration(before)} to {format_duration(after)} {step_range}"
    growth = {}
    for name, seconds in timeline.get_step_parts().items():
        part = _compute_step_means(timeline, seconds, rows_per_bin)
        growth[name] = float(np.median(part[late]) - np.median(part[early]))
    grown_parts = sorted(
        (name for name in growth if growth[name] >= 0.2 * (after - before)), key=lambda name: -growth[name]
    )
    evidence += f" ({after / before:.1f}x)."
    if grown_parts:
        evidence += (
            f" What grew: {', '.join(f'{name} by {format_duration(growth[name])}' for name in grown_parts)}."
        )
    pressure = describe_pressure_after(
        timeline.memory, step or timeline.last_step[change_index * rows_per_bin]
    )
    if pressure is not None:
        evidence += (
            f" With it: {pressure}." if pressure else " Allocator retries, swap and faults did not rise."
        )
    return Finding(
        "slowdown", evidence, _select_advice(timeline, grown_parts, step is not None, pressure), step
    )


def _locate_jump(timeline: Timeline, change_index: int, rows_per_bin: int) -> tuple[int, str]:
    """Return the first slow step and its description, refined from the rows around bin `change_index`."""
    row = change_index * rows_per_bin
    if rows_per_bin > 1:
        nearby_rows = slice(row - 2 * rows_per_bin, row + 2 * rows_per_bin)
        row = (
            nearby_rows.start
            + _find_change_point(
                np.log(_compute_step_means(timeline, timeline.seconds, 1)[nearby_rows]), min_bins=1
            ).bin_index
        )
    first, last = int(timeline.last_step[row - 1]) + 1, int(timeline.last_step[row])
    return first, f"at step {last:,}" if last - first <= 1 else f"between steps {first - 1:,} and {last:,}"


def _select_advice(timeline: Timeline, grown_parts: list[str], is_sudden: bool, pressure: str | None) -> str:
    if pressure:
        return "Memory is low: try a smaller batch, or fewer workers."
    if grown_parts[:1] == ["input wait"]:
        return "Look for a busy disk, data that no longer fits the page cache, or other jobs on these cores."
    if is_sudden and pressure is None:
        return f"A jump often means that memory is low; try a smaller batch. {_WATCH_ADVICE}"
    return (
        "The loader is not the cause. Check the GPU's clocks and temperature, other jobs on it, and work "
        "that grows as the model learns, such as the number of positive proposals."
    )


def _find_instability(timeline: Timeline) -> Finding | None:
    work = timeline.seconds - (0 if timeline.waiting is None else timeline.waiting)
    if np.median(work) < _MIN_MEDIAN_WORK_FRACTION * work.mean():
        return None  # Most steps only store their batch, as in gradient accumulation.
    min_rows = max(_count_rows_for(timeline, 10), -(-len(timeline.steps) // (2 * _MAX_BINS)))
    # Periodic work averages out in bins of a matching size, so every bin size must show instability.
    sizes = range(min_rows, 3 * min_rows + 3) if timeline.steps.max() < 10 else [min_rows]
    sizes = [
        rows_per_bin for rows_per_bin in sizes if len(timeline.steps) // rows_per_bin >= _MIN_UNSTABLE_BINS
    ]
    if not (sizes and all(_is_unstable(timeline, rows_per_bin) for rows_per_bin in sizes)):
        return None
    rows_per_bin = sizes[0]
    low, high = np.percentile(_compute_step_means(timeline, timeline.seconds, rows_per_bin), [10, 90])
    evidence = (
        f"In windows of {np.median(timeline.steps) * rows_per_bin:,.0f} steps, a step takes from "
        f"{format_duration(low)} to {format_duration(high)} (10th to 90th percentile)."
    )
    spreads = {
        name: _compute_step_means(timeline, seconds, rows_per_bin).std()
        for name, seconds in timeline.get_step_parts().items()
    }
    varying = max(spreads, key=spreads.__getitem__, default=None)
    if varying == "input wait":
        return Finding(
            "unstable", f"{evidence} The input wait varies most.", "Look for a busy disk or busy cores."
        )
    if varying:
        evidence += f" It is {'the work' if varying == 'work' else varying} that varies, not the input wait."
    advice = (
        f"Waiting for a late rank would look like this. {_WATCH_ADVICE}"
        if timeline.is_single_rank
        else "Look for batches of very different sizes, and for other jobs on the device or its cores."
    )
    return Finding("unstable", evidence, advice)


def _is_unstable(timeline: Timeline, rows_per_bin: int) -> bool:
    times = _compute_step_means(timeline, timeline.seconds, rows_per_bin)
    log_times = np.log(times)
    change_index, standard_errors = _find_change_point(log_times)
    # One change of level, as when a cache has filled, is not instability.
    levels = (
        [log_times[:change_index], log_times[change_index:]]
        if abs(standard_errors) >= _MIN_STANDARD_ERRORS
        else [log_times]
    )
    jitter = max((_compute_spread(level) for level in levels if len(level) >= _MIN_BINS), default=0)
    noise_scale = max(1, _REFERENCE_BIN_STEPS / (np.median(timeline.steps) * rows_per_bin)) ** 0.5
    is_wide = (
        _compute_spread(log_times) >= _UNSTABLE_SPREAD * noise_scale
        and _compute_spread(times) >= _MIN_CHANGE_SECONDS
    )
    return bool(is_wide and jitter >= _UNSTABLE_JITTER * noise_scale)


def _compute_spread(values: Floats) -> float:
    return float(np.subtract(*np.percentile(values, [90, 10])))


def _count_rows_for(timeline: Timeline, steps: int) -> int:
    return int(np.ceil(steps / np.median(timeline.steps)))


def _compute_step_means(timeline: Timeline, seconds: Floats, rows_per_bin: int) -> Floats:
    return np.maximum(sum_bins(seconds, rows_per_bin) / sum_bins(timeline.steps, rows_per_bin), 1e-9)


def _find_change_point(values: Floats, min_bins: int = _BINS_PER_SIDE) -> _ChangePoint:
    count = len(values)
    before = np.arange(min_bins, count - min_bins + 1)
    sums = np.cumsum(values - values.mean())[before - 1]
    explained = sums**2 * count / (before * (count - before))
    best = int(explained.argmax())
    noise = max(count * values.var() - explained[best], 1e-12) / (count - 2)
    return _ChangePoint(int(before[best]), float(-np.sign(sums[best]) * np.sqrt(explained[best] / noise)))
