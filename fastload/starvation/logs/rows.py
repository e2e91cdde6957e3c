"""Converts the means in one run's entries to sums over disjoint ranges of steps."""

import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from fastload.starvation.logs.formats import Entry, Timing
from fastload.starvation.logs.scanner import ScannedLog

__all__ = ["Row", "convert_running_means", "convert_windowed_means"]

_MAX_ROUNDING_FRACTION = 0.08


@dataclass
class Row:
    entry: Entry
    """The entry of the row's last step."""
    steps: int
    seconds: dict[str, float]
    """Sums over the row's steps, with the keys of `Entry.times`."""
    is_first: bool
    """Whether the row includes the first step of a run or of an epoch."""
    may_include_pause: bool = False


def convert_windowed_means(log: ScannedLog, entries: list[Entry], window_size: int) -> Iterator[Row]:
    """Yield the rows of `entries`, whose times are means over the last `window_size` steps.

    Where windows overlap, lines are skipped so that a long wait is counted once. Where they leave steps out,
    those steps are assumed to be like the window, unless the window includes the start of an epoch.
    """
    origin = _estimate_origin(entries[0], log.interval)
    first_steps = sorted({origin + 1, *(_get_epoch_origin(entry, origin) + 1 for entry in entries)})
    # The steps between the two lines around a pause. A pause between epochs is outside every step.
    pauses = [
        range(previous.step + 1, entry.step + 1)
        for previous, entry in pairwise(entries)
        if entry.is_after_pause and _get_epoch_origin(entry, origin) < previous.step
    ]
    pause_ends = [pause[-1] for pause in pauses]
    names = {name for entry in entries for name in entry.times}
    medians = {name: _compute_median(entries, name) for name in names}

    def get_window_origin(entry: Entry) -> int:
        reset_step = origin if log.log_format.window == "config" else _get_epoch_origin(entry, origin)
        return max(entry.step - window_size, reset_step)

    def count_first_steps(start: int, end: int) -> int:
        return bisect_left(first_steps, end + 1) - bisect_left(first_steps, start + 1)

    covered_step = max(origin, entries[0].step - max(window_size, log.interval))
    previous: Entry | None = None
    for entry, following in zip(entries, [*entries[1:], None], strict=True):
        window_origin = get_window_origin(entry)
        is_extension = previous is not None and get_window_origin(previous) == window_origin
        is_redundant = following is not None and get_window_origin(following) <= covered_step
        if is_redundant and window_origin < covered_step and not is_extension:
            continue
        window_steps = entry.step - window_origin
        steps = min(entry.step - covered_step, max(window_steps, log.interval))
        if steps <= 0:
            continue
        is_first = count_first_steps(max(window_origin, covered_step), entry.step) > 0
        repeats_first_step = count_first_steps(window_origin, max(window_origin, covered_step)) > 0
        seconds = {}
        for name, timing in entry.times.items():
            window_seconds = timing.seconds * window_steps
            if is_extension and previous and name in previous.times:
                seconds[name] = window_seconds - previous.times[name].seconds * (
                    previous.step - window_origin
                )
            elif is_first and not repeats_first_step:
                seconds[name] = window_seconds + (steps - window_steps) * min(medians[name], timing.seconds)
            elif repeats_first_step and not is_first:
                seconds[name] = steps * min(medians[name], timing.seconds)
            else:
                seconds[name] = steps * timing.seconds
        index = bisect_left(pause_ends, window_origin + 1)
        may_include_pause = index < len(pauses) and pauses[index].start <= entry.step
        if seconds["time"] > 0:
            seconds = {name: max(value, 0) for name, value in seconds.items()}
            yield Row(entry, steps, seconds, is_first, may_include_pause)
        covered_step, previous = entry.step, entry


def convert_running_means(log: ScannedLog, entries: list[Entry]) -> Iterator[Row]:
    """Yield the rows of `entries`, whose `time` is a mean since the start of the run or of the epoch."""
    for _, group in groupby(entries, lambda entry: _get_epoch_origin(entry, 0)):
        rows = list(_subtract_running_sums(log, list(group)))
        if log.log_format.untimed_steps and len(rows) and rows[0].is_first:
            _add_untimed_wait(rows)
        yield from rows


def _subtract_running_sums(log: ScannedLog, entries: list[Entry]) -> Iterator[Row]:
    first = entries[0]
    origin = _get_epoch_origin(first, _estimate_origin(first, log.interval))
    if first.steps_in_epoch is not None and first.is_after_start:
        # These formats log a run's first step, and a run may resume in the middle of an epoch.
        epoch_origin, origin = origin, first.step - 1
        for entry in entries:
            timing, scale = entry.times["time"], (entry.step - epoch_origin) / (entry.step - origin)
            entry.times["time"] = Timing(timing.seconds * scale, True, timing.rounding * scale)
    untimed_steps = log.log_format.untimed_steps
    previous_sums: dict[str, float] = defaultdict(float)
    covered_step = origin
    for group in _group_by_precision(entries, origin, log.interval):
        entry = group[-1]
        step_count, steps = entry.step - origin, entry.step - covered_step
        seconds = {}
        for name, timing in entry.times.items():
            if timing.is_running_mean:
                running_sum = timing.seconds * (step_count - untimed_steps)
                seconds[name], previous_sums[name] = running_sum - previous_sums[name], running_sum
            else:
                means = (member.times[name].seconds for member in group if name in member.times)
                seconds[name] = steps * statistics.fmean(means)
        if covered_step == origin:
            seconds["time"] += untimed_steps * entry.times["time"].seconds
        if seconds["time"] > 0:
            yield Row(entry, steps, seconds, covered_step == origin and step_count <= log.interval)
        covered_step = entry.step


def _add_untimed_wait(rows: list[Row]) -> None:
    """Add to the first row's `time` the part of its start-up wait that only its `data` includes."""
    first, later_rows = rows[0], [row for row in rows[1:] if "data" in row.seconds]
    if "data" not in first.seconds:
        return
    work = 0.0
    if later_rows:
        work = statistics.median(
            (row.seconds["time"] - row.seconds["data"]) / row.steps for row in later_rows
        )
    first.seconds["time"] = max(first.seconds["time"], first.seconds["data"] + first.steps * work)


def _group_by_precision(entries: list[Entry], origin: int, interval: int) -> list[list[Entry]]:
    """Group entries until the difference of their rounded running sums is larger than the rounding noise."""
    groups: list[list[Entry]] = [[]]
    covered_step = origin
    for entry in entries:
        groups[-1].append(entry)
        timing, step_count = entry.times["time"], entry.step - origin
        seconds = timing.seconds * (entry.step - covered_step)
        if step_count <= interval or 2 * timing.rounding * step_count <= _MAX_ROUNDING_FRACTION * seconds:
            groups.append([])
            covered_step = entry.step
    remainder = groups.pop()
    return [*groups[:-1], groups[-1] + remainder] if groups else [remainder]


def _estimate_origin(first: Entry, interval: int) -> int:
    """Return the number of steps that preceded the process that wrote `first`."""
    return max(first.step - interval, _get_epoch_origin(first, 0)) if first.is_after_start else 0


def _get_epoch_origin(entry: Entry, default: int) -> int:
    """Return the number of steps before the epoch of `entry`, or `default` if the log has no epochs."""
    return default if entry.steps_in_epoch is None else entry.step - entry.steps_in_epoch


def _compute_median(entries: list[Entry], name: str) -> float:
    return statistics.median_low(entry.times[name].seconds for entry in entries if name in entry.times)
