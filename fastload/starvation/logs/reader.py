"""Builds a timeline from a framework's log."""

import statistics
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from fastload.core.errors import SourceError
from fastload.starvation.logs.coverage import check_coverage, select_window_size
from fastload.starvation.logs.formats import Entry
from fastload.starvation.logs.rows import Row, convert_running_means, convert_windowed_means
from fastload.starvation.logs.scanner import ScannedLog, scan_log
from fastload.starvation.timeline import MemoryHistory, Timeline, Totals

__all__ = ["read_log"]

_MAX_FIRST_ROW_FRACTION = 0.75


def read_log(path: Path) -> Timeline:
    log = scan_log(path)
    log_format, window_size = log.log_format, select_window_size(log)
    rows: list[Row] = []
    has_repeated_steps = False
    for entries in _split_runs(log.entries):
        if entries[0].times["time"].is_running_mean:
            new_rows = list(convert_running_means(log, entries))
        else:
            new_rows = list(convert_windowed_means(log, entries, window_size))
        if new_rows:
            # A run that repeats steps replaces the earlier run from the first repeated step on.
            start = bisect_left(rows, new_rows[0].entry.step, key=lambda row: row.entry.step)
            overlaps = start < len(rows) and rows[start].entry.step <= new_rows[-1].entry.step
            rows[start : len(rows) if overlaps else start] = new_rows
            has_repeated_steps |= overlaps
    if not rows:
        raise SourceError(f"{path} is a log of {log_format.name}, but it has no finished step")
    if any("data" in row.seconds for row in rows):  # A truncated last line may lack the wait.
        rows = [row for row in rows if "data" in row.seconds]
    paused_rows = [row for row in rows if row.may_include_pause and log_format.counts_pauses_as_wait]
    discarded_seconds = {
        "framework_sleep": _discard_epoch_sleeps(rows, log_format.epoch_sleep_seconds),
        "logged_pauses": _discard_pauses(rows, paused_rows),
    }
    timeline = _build_timeline(log, rows)
    timeline.discarded_seconds = discarded_seconds
    check_coverage(log, rows, timeline)
    if log_format.has_medians:
        timeline.hidden_wait_reason = "Medians cannot rule out a wait that comes every few steps."
    if log.has_custom_times:
        timeline.invalid_reason = "log_processor's custom_cfg replaces the mean of time or data_time."
    elif paused_rows and not _list_ordinary_waits(rows):
        timeline.invalid_reason = "Every line's data_time may include validation or a checkpoint."
    if has_repeated_steps:
        timeline.notes.append("The log holds several runs. Where their steps overlap, the last one counts.")
    if any(b.step - a.step > 3 * log.interval and b.steps_in_epoch != 1 for a, b in pairwise(log.entries)):
        timeline.notes.append("The log has gaps.")
    return timeline


def _split_runs(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield lists of entries that one process wrote, with strictly increasing steps."""
    run = entries[:1]
    for entry in entries[1:]:
        if entry.step < run[-1].step or entry.is_after_start:
            yield run
            run = [entry]
        elif entry.step > run[-1].step:  # Several ranks or handlers may write the same step.
            run.append(entry)
    yield run


def _discard_wait(row: Row, seconds: float) -> float:
    row.seconds["data"] -= seconds
    row.seconds["time"] = max(row.seconds["time"] - seconds, 0)
    return seconds


def _discard_epoch_sleeps(rows: list[Row], sleep_seconds: float) -> float:
    """Remove the framework's sleep from each epoch's first wait, and return the total."""
    total = 0.0
    for row in rows:
        if row.is_first and row.entry.epoch is not None and "data" in row.seconds:
            # A shorter wait shows that this version of the runner does not sleep.
            rounding = row.steps * row.entry.times["data"].rounding
            if row.seconds["data"] + rounding >= sleep_seconds:
                total += _discard_wait(row, min(sleep_seconds, row.seconds["data"]))
    return total


def _list_ordinary_waits(rows: list[Row]) -> list[float]:
    ordinary_rows = (row for row in rows if not (row.is_first or row.may_include_pause))
    return [row.seconds["data"] / row.steps for row in ordinary_rows if "data" in row.seconds]


def _discard_pauses(rows: list[Row], paused_rows: list[Row]) -> float:
    """Reduce the wait of `paused_rows` to the usual wait of `rows`, and return the seconds removed."""
    if not (waits := _list_ordinary_waits(rows)):
        return 0
    usual_wait = statistics.median(waits)
    return sum(
        _discard_wait(row, max(row.seconds["data"] - row.steps * usual_wait, 0)) for row in paused_rows
    )


def _build_timeline(log: ScannedLog, rows: list[Row]) -> Timeline:
    notes = [f"Read as a log of {log.log_format.name}. {log.log_format.limitation}"]
    first_row_steps = sum(row.steps for row in rows[1:] if row.is_first)
    if first_row_steps > _MAX_FIRST_ROW_FRACTION * sum(row.steps for row in rows[1:]):
        notes.append("The windows span whole epochs, so the wait at an epoch's start cannot be separated.")
        for row in rows[1:]:
            row.is_first = False
    start, restarts, memory = Totals(), Totals(), MemoryHistory()
    for row in rows:
        if row.is_first:
            totals = start if row is rows[0] else restarts
            totals.add(row.steps, row.seconds.get("data", 0), row.seconds["time"])
        if row.entry.megabytes is not None:
            memory.add(row.entry.step, {"peak": int(row.entry.megabytes * 2**20)})
    if len(peaks := memory.get_series("peak")[1]):
        notes.append(
            f"Device memory peaks at {peaks.max() / 2**20:,.0f} MiB. A log cannot tell a leak from "
            "crowded images; `fastload watch` can, and `fastload profile` finds such images."
        )
    steady_rows = [row for row in rows if not row.is_first]
    names = [name for name in rows[0].seconds if all(name in row.seconds for row in rows)]
    columns = {name: np.array([row.seconds[name] for row in steady_rows], float) for name in names}
    waiting = columns.pop("data", None)
    return Timeline(
        device="the logging process",
        last_step=np.array([row.entry.step for row in steady_rows], float),
        steps=np.array([row.steps for row in steady_rows], float),
        seconds=columns.pop("time"),
        waiting=waiting,
        phases=columns,
        start=start,
        restarts=restarts,
        host_wait_seconds=sum(row.seconds.get("data", 0) for row in rows),
        memory=[memory],
        notes=notes,
        is_single_rank=log.log_format.is_single_rank,
        framework=log.framework,
        wait_rounding=0
        if waiting is None
        else statistics.median(row.entry.times["data"].rounding for row in rows),
    )
