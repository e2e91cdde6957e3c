"""Reduces the steps of one or more ranks to a timeline, in bounded memory."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastload.starvation.columns import CONTINUED, FIRST, INTERRUPTED, LAST
from fastload.starvation.pauses import MIN_PAUSE_SECONDS, STEP_COLUMNS
from fastload.starvation.timeline import Floats, RankDelays, Timeline, Totals

__all__ = ["StepReducer"]

_EDGE, _WAIT, _HOST_WAIT, _FORWARD, _BACKWARD, _UPDATE, _SYNC, _UNCERTAIN, _BETWEEN_EPOCHS, _AFTER_UPDATE = (
    range(len(STEP_COLUMNS))
)
_PHASES = slice(_FORWARD, _SYNC + 1)
_PHASE_NAMES = ("forward", "backward", "the rest of the step", "waiting for other ranks")
_TOTAL_COLUMN_COUNT = 3  # A timeline row begins with its step count, its wait and its duration.
_MAX_ROWS = 2048


class StepReducer:
    """Sums steps into at most `_MAX_ROWS` rows, and merges the rows in pairs whenever all are in use."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        rank_column_count = 3 * len(ranks) if len(ranks) > 1 else 0
        self._rows = np.zeros((_MAX_ROWS, _TOTAL_COLUMN_COUNT + len(_PHASE_NAMES) + rank_column_count))
        self._last_steps = np.zeros(_MAX_ROWS)
        self._steps_per_row = 1
        self.start, self.restarts, self.steady = Totals(), Totals(), Totals()
        self._latest_totals = self.start
        self._column_sums = np.zeros(len(STEP_COLUMNS))
        self._was_paused = False

    @property
    def steps(self) -> int:
        return self.start.steps + self.restarts.steps + self.steady.steps

    def add(self, block: Floats) -> None:
        """Add a (ranks, steps, STEP_COLUMNS) array, which has NaN where a rank's trace has ended."""
        job, rank_columns = self._combine_ranks(block) if len(block) > 1 else (block[0], [])
        self._column_sums += job.sum(0)
        flags, wait, phases = job[:, _EDGE].astype(int), job[:, _WAIT], job[:, _PHASES]
        seconds, counts = wait + phases.sum(1), (flags & CONTINUED == 0).astype(int)
        step_numbers = self.steps + np.cumsum(counts)
        is_steady = flags & FIRST == 0
        if not counts[0]:  # Only the first row can continue a step, which was in the previous block.
            is_steady[0] = self._latest_totals is self.steady
        for index in np.flatnonzero(~is_steady):
            if counts[index]:
                self._latest_totals = self.restarts if self.start.steps else self.start
            self._latest_totals.add(counts[index], wait[index], seconds[index])
        if is_steady.any():
            columns = np.column_stack([counts, wait, seconds, phases, *rank_columns])
            self._add_steady(columns[is_steady], step_numbers[is_steady])
        if is_steady[-1]:
            self._latest_totals = self.steady

    def build_timeline(self, device: str) -> Timeline:
        row_count = -(-self.steady.steps // self._steps_per_row)
        steps, waiting, seconds, *other_columns = columns = self._rows[:row_count].T.copy()
        named_phases = zip(_PHASE_NAMES, other_columns, strict=False)
        phases = {name: values for name, values in named_phases if values.any()}
        sums = self._column_sums.tolist()
        timeline = Timeline(
            device=device,
            last_step=self._last_steps[:row_count].copy(),
            steps=steps,
            seconds=seconds,
            waiting=waiting,
            phases=phases if "backward" in phases else {},
            start=replace(self.start),
            restarts=replace(self.restarts),
            host_wait_seconds=sums[_HOST_WAIT],
            uncertain_seconds=sums[_UNCERTAIN],
            discarded_seconds={"after_update": sums[_AFTER_UPDATE]},
        )
        if sums[_BACKWARD] or self.restarts.steps:
            timeline.discarded_seconds["between_epochs"] = sums[_BETWEEN_EPOCHS]
        elif sums[_BETWEEN_EPOCHS] >= MIN_PAUSE_SECONDS:
            # Neither a backward pass nor a second epoch shows that training ended with the iterator. The
            # loop may reuse its batches, as `itertools.cycle` does.
            timeline.add_uncertain_work(sums[_BETWEEN_EPOCHS])
        if len(self._ranks) > 1:
            rank_columns = columns[_TOTAL_COLUMN_COUNT + len(_PHASE_NAMES) :].T
            timeline.rank_delays = RankDelays(self._ranks, *np.hsplit(rank_columns, 3))
        return timeline

    def _combine_ranks(self, block: Floats) -> tuple[Floats, list[Floats]]:
        """Return the job's steps, and the array fields of `RankDelays`."""
        indices, is_present = np.arange(block.shape[1]), ~np.isnan(block[..., _WAIT])
        # The other ranks wait for the slowest loader, so that rank's wait is the job's wait.
        job = block[np.nanargmax(block[..., _WAIT], 0), indices]
        block = np.where(is_present[..., None], block, job)
        is_waiting_for_pause = self._find_waits_for_paused_ranks(block)
        work = block[..., _PHASES].sum(2)
        # Use one rank's clock throughout, because step boundaries differ between ranks. The first rank is
        # not used, because it is the one that usually validates and saves checkpoints.
        job_work = block[-1, :, _WAIT] + work[-1] - job[:, _WAIT]
        job_work[is_waiting_for_pause | (job[:, _EDGE].astype(int) & FIRST > 0)] = 0
        # A wait in a collective is explained by another rank's step, so it is not uncertain.
        uncertain = np.maximum(block[..., _UNCERTAIN] - block[..., _SYNC], 0)
        job[:, _UNCERTAIN] = uncertain.max(0)
        job_work = np.maximum(job_work, np.where(uncertain > 0, work, work.min(0)).max(0))
        job[:, _BETWEEN_EPOCHS:] = block[..., _BETWEEN_EPOCHS:].max(0)
        # The rank that waited least for the others shows how the time was divided between phases.
        phases = block[block[..., _SYNC].argmin(0), indices, _PHASES]
        job[:, _PHASES] = phases * job_work[:, None] / np.maximum(phases.sum(1, keepdims=True), 1e-12)
        delays = [delay * ~is_waiting_for_pause[:, None] for delay in _compute_rank_delays(block)]
        return job, [block[..., _WAIT].T * is_present.T, *delays]

    def _find_waits_for_paused_ranks(self, block: Floats) -> NDArray[np.bool_]:
        """Flag the steps in which ranks wait in a collective for a rank that is outside its step."""
        has_left_loop = block[..., _EDGE].astype(int) & (FIRST | LAST | INTERRUPTED) > 0
        is_paused = (has_left_loop | (block[..., _UNCERTAIN:] > block[..., _SYNC, None]).any(2)).any(0)
        # The others wait in the step of the pause or in the next one.
        follows_pause = np.append(self._was_paused, is_paused[:-1])
        self._was_paused = bool(is_paused[-1])
        seconds = block[..., _WAIT] + block[..., _PHASES].sum(2)
        is_uneven = np.ptp(seconds, axis=0) > np.maximum(seconds.min(0), MIN_PAUSE_SECONDS)
        return np.asarray(is_uneven & (is_paused | follows_pause))

    def _add_steady(self, columns: Floats, step_numbers: NDArray[np.int64]) -> None:
        step_indices = self.steady.steps - 1 + np.cumsum(columns[:, 0]).astype(int)
        while step_indices[-1] >= self._steps_per_row * _MAX_ROWS:
            self._rows = np.vstack([self._rows[::2] + self._rows[1::2], np.zeros_like(self._rows[::2])])
            merged = self._last_steps.reshape(-1, 2).max(1)
            self._last_steps, self._steps_per_row = np.append(merged, 0 * merged), 2 * self._steps_per_row
        rows = step_indices // self._steps_per_row
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        self._rows[rows[starts]] += np.add.reduceat(columns, starts)
        self._last_steps[rows[starts]] = np.maximum.reduceat(step_numbers, starts)
        self.steady.add(*columns[:, :_TOTAL_COLUMN_COUNT].sum(0))


def _compute_rank_delays(block: Floats) -> tuple[Floats, Floats]:
    """Return how long the last rank delayed the median rank at each step: by input, and by compute."""
    wait, sync, middle = block[..., _WAIT], block[..., _SYNC], len(block) // 2
    extra_wait = wait - np.sort(wait, 0)[-1 - middle]
    delay = np.sort(sync, 0)[middle] - sync
    # The probes do not see every kind of synchronization, but a late batch is always visible.
    delay = np.where(delay.max(0) >= extra_wait.max(0) / 4, delay, extra_wait)
    delay *= np.arange(len(block))[:, None] == delay.argmax(0)
    input_delay = np.clip(extra_wait, 0, delay)
    return input_delay.T, (delay - input_delay).T
