"""Reads the sources that `fastload report` accepts."""

from pathlib import Path
from typing import NamedTuple

from fastload.core.errors import SourceError
from fastload.starvation.logs.reader import read_log
from fastload.starvation.report import Report, make_report
from fastload.starvation.timeline import RunTimelines, Timeline
from fastload.starvation.traces.format import SUFFIX
from fastload.starvation.traces.reader import is_trace, read_trace

__all__ = ["Run", "read_run"]


class Run(NamedTuple):
    name: str
    timeline: Timeline
    report: Report


def read_run(path: Path) -> Run:
    """Read a directory of traces, one trace file, or a framework's log."""
    # A pipe can be read only once, so it is not probed for a trace header and is always read as a log.
    is_trace_source = path.is_dir() or (path.is_file() and is_trace(path))
    timelines = read_trace(path) if is_trace_source else RunTimelines(read_log(path), None)
    if timelines is None:
        raise SourceError(f"{path} contains no *{SUFFIX} file. For a framework's log, name the file itself")
    return Run(str(path), timelines.training, make_report(timelines.training, timelines.validation))
