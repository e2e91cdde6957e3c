"""The result of measuring one run, as data and as text."""

import re
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Literal

from fastload.starvation.findings import Finding, collect_findings
from fastload.starvation.findings.finding import format_duration
from fastload.starvation.findings.inputs import explain_unknown_verdict
from fastload.starvation.timeline import RatioRange, Timeline, Totals

__all__ = ["Comparison", "Report", "make_report"]

Verdict = Literal["input_bound", "not_input_bound", "unknown"]

_WIDTH, _MAX_RANKS_SHOWN = 110, 8
_MIN_RANGE_WIDTH = 0.01
_MIN_DISCARDED_SECONDS_SHOWN = 0.05
_DISCARD_DESCRIPTIONS = {
    "between_epochs": "between epochs",
    "after_update": "in pauses after a step's last backward pass and optimizer step",
    "logged_pauses": "in logged validation and checkpoints",
    "framework_sleep": "in mmcv's two-second sleep before each epoch",
}
_CODE_PATTERN = re.compile(r"`[^`]*`")


@dataclass(frozen=True)
class Report:
    """The result of measuring a run. `str(report)` formats it as text.

    Attributes:
        input_bound_ratio: The fraction of the loop's time in which the device waited for input, or None if
            the source records no wait.
        steady_ratio: The same fraction without each epoch's first step.
        verdict: "input_bound", "not_input_bound" or "unknown".
        summary: The verdict as a sentence, with the reason if it is "unknown".
        findings: The problems found. Each has `kind`, `evidence`, `next_step`, `step` and `rank`.
        device: The name of the device that was measured.
        steps: The number of steps measured.
        seconds: The duration of those steps.
        step_seconds: The mean duration of a steady step, or None if there is none.
        startup_seconds: The wait for each epoch's first batch, including the creation of the iterator.
        host_wait_seconds: The host's time inside the loader. On a GPU it overstates the loss, because queued
            work continues meanwhile.
        rank_ratios: Each rank's own steady wait as a fraction of the job's time. It is empty for one rank.
        notes: Limits of the measurement.
        validation: The report for the loaders that do not train, or None.
        ratio_range: The lowest and highest possible `input_bound_ratio` if they differ by more than 0.01, and
            otherwise None.
        max_speedup: The largest speed-up that removing the whole wait could give, or None if unknown.
        discarded_seconds: The time that is excluded from `seconds`, by reason: "between_epochs",
            "after_update", "logged_pauses" or "framework_sleep".
        framework: The training framework that the imported modules or the log show, or None.
    """

    input_bound_ratio: float | None
    steady_ratio: float | None
    verdict: Verdict
    summary: str
    findings: list[Finding]
    device: str
    steps: int
    seconds: float
    step_seconds: float | None
    startup_seconds: float
    host_wait_seconds: float
    rank_ratios: dict[int, float]
    notes: list[str]
    validation: "Report | None" = None
    ratio_range: RatioRange | None = None
    max_speedup: float | None = None
    discarded_seconds: dict[str, float] = field(default_factory=dict)
    framework: str | None = None

    def to_dict(self) -> dict[str, object]:
        """Convert the report to plain values.

        Returns:
            A dict with one item for each attribute, equal to the output of `fastload report --json`.
        """
        return asdict(self)

    def details(self) -> list[str]:
        """Format the measurements that follow the summary.

        Returns:
            One sentence for each of the step time, start-up, discarded time, ranks and validation, if known.
        """
        lines = []
        if self.step_seconds is not None:
            steady = "" if self.steady_ratio is None else f" and waits for {self.steady_ratio:.1%} of that"
            lines.append(f"A steady step takes {format_duration(self.step_seconds)}{steady}.")
        if self.input_bound_ratio is not None and self.startup_seconds:
            lines.append(
                f"Waiting for first batches took {self.startup_seconds:.2f} s; "
                f"the host spent {self.host_wait_seconds:.2f} s in the loader."
            )
        discarded = [
            f"{seconds:,.2f} s {_DISCARD_DESCRIPTIONS[reason]}"
            for reason, seconds in self.discarded_seconds.items()
            if seconds >= _MIN_DISCARDED_SECONDS_SHOWN
        ]
        if discarded:
            lines.append(f"Not counted: {'; '.join(discarded)}.")
        if self.rank_ratios:
            worst = sorted(self.rank_ratios.items(), key=lambda item: -item[1])[:_MAX_RANKS_SHOWN]
            waits = ", ".join(f"rank {rank} {ratio:.1%}" for rank, ratio in sorted(worst))
            lines.append(f"Each rank's own wait: {waits}.")
        if (other := self.validation) and other.input_bound_ratio is not None:
            lines.append(
                "Validation, measured separately, waited "
                f"{_format_ratio(other.input_bound_ratio, other.ratio_range)} of the time "
                f"({other.steps:,} steps in {other.seconds:.2f} s)."
            )
        return lines

    def __str__(self) -> str:
        findings = (f"- {finding.kind}: {finding.evidence} {finding.next_step}" for finding in self.findings)
        lines = [self.summary, *self.details(), *findings, *(f"Note: {note}" for note in self.notes)]
        return "\n".join(map(_wrap_line, lines))


