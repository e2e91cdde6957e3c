"""Writes the trace file of one process."""

import logging
import os
import time
import uuid
from collections import deque
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from fastload.starvation.columns import COLUMNS
from fastload.starvation.timeline import Floats
from fastload.starvation.traces.format import FORMAT, SUFFIX, Header, Line, Loader, Note, Steps
from fastload.torch_utils.ranks import get_job_name, get_rank_and_world_size

__all__ = ["DIRECTORY_VARIABLE", "LAUNCH_VARIABLE", "TraceWriter", "get_trace_writer"]

DIRECTORY_VARIABLE, LAUNCH_VARIABLE = "FASTLOAD_WATCH", "FASTLOAD_WATCH_ID"

_MAX_QUEUED_LINES = 2000


class TraceWriter:
    """`add` only queues a line, and `write` appends the queue to the file. A failure ends the trace."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._start_time = directory, time.time()
        self._path: Path | None = None
        self._rank_and_world_size = _read_integer_variable("RANK", 0), _read_integer_variable("WORLD_SIZE", 1)
        self._lines: deque[bytes] = deque()
        self._loaders: dict[int, Loader] = {}
        self._written_descriptions: dict[int, bytes] = {}
        self._has_failed, self._job = False, ""
        self._is_invalid = False

    def register_loader(self, loader: Loader) -> None:
        self._loaders[loader.id] = loader
        self._rank_and_world_size = get_rank_and_world_size() or self._rank_and_world_size
        self._job = self._job or get_job_name()

    def add(self, line: Line) -> None:
        if len(self._lines) >= _MAX_QUEUED_LINES:
            self._fail("the disk does not respond")
        if not self._has_failed:
            self._lines.append(msgspec.json.encode(line) + b"\n")

    def invalidate(self, reason: str) -> None:
        if not self._is_invalid:
            self._is_invalid = True
            self.add(Note(reason, invalidates=True))

    def add_steps(self, block: Floats, device: str) -> None:
        """Queue the steps in `block`. Each row is a loader's id followed by the values of `COLUMNS`."""
        for loader in list(self._loaders.values()):
            if self._written_descriptions.get(loader.id) != (description := msgspec.json.encode(loader)):
                self._written_descriptions[loader.id] = description
                self.add(loader)
        numbers = np.hstack([block[:, :2], np.maximum(block[:, 2:] * 1e6 + 0.5, 0)]).astype(np.int64)
        named_columns = zip(("loader", *COLUMNS), numbers.T, strict=True)
        columns = {name: values.tolist() for name, values in named_columns if name == "wait" or values.any()}
        self.add(Steps(round(time.time(), 3), device, columns))

    def write(self) -> None:
        if self._has_failed or not self._lines:
            return
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if self._path is None:
            header = Header(
                FORMAT,
                *self._rank_and_world_size,
                self._start_time,
                os.environ.get(LAUNCH_VARIABLE, ""),
                self._job,
            )
            lines.insert(0, msgspec.json.encode(header) + b"\n")
            # The random suffix prevents one run from overwriting another.
            timestamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(self._start_time))
            self._path = self._directory / f"{timestamp}-rank{header.rank}-{uuid.uuid4().hex[:6]}{SUFFIX}"
        try:
            with self._path.open("ab") as file:
                file.writelines(lines)
        except OSError as error:
            self._fail(str(error))

    def _fail(self, reason: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            logging.getLogger("fastload").warning(
                "fastload: the trace in %s ends here: %s", self._directory, reason
            )


def _read_integer_variable(variable: str, default: int) -> int:
    """Return `default` unless the variable is a count. A script may reuse the name, or set it to -1."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def get_trace_writer(directory: Path) -> TraceWriter:
    """Return this process's writer for `directory`. All loaders of a process share one file."""
    return _create_writer(directory, os.getpid())


@cache
def _create_writer(directory: Path, process_id: int) -> TraceWriter:
    return TraceWriter(directory)
