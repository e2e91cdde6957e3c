"""Findings about waiting for input, and about timers that only appear to show it."""

import re
from collections.abc import Iterator

from fastload.starvation.findings.finding import Finding, format_duration
from fastload.starvation.frameworks import format_remedy
from fastload.starvation.timeline import Timeline

__all__ = ["explain_unknown_verdict", "find_hidden_compute", "find_input_stalls"]

_MIN_INPUT_BOUND_RATIO = 0.1
_MIN_STEPS = 5
_MAX_RATIO_ERROR = 0.02
_COPY_PHASE_PATTERN = re.compile(r"2(gpu|cuda|device)|to_?(gpu|cuda|device)|h2d|copy", re.IGNORECASE)
_MAX_COPY_SECONDS = 0.05  # PCIe transfers about half a gigabyte in this time.


def explain_unknown_verdict(timeline: Timeline, is_stalled: bool) -> str:
    """Return why `timeline` supports no verdict, or "". `is_stalled` is whether a stall was found."""
    if timeline.waiting is None:
        return "The source records no wait."
    if not _has_enough_steps(timeline):
        return f"A verdict needs at least {_MIN_STEPS} steps after the first step or log line."
    if timeline.invalid_reason:
        return timeline.invalid_reason
    ratio_range = timeline.compute_ratio_range(timeline.sum_all_steps())
    if timeline.uncertain_seconds and ratio_range.high - ratio_range.low > _MAX_RATIO_ERROR:
        return (
            f"{timeline.uncertain_seconds:,.2f} s in unusually long steps or after the loader ended may be "
            "training, or may be validation or checkpoints. With StarvationDetector, call discard_step() "
            "before work that is not training."
        )
    if is_stalled:
        return ""
    if timeline.hidden_wait_reason:
        return timeline.hidden_wait_reason
    steady = timeline.sum_steady_steps()
    is_imprecise = timeline.wait_rounding or timeline.unlogged_seconds
    if (
        is_imprecise
        and steady.seconds
        and timeline.compute_ratio_range(steady).high >= _MIN_INPUT_BOUND_RATIO
    ):
        if timeline.unlogged_seconds > timeline.wait_rounding * steady.steps:
            return (
                f"The log's windows do not cover the run. Its clock shows {timeline.unlogged_seconds:,.0f} s "
                "more than they explain, which may be waiting. `fastload watch` measures every step."
            )
        return (
            f"The log rounds each step's wait by up to {format_duration(timeline.wait_rounding)}, so the "
            f"ratio may be on either side of {_MIN_INPUT_BOUND_RATIO:.0%}. `fastload watch` measures it."
        )
    return ""


def find_input_stalls(timeline: Timeline) -> Iterator[Finding]:
    if timeline.waiting is None or timeline.invalid_reason or not _has_enough_steps(timeline):
        return
    start, restarts, steady = timeline.start, timeline.restarts, timeline.sum_steady_steps()
    if steady.seconds and (ratio_range := timeline.compute_ratio_range(steady)).low >= _MIN_INPUT_BOUND_RATIO:
        evidence = (
            f"A step waits {format_duration(steady.waiting / steady.steps)} for input and works for "
            f"{format_duration((steady.seconds - steady.waiting) / steady.steps)}."
        )
        if ratio_range.high < 0.99:
            evidence += f" Without the wait it would be at most {1 / (1 - ratio_range.high):.1f}x as fast."
        yield Finding("input_bound", evidence, format_remedy(timeline.framework))
    # The wait that every step has is not caused by the start of the epoch.
    extra_wait = restarts.waiting - restarts.steps * steady.waiting / max(steady.steps, 1)
    later_seconds = steady.seconds + restarts.seconds
    if extra_wait > _MIN_INPUT_BOUND_RATIO * (later_seconds + start.seconds - start.waiting):
        yield Finding(
            "epoch_start",
            f"The starts of later epochs wait {format_duration(restarts.waiting)} in all, "
            f"{restarts.waiting / later_seconds:.0%} of the time.",
            "With a DataLoader, set persistent_workers=True.",
        )


def _has_enough_steps(timeline: Timeline) -> bool:
    # The first step does not count, because its wait occurs only once however long the training is.
    return timeline.restarts.steps + int(timeline.steps.sum()) >= _MIN_STEPS


def find_hidden_compute(timeline: Timeline) -> Iterator[Finding]:
    for name, seconds in timeline.phases.items():
        mean_seconds = seconds.sum() / max(timeline.steps.sum(), 1)
        if _COPY_PHASE_PATTERN.search(name) and mean_seconds > _MAX_COPY_SECONDS:
            yield Finding(
                "hidden_compute",
                f"{name} takes {format_duration(mean_seconds)} a step, far too long for copying a batch. "
                "A blocking copy first waits for the previous step's kernels, so this is probably compute "
                "time, which a faster copy would not save.",
                "To confirm, call torch.cuda.synchronize() before that timer starts.",
            )