@dataclass(frozen=True)
class Comparison:
    before: Report
    after: Report

    @property
    def speedup(self) -> float | None:
        """The speed-up of a step, including the starts of epochs. It assumes equal batch sizes."""
        before, after = self.before, self.after
        if not (before.seconds and after.seconds):
            return None
        return before.seconds / before.steps / (after.seconds / after.steps)

    @property
    def summary(self) -> str:
        ratios = (report.input_bound_ratio for report in (self.before, self.after))
        change = " to ".join("unknown" if ratio is None else f"{ratio:.1%}" for ratio in ratios)
        speed = "" if self.speedup is None else f", and steps are {self.speedup:.2f}x as fast"
        return f"The input-bound ratio went from {change}{speed}."

    def to_dict(self) -> dict[str, object]:
        return {"before": self.before.to_dict(), "after": self.after.to_dict(), "speedup": self.speedup}

    def __str__(self) -> str:
        return f"{self.summary}\n\nBefore\n{self.before}\n\nAfter\n{self.after}"


def make_report(timeline: Timeline, validation: Timeline | None = None) -> Report:
    start, restarts, rank_delays = timeline.start, timeline.restarts, timeline.rank_delays
    steady, total = timeline.sum_steady_steps(), timeline.sum_all_steps()
    has_waits = timeline.waiting is not None
    ratio = total.ratio if has_waits else None
    ratio_range = None if ratio is None else timeline.compute_ratio_range(total)
    findings = collect_findings(timeline)
    is_stalled = any(finding.kind in ("input_bound", "epoch_start") for finding in findings)
    unknown_reason = explain_unknown_verdict(timeline, is_stalled)
    verdict: Verdict = "unknown" if unknown_reason else "input_bound" if is_stalled else "not_input_bound"
    if ratio_range and ratio_range.high - ratio_range.low <= _MIN_RANGE_WIDTH:
        ratio_range = None
    rank_waits = dict(zip(rank_delays.ranks, rank_delays.waiting.sum(0), strict=True)) if rank_delays else {}
    highest_ratio = ratio_range.high if ratio_range else ratio
    return Report(
        input_bound_ratio=ratio,
        steady_ratio=steady.ratio if has_waits else None,
        verdict=verdict,
        summary=_format_summary(timeline, verdict, unknown_reason, _format_ratio(ratio, ratio_range)),
        findings=findings,
        device=timeline.device,
        steps=total.steps,
        seconds=total.seconds,
        step_seconds=steady.seconds / steady.steps if steady.steps else None,
        startup_seconds=start.waiting + restarts.waiting,
        host_wait_seconds=timeline.host_wait_seconds,
        rank_ratios={rank: Totals(0, wait, steady.seconds).ratio or 0.0 for rank, wait in rank_waits.items()},
        notes=timeline.notes,
        validation=make_report(validation) if validation else None,
        ratio_range=ratio_range,
        max_speedup=None if highest_ratio is None or highest_ratio == 1 else 1 / (1 - highest_ratio),
        discarded_seconds={
            reason: seconds for reason, seconds in timeline.discarded_seconds.items() if seconds
        },
        framework=timeline.framework or None,
    )


def _wrap_line(line: str) -> str:
    """Wrap `line`, but never inside backticks, so that code can be copied."""
    protected = _CODE_PATTERN.sub(lambda match: match[0].replace(" ", "\0"), line)
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return wrapper.fill(protected).replace("\0", " ")


def _format_ratio(ratio: float | None, ratio_range: RatioRange | None) -> str | None:
    if ratio_range:
        return f"{ratio_range.low:.1%} to {ratio_range.high:.1%}"
    return None if ratio is None else f"{ratio:.1%}"


def _format_summary(timeline: Timeline, verdict: Verdict, unknown_reason: str, ratio_text: str | None) -> str:
    total = timeline.sum_all_steps()
    if not total.steps:
        return "No step has been measured."
    extent = f"{total.steps:,} steps in {total.seconds:,.2f} s"
    if ratio_text is None:
        return f"Whether input is the limit is unknown: no wait was recorded ({extent})."
    scope = " this rank" if timeline.is_single_rank else ""
    headline = {
        "input_bound": "Input-bound",
        "not_input_bound": f"Not input-bound, so a cache will not help{scope}",
        "unknown": "Unknown",
    }[verdict]
    subject = "the slowest rank at each step" if timeline.rank_delays else timeline.device
    summary = f"{headline}: {subject} waited for input {ratio_text} of the time ({extent})."
    return f"{summary} {unknown_reason}" if unknown_reason else summary
