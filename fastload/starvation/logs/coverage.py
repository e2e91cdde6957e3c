"""Determines the size of a log's averaging windows, and how much of the run they leave out."""

import statistics
from itertools import groupby, pairwise

from fastload.starvation.logs.formats import Entry
from fastload.starvation.logs.rows import Row
from fastload.starvation.logs.scanner import ScannedLog
from fastload.starvation.timeline import Timeline

__all__ = ["check_coverage", "select_window_size"]

_MIN_STARTUP_WAIT_FACTOR, _MIN_INFERENCE_WAIT_FACTOR, _MAX_SUM_DEVIATION = 1.5, 5, 0.2


def select_window_size(log: ScannedLog) -> int:
    window = log.log_format.window
    if isinstance(window, int):
        return window
    return log.interval if window == "interval" else log.window_size or _infer_window_size(log)


def check_coverage(log: ScannedLog, rows: list[Row], timeline: Timeline) -> None:
    """If the windows may leave steps out, add a note and the resulting uncertainty to `timeline`."""
    window_size, is_mmengine = select_window_size(log), log.log_format.window == "config"
    later_starts = [entry for previous, entry in pairwise(log.entries) if _starts_epoch(entry, previous)]
    if is_mmengine and log.window_size is None:
        if _shows_startup_wait(log):
            return
        timeline.notes.append(
            f"The log has no config, so window_size is assumed to equal the interval of {log.interval:,} "
            "steps. Keep the start of the log, or config.py beside scalars.json."
        )
    elif window_size < log.interval:
        timeline.notes.append(
            f"The windows do not cover the run: each line averages the last {window_size:,} of "
            f"{log.interval:,} steps, and the other steps are assumed to be similar."
        )
    else:
        return
    if not is_mmengine:
        timeline.unlogged_seconds = _compare_epoch_summaries(rows)
    elif (seconds := _compare_timestamps(log)) is not None:
        timeline.unlogged_seconds = seconds
    elif later_starts:
        timeline.hidden_wait_reason = (
            "The log's windows may leave out the wait at the start of each epoch, and it has no timestamps "
            "that would show it. Set log_processor's window_size to the logger's interval."
        )


def _starts_epoch(entry: Entry, previous: Entry) -> bool:
    return entry.epoch != previous.epoch


def _list_waits(entries: list[Entry]) -> list[float]:
    return [entry.times["data"].seconds for entry in entries if "data" in entry.times]


def _shows_startup_wait(log: ScannedLog) -> bool:
    """Return whether a first line has a longer wait, so that its window must reach the epoch's first step."""
    waits = _list_waits(log.entries)
    first_entries = [entry for entry in log.entries if (entry.steps_in_epoch or entry.step) <= log.interval]
    if not (first_waits := _list_waits(first_entries)):
        return False
    return statistics.median_low(first_waits) > _MIN_STARTUP_WAIT_FACTOR * statistics.median_low(waits)


def _infer_window_size(log: ScannedLog) -> int:
    """Return the last step whose window still includes the run's start-up wait, or else the interval."""
    waits = _list_waits(log.entries)
    if len(waits) < len(log.entries) - 1 or not waits or log.entries[0].step != log.interval:
        return log.interval
    usual_wait, window_size = statistics.median_low(waits), log.interval
    startup_seconds = (waits[0] - usual_wait) * log.interval
    if waits[0] > _MIN_INFERENCE_WAIT_FACTOR * usual_wait:
        for entry, wait in zip(log.entries, waits, strict=False):
            if abs((wait - usual_wait) * entry.step - startup_seconds) > _MAX_SUM_DEVIATION * startup_seconds:
                break
            window_size = entry.step
    return window_size


def _compare_timestamps(log: ScannedLog) -> float | None:
    """Return the seconds between timestamps that the means do not explain, or None if they are unusable."""
    elapsed_seconds = explained_seconds = 0.0
    for previous, entry in pairwise(log.entries):
        steps = entry.step - previous.step
        if entry.elapsed_seconds is None or entry.is_after_start or not 0 < steps < 2 * log.interval:
            continue
        if entry.is_after_pause:
            if not _starts_epoch(entry, previous):
                continue
            steps = entry.steps_in_epoch or steps
        elapsed_seconds += entry.elapsed_seconds
        explained_seconds += steps * entry.times["time"].seconds
    if elapsed_seconds <= explained_seconds / 2:
        return None
    return max(elapsed_seconds - explained_seconds - 1, 0)  # Timestamps have a resolution of one second.


def _compare_epoch_summaries(rows: list[Row]) -> float:
    """Return the seconds in the summaries of complete epochs that `rows` do not explain."""
    difference = 0.0
    for _, group in groupby(rows, lambda row: row.entry.epoch):
        epoch_rows = list(group)
        last, steps = epoch_rows[-1].entry, sum(row.steps for row in epoch_rows)
        if last.epoch_mean_seconds is not None and steps == last.epoch_length:
            difference += steps * last.epoch_mean_seconds - sum(row.seconds["time"] for row in epoch_rows)
    return max(difference, 0)
