"""Builds the timelines of one run from a directory of traces, without holding all steps in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

import msgspec
import numpy as np

from fastload.core.errors import SourceError
from fastload.starvation.columns import COLUMNS, CONTINUED
from fastload.starvation.pauses import STEP_COLUMNS, PauseFilter, merge_continued_rows
from fastload.starvation.steps import StepReducer
from fastload.starvation.timeline import Floats, MemoryHistory, Peak, RunTimelines, Timeline
from fastload.starvation.traces.format import (
    FORMAT,
    SUFFIX,
    Header,
    Line,
    Loader,
    Memory,
    NewPeak,
    Note,
    Steps,
)

__all__ = ["is_trace", "list_traces", "read_trace"]

_BLOCK_STEPS = 4096
_CLOCK_TOLERANCE_SECONDS = 1
_MAX_SWITCH_FRACTION = 0.25
_decode_line = msgspec.json.Decoder(Line).decode


@dataclass(eq=False)
class _Trace:
    """The summary that a first pass over one trace file gives."""

    path: Path
    header: Header
    end_time: float
    device: str = "cpu"
    loaders: dict[int, Loader] = field(default_factory=dict)
    steps: Counter[int] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    loader_switch_count: int = 0
    invalid_reason: str = ""

    def has_backward_pass(self) -> bool:
        return any(loader.trains for loader in self.loaders.values())

    def select_training_loaders(self) -> set[int]:
        used = [self.loaders.get(loader_id) or Loader(loader_id, "undescribed") for loader_id in self.steps]
        if trained := {loader.id for loader in used if loader.trains}:
            return trained
        ranked_loaders = sorted(
            used, key=lambda loader: (loader.has_gradients, loader.is_shuffled, self.steps[loader.id])
        )
        return {loader.id for loader in ranked_loaders[-1:]}

    def is_peer_of(self, other: "_Trace") -> bool:
        own_header, other_header = self.header, other.header
        if own_header.job and other_header.job:
            return own_header.job == other_header.job
        overlap = (
            own_header.started <= other.end_time + _CLOCK_TOLERANCE_SECONDS
            and other_header.started <= self.end_time + _CLOCK_TOLERANCE_SECONDS
        )
        return overlap and own_header.world_size == other_header.world_size


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"fastload trace"' in file.readline(100)


def list_traces(directory: Path) -> list[Path]:
    # A process may be killed between making its file and writing to it.
    return [path for path in sorted(directory.glob(f"*{SUFFIX}")) if path.stat().st_size]


def read_trace(path: Path, launch: str | None = None) -> RunTimelines | None:
    """Read the directory's latest run, or the run that the file `path` belongs to.

    With `launch`, only runs under that `fastload watch` count. The result is None if there is no run.
    """
    paths = list_traces(path if path.is_dir() else path.parent)
    # The file was renamed, so the other files in its directory may be unrelated.
    if path.is_file() and path not in paths:
        paths = [path]
    runs = _group_runs(list(map(_scan_trace, paths)))
    if not (runs := [run for run in runs if launch is None or launch in _get_launch_ids(run)]):
        return None
    run = (
        _select_run(runs)
        if path.is_dir()
        else next(run for run in runs if path in [trace.path for trace in run])
    )
    training = _build_timeline(run, is_training=True)
    validating = [trace for trace in run if set(trace.steps) - trace.select_training_loaders()]
    training.notes += list(dict.fromkeys(note for trace in run for note in trace.notes))
    training.invalid_reason = next((trace.invalid_reason for trace in run if trace.invalid_reason), "")
    training_ids = run[0].select_training_loaders()
    frameworks = (loader.framework for loader in run[0].loaders.values() if loader.id in training_ids)
    training.framework = next(frameworks, "")
    if (world_size := run[0].header.world_size) > len(run):
        training.is_single_rank = len(run) == 1
        ranks = ", ".join(str(trace.header.rank) for trace in run)
        training.notes.append(
            f"Of {world_size:,} ranks, only {ranks} left a trace here. Copy the others' files into this "
            "directory."
        )
    if path.is_dir() and len(runs) > 1:
        training.notes.append(
            f"This is the run of {run[0].path.name}. For one of the {len(runs) - 1} others, name a file of "
            "it."
        )
    return RunTimelines(training, _build_timeline(validating, is_training=False) if validating else None)


def _read_lines(path: Path) -> Iterator[Line | None]:
    """Yield each decoded line, or None for a corrupt one. A last line truncated by a kill is skipped."""
    with path.open("rb") as file:
        for text in filter(bytes.strip, file):
            try:
                line = _decode_line(text.removeprefix(b"\xef\xbb\xbf"))
            except (msgspec.DecodeError, UnicodeDecodeError):
                yield from [None] * text.endswith(b"\n")
                continue
            is_valid = not isinstance(line, Steps) or len(set(map(len, line.columns.values()))) == 1
            yield line if is_valid else None


def _scan_trace(path: Path) -> _Trace:
    lines = _read_lines(path)
    if not isinstance(header := next(lines, None), Header):
        raise SourceError(f"{path} does not begin as a fastload trace does")
    if header.format > FORMAT:
        raise SourceError(
            f"{path} has trace format {header.format}; this fastload reads up to {FORMAT}. Upgrade it"
        )
    trace, corrupt_count = _Trace(path, header, header.started), 0
    previous_loader_ids: list[int] = []
    for line in lines:
        corrupt_count += line is None
        if isinstance(line, Steps):
            trace.end_time, trace.device = line.time, line.device
            if loader_ids := line.columns.get("loader"):
                trace.steps.update(loader_ids)
            else:
                trace.steps[0] += _count_steps(line)
            loader_ids = previous_loader_ids[-1:] + (loader_ids or [0])
            trace.loader_switch_count += int(np.count_nonzero(np.diff(loader_ids)))
            previous_loader_ids = loader_ids
        elif isinstance(line, Loader):
            trace.loaders[line.id] = line
        elif isinstance(line, Note) and line.invalidates:
            trace.invalid_reason = line.text
        elif isinstance(line, Note):
            trace.notes.append(line.text)
    if not trace.has_backward_pass() and len(trace.steps) > 1:
        trace.notes.append("No backward pass was seen, so the likeliest loader is reported as training.")
        if trace.loader_switch_count > trace.steps.total() * _MAX_SWITCH_FRACTION:
            trace.invalid_reason = (
                "The loop alternates between loaders, and no backward pass shows which train."
            )
    if corrupt_count:
        trace.notes.append(f"{path.name} has {corrupt_count:,} corrupt lines, whose steps are missing.")
    return trace


def _group_runs(traces: list[_Trace]) -> list[list[_Trace]]:
    runs: list[dict[int, _Trace]] = []
    for trace in sorted(traces, key=lambda trace: trace.header.started):
        candidates = [run for run in reversed(runs) if trace.header.rank not in run]
        # Each node has its own launch id, so an equal id is only a preference.
        candidates.sort(key=lambda run: trace.header.launch not in _get_launch_ids(run.values()))
        peers = next((run for run in candidates if any(map(trace.is_peer_of, run.values()))), None)
        if peers is None:
            runs.append(peers := {})
        peers[trace.header.rank] = trace
    # Sort by the first rank's clock only, because another node's clock may be wrong.
    ordered = [[run[rank] for rank in sorted(run)] for run in runs]
    return sorted(ordered, key=lambda run: run[0].header.started)


def _get_launch_ids(run: Iterable[_Trace]) -> set[str]:
    return {trace.header.launch for trace in run}


def _select_run(runs: list[list[_Trace]]) -> list[_Trace]:
    """Return the latest run. If one launch ran several programs, return the one that trained longest."""
    launch = runs[-1][0].header.launch

    def get_priority(run: list[_Trace]) -> tuple[bool, int]:
        return run[0].has_backward_pass(), run[0].steps.total()

    return (
        max((run for run in runs if run[0].header.launch == launch), key=get_priority) if launch else runs[-1]
    )


def _build_timeline(run: list[_Trace], is_training: bool) -> Timeline:
    reducer = StepReducer([trace.header.rank for trace in run])
    histories = [MemoryHistory(trace.header.rank if trace.header.world_size > 1 else None) for trace in run]
    ranks = [_read_blocks(trace, is_training, history) for trace, history in zip(run, histories, strict=True)]
    for blocks in zip_longest(*ranks, fillvalue=np.empty((0, len(STEP_COLUMNS)))):
        stacked = np.full((len(blocks), max(map(len, blocks)), len(STEP_COLUMNS)), np.nan)
        for rank, block in zip(stacked, blocks, strict=True):
            rank[: len(block)] = block
        reducer.add(stacked)
    timeline = reducer.build_timeline(run[0].device)
    timeline.memory = histories if is_training else []
    return timeline


def _read_blocks(trace: _Trace, is_training: bool, memory: MemoryHistory) -> Iterator[Floats]:
    """Yield blocks of equal size, so that ranks stay aligned, and add memory readings to `memory`."""
    training, count, is_selected = list(trace.select_training_loaders()), 0, True
    pause_filter, unfiltered_rows = PauseFilter(), list[Floats]()
    pending_steps, yielded_count = np.empty((0, len(STEP_COLUMNS))), 0

    def take_steps() -> Floats:
        new_steps = pause_filter.filter_rows(np.vstack([np.empty((0, len(COLUMNS))), *unfiltered_rows]))
        unfiltered_rows.clear()
        return merge_continued_rows(np.vstack([pending_steps, new_steps]))

    for line in _read_lines(trace.path):
        if isinstance(line, Steps):
            zeros = np.zeros(_count_steps(line))
            rows = np.array([line.columns.get(name, zeros) for name in ("loader", *COLUMNS)], float).T
            rows[:, 2:] /= 1e6
            selected = np.isin(rows[:, 0], training) == is_training
            is_selected, rows = bool(selected[-1:].all()), rows[selected, 1:]
            is_step = rows[:, 0].astype(int) & CONTINUED == 0
            if not count:  # A row that precedes the first step has no step to continue.
                rows = rows[np.cumsum(is_step) > 0]
            count += int(is_step.sum())
            unfiltered_rows.append(rows)
            # The last step stays pending, because a later line may continue it.
            while count - yielded_count > _BLOCK_STEPS:
                steps = take_steps()
                yield steps[:_BLOCK_STEPS]
                pending_steps, yielded_count = steps[_BLOCK_STEPS:], yielded_count + _BLOCK_STEPS
        elif isinstance(line, Memory) and is_selected:
            memory.add(count, line.readings)
        elif isinstance(line, NewPeak) and is_selected:
            memory.add_peak(Peak(count + line.steps_ahead, line.instances, line.bytes))
    if count > yielded_count:
        yield take_steps()


def _count_steps(steps: Steps) -> int:
    return len(next(iter(steps.columns.values())))
