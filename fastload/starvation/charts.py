"""Renders a run's charts as SVG. The charts contain no text from a log, so they need no escaping."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from fastload.starvation.sources import Run
from fastload.starvation.timeline import Floats, Timeline, sum_bins

__all__ = ["render_charts"]

_MAX_POINTS, _MAX_LINES = 300, 8
_MEMORY_LABELS = {
    "host": "host, with workers",
    "swap": "swap",
    "device": "device, between steps",
    "peak": "device peak",
}
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def render_charts(run: Run) -> Iterator[tuple[str, str | None]]:
    """Yield each chart's title with its SVG, or with None if the run recorded no data for it."""
    timeline = run.timeline
    has_steps = len(timeline.steps) > 0
    has_memory = any(
        len(history.get_series(name)[0]) for history in timeline.memory for name in _MEMORY_LABELS
    )
    yield "Step time", _render_svg(_draw_step_time, run) if has_steps else None
    yield (
        "Input wait per rank",
        _render_svg(_draw_waits, run) if has_steps and timeline.waiting is not None else None,
    )
    yield "Memory", _render_svg(_draw_memory, run) if has_memory else None


def _render_svg(draw: Callable[[Axes, Run], None], run: Run) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, 2.5))
        # Every chart has the same axes rectangle, so that their step axes are aligned.
        axes = figure.add_axes((0.08, 0.18, 0.67, 0.78))
        draw(axes, run)
        axes.set_xlabel("step")
        if len(steps := run.timeline.last_step) > 1:
            margin = (steps[-1] - steps[0]) / 30
            axes.set_xlim(steps[0] - margin, steps[-1] + margin)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        if axes.lines:
            axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _draw_step_time(axes: Axes, run: Run) -> None:
    timeline = run.timeline
    _plot_step_means(axes, timeline, timeline.seconds, "whole step")
    if timeline.waiting is not None:
        _plot_step_means(axes, timeline, timeline.waiting, "input wait")
    for finding in run.report.findings:
        if finding.kind == "slowdown" and finding.step:
            axes.axvline(finding.step, color="grey", linestyle=":", label="slowdown")
    axes.set_ylabel("milliseconds")


def _draw_waits(axes: Axes, run: Run) -> None:
    timeline, rank_delays = run.timeline, run.timeline.rank_delays
    assert timeline.waiting is not None
    if rank_delays and len(rank_delays.ranks) > _MAX_LINES:
        rows_per_point = _get_rows_per_point(timeline)
        waits = (
            1000
            * sum_bins(rank_delays.waiting, rows_per_point)
            / sum_bins(timeline.steps, rows_per_point)[:, None]
        )
        extent = (timeline.last_step[0], timeline.last_step[-1] + 1, len(rank_delays.ranks) - 0.5, -0.5)
        image = axes.imshow(
            waits.T, aspect="auto", interpolation="none", extent=extent, cmap="Oranges", vmin=0
        )
        axes.figure.colorbar(image, axes.inset_axes((1.02, 0, 0.02, 1)), label="milliseconds")
        ticks = range(0, len(rank_delays.ranks), -(-len(rank_delays.ranks) // _MAX_LINES))
        axes.set_yticks(ticks, [f"rank {rank_delays.ranks[tick]}" for tick in ticks])
        return
    if rank_delays:
        for rank, waiting in zip(rank_delays.ranks, rank_delays.waiting.T, strict=True):
            _plot_step_means(axes, timeline, waiting, f"rank {rank}")
    else:
        _plot_step_means(axes, timeline, timeline.waiting, "this process")
    axes.set_ylabel("milliseconds")


def _draw_memory(axes: Axes, run: Run) -> None:
    for name, label in _MEMORY_LABELS.items():
        history = max(run.timeline.memory, key=lambda history: history.get_series(name)[1].max(initial=0))
        steps, values = history.get_series(name)
        if values.any():
            rank_suffix = "" if history.rank is None else f"\n(highest: rank {history.rank})"
            axes.plot(steps, values / 1e9, marker=".", markersize=3, linewidth=1, label=label + rank_suffix)
    axes.set_ylabel("GB")


def _plot_step_means(axes: Axes, timeline: Timeline, seconds: Floats, label: str) -> None:
    rows_per_point = _get_rows_per_point(timeline)
    steps = sum_bins(timeline.steps, rows_per_point)
    x = sum_bins(timeline.last_step * timeline.steps, rows_per_point) / steps
    y = np.maximum(1000 * sum_bins(seconds, rows_per_point) / steps, 0)
    # Break the line at each gap in the steps. A continuous line would show values that were not measured.
    gaps = np.flatnonzero(np.diff(x) > 5 * np.median(steps)) + 1
    x, y = np.insert(x, gaps, np.nan), np.insert(y, gaps, np.nan)
    axes.plot(x, y, marker=".", markersize=3 if len(x) > 1 else 10, linewidth=1, label=label)


def _get_rows_per_point(timeline: Timeline) -> int:
    return -(-len(timeline.steps) // _MAX_POINTS)
