"""Findings about ranks that delay the other ranks."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastload.starvation.findings.finding import Finding, format_duration
from fastload.starvation.timeline import Floats, Timeline, sum_bins

__all__ = ["find_stragglers"]

_MIN_STEPS, _STEPS_PER_BIN, _MAX_BINS = 10, 8, 100
_MIN_RUN_FRACTION, _MIN_BIN_FRACTION, _MIN_DELAY_FRACTION, _MIN_COST_FRACTION = 0.1, 0.2, 0.9, 0.03
_MIN_SHARED_INPUT_COST, _MIN_SHARED_COMPUTE_COST = (
    0.1,
    0.3,
)  # Images of different sizes always make some rank a little late.
_MAX_REPORTED_RANKS = 4
_ADVICE = {
    True: "Give that loader its own cores and a local disk. `fastload profile` shows its slowest stage.",
    False: "A cache will not help. Check that rank's device, other jobs on it, and work that only it does.",
}


def find_stragglers(timeline: Timeline) -> Iterator[Finding]:
    if timeline.rank_delays is None or timeline.steps.sum() < _MIN_STEPS:
        return
    delays = timeline.rank_delays
    ranks, input_delay, compute_delay = delays.ranks, delays.input_delay, delays.compute_delay
    rows_per_bin = max(int(np.ceil(_STEPS_PER_BIN / timeline.steps[0])), len(timeline.steps) // _MAX_BINS)
    steps, seconds, delay, input_delay = (
        sum_bins(values, rows_per_bin)
        for values in (timeline.steps, timeline.seconds, input_delay + compute_delay, input_delay)
    )
    first_steps = timeline.last_step[::rows_per_bin] - timeline.steps[::rows_per_bin] + 1
    last_steps = np.append(first_steps[1 : len(steps)] - 1, timeline.last_step[-1])
    total = seconds.sum()
    is_always_late = _is_dominant(delay.sum(0, keepdims=True), total, _MIN_RUN_FRACTION)[0]
    is_attributed = _drop_isolated_flags(_is_dominant(delay, seconds[:, None], _MIN_BIN_FRACTION))
    is_attributed[:, is_always_late & (is_attributed.mean(0) > 0.8)] = True
    is_attributed[:, is_always_late & ~is_attributed.any(0)] = True
    costs = (delay * is_attributed).sum(0)
    reported_columns = [
        column for column in np.argsort(-costs) if costs[column] >= _MIN_COST_FRACTION * total
    ]
    for column in reported_columns[:_MAX_REPORTED_RANKS]:
        bins = is_attributed[:, column]
        is_input = input_delay[bins, column].sum() >= costs[column] / 2
        edges = np.flatnonzero(np.diff(bins, prepend=False, append=False)).reshape(-1, 2)
        spans = [f"{first_steps[start]:,.0f}-{last_steps[end - 1]:,.0f}" for start, end in edges]
        step_ranges = (
            "" if bins.all() else f" in steps {', '.join(spans[:3])}{' and others' * (len(spans) > 3)}"
        )
        yield Finding(
            "straggler",
            f"Rank {ranks[column]} is {format_duration(costs[column] / steps[bins].sum())} late a "
            f"step{step_ranges}, which costs {costs[column] / total:.0%} of the time. "
            f"{_describe_cause(is_input)}",
            _ADVICE[bool(is_input)],
            step=None if bins.all() else int(first_steps[bins.argmax()]),
            rank=ranks[column],
        )
    is_attributed[
        :, [column for column in range(len(ranks)) if column not in reported_columns[:_MAX_REPORTED_RANKS]]
    ] = False
    remaining_delay, remaining_input_delay = (
        (delay * ~is_attributed).sum(0),
        (input_delay * ~is_attributed).sum(),
    )
    is_input = bool(remaining_input_delay >= remaining_delay.sum() / 2)
    if (
        remaining_delay.sum()
        >= (_MIN_SHARED_INPUT_COST if is_input else _MIN_SHARED_COMPUTE_COST) * total
        > 0
    ):
        order = [
            column
            for column in np.argsort(-remaining_delay)
            if remaining_delay[column] >= remaining_delay.max() / 10
        ]
        shares = ", ".join(
            f"rank {ranks[column]} {remaining_delay[column] / total:.0%}" for column in order[:8]
        )
        yield Finding(
            "straggler",
            f"The late rank keeps changing, which costs {remaining_delay.sum() / total:.0%} of the time: "
            f"{shares}. {_describe_cause(is_input)}",
            "Give the loaders more cores. `fastload profile` shows their slowest stage."
            if is_input
            else "A cache will not help. Give the ranks batches of similar size.",
            rank=ranks[order[0]],
        )


def _describe_cause(is_input: bool) -> str:
    return "Input made it late." if is_input else "Its compute made it late, not its input."


def _is_dominant(delay: Floats, seconds: Floats | float, min_fraction: float) -> NDArray[np.bool_]:
    return np.asarray(
        (delay > min_fraction * seconds) & (delay >= _MIN_DELAY_FRACTION * delay.sum(1, keepdims=True))
    )


def _drop_isolated_flags(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Clear each flag that has no flagged neighbor, because a single bin may be noise."""
    padded = np.pad(flags, ((1, 1), (0, 0)))
    return np.asarray(flags & (padded[:-2] | padded[2:]))
