"""Separates one rank's training time from pauses such as validation and checkpoints.

Time is discarded only on evidence: it follows the step's backward pass and optimizer step, so it cannot
contribute to them. A long interval without such evidence stays in the step and is counted as uncertain.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastload.starvation.columns import CONTINUED, SPLIT, UNCERTAIN
from fastload.starvation.timeline import Floats

__all__ = ["MIN_PAUSE_SECONDS", "STEP_COLUMNS", "PauseFilter", "merge_continued_rows"]

STEP_COLUMNS = (
    *("edge", "wait", "host_wait", "forward", "backward", "update", "sync"),
    *("uncertain", "between_epochs", "after_update"),
)
"""The values of one filtered step. The phases include `uncertain`, and exclude the last two columns."""

MIN_PAUSE_SECONDS = 0.05

_WINDOW_ROWS = 15
# A shorter step only stores its batch, as gradient accumulation does before it trains on several.
# The higher limit allows for scheduling noise in a step that follows such a step.
_MIN_WORK_SECONDS, _MIN_ISOLATED_WORK_SECONDS = 0.0002, 0.005


class _RecentValues:
    """The last `_WINDOW_ROWS` values of a series that arrives in blocks."""

    def __init__(self) -> None:
        self._history = np.full(_WINDOW_ROWS, np.nan)

    def extend(self, values: Floats, indices: NDArray[np.intp]) -> Floats:
        """Append `values`, and return the window that precedes each of `indices`, padded with NaN."""
        series = np.concatenate([self._history, values])
        self._history = series[-_WINDOW_ROWS:].copy()
        if not len(indices):
            return np.empty((0, _WINDOW_ROWS))
        return sliding_window_view(series, _WINDOW_ROWS)[indices]


class PauseFilter:
    """Converts rows of `COLUMNS` to steps of `STEP_COLUMNS`. The result does not depend on block sizes."""

    def __init__(self) -> None:
        self._update_history, self._previous_work = _RecentValues(), 0.0
        self._work_histories = [_RecentValues() for _ in range(3)]

    def filter_rows(self, rows: Floats) -> Floats:
        edge, wait, host_wait, forward, backward, update, sync, optimizer, outside = rows.T
        flags, has_backward = edge.astype(int), backward > 0
        is_uncertain, is_split = flags & UNCERTAIN > 0, flags & SPLIT > 0
        discarded, is_trained = np.zeros(len(rows)), has_backward | (update > 0)
        discarded[is_trained] = self._find_update_pauses(update[is_trained], (forward + backward)[is_trained])
        # A row is compared with rows of its own kind, because the networks of one step, as in a GAN, may
        # differ in cost. The optimizer is left out because it may run only every few steps.
        work, uncertain = forward + backward + sync, np.where(is_uncertain, forward, 0)
        work_series = np.append(self._previous_work, work)
        min_work = np.where(
            work_series[:-1] < _MIN_WORK_SECONDS, _MIN_ISOLATED_WORK_SECONDS, _MIN_WORK_SECONDS
        )
        self._previous_work = float(work_series[-1])
        kinds = (
            has_backward & ~is_split,
            has_backward & is_split,
            ~(has_backward | is_uncertain) & (work >= min_work),
        )
        # The work after a pass or after validation may include a pause every time, so it is no reference.
        is_reference = (flags & CONTINUED == 0) | is_split
        for history, is_member in zip(self._work_histories, kinds, strict=True):
            if is_member.any():
                uncertain[is_member] = _find_outlier_seconds(
                    history, work[is_member], is_reference[is_member]
                )
        phases = (forward, backward, optimizer + update - discarded, sync)
        steps = np.column_stack([edge, wait, host_wait, *phases, uncertain, outside, discarded])
        return merge_continued_rows(steps)

    def _find_update_pauses(self, update: Floats, work: Floats) -> Floats:
        """Return the excess of `update` over its recent median, where that is longer than `work`."""
        pauses, indices = np.zeros(len(update)), np.flatnonzero(update > MIN_PAUSE_SECONDS)
        windows = self._update_history.extend(update, indices)
        if len(indices):
            excess = update[indices] - np.nan_to_num(_compute_medians(windows))
            pauses[indices] = np.where(excess > np.maximum(work[indices], MIN_PAUSE_SECONDS), excess, 0)
        return pauses


def merge_continued_rows(steps: Floats) -> Floats:
    """Add each `CONTINUED` row to the row before it. A leading one stays, with its flag."""
    flags = steps[:, 0].astype(int)
    is_head = flags & CONTINUED == 0
    is_head[:1] = True
    if is_head.all():
        return steps
    heads = np.flatnonzero(is_head)
    merged = np.add.reduceat(steps, heads)
    merged[:, 0] = np.bitwise_or.reduceat(flags & ~CONTINUED, heads) | flags[heads]
    return merged


def _find_outlier_seconds(history: _RecentValues, work: Floats, is_reference: NDArray[np.bool_]) -> Floats:
    """Return the excess of `work` over its recent median, where `work` is more than twice that median."""
    outliers, indices = np.zeros(len(work)), np.flatnonzero(work > MIN_PAUSE_SECONDS)
    windows = history.extend(work[is_reference], (np.cumsum(is_reference) - is_reference)[indices])
    if len(indices):
        # The first row has a NaN median and is never an outlier, so warm-up and compilation count as work.
        medians = _compute_medians(windows)
        limits = medians + np.maximum(medians, MIN_PAUSE_SECONDS)
        # Three long rows in succession are a slowdown, not a pause.
        is_outlier = (work[indices] > limits) & ~(windows[:, -2:].min(1) > limits)
        outliers[indices] = np.where(is_outlier, work[indices] - medians, 0)
    return outliers


def _compute_medians(windows: Floats) -> Floats:
    """Return the lower median of each row's values that are not NaN, or NaN if there are none."""
    counts = np.count_nonzero(~np.isnan(windows), axis=1)
    return np.asarray(np.sort(windows, 1)[np.arange(len(windows)), np.maximum(counts - 1, 0) // 2])
