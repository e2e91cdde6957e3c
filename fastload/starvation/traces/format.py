"""The line types of a trace. Tags and field names are stored in files, so they must not be renamed."""

from typing import Annotated

import msgspec

__all__ = ["FORMAT", "SUFFIX", "Header", "Line", "Loader", "Memory", "NewPeak", "Note", "Steps"]

FORMAT = 2
SUFFIX = ".trace.jsonl"

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Header(msgspec.Struct, tag="fastload trace"):
    format: int
    rank: _Count
    world_size: _Count
    started: float
    launch: str
    """An id shared by all processes under one `fastload watch`. It is empty otherwise."""
    job: str = ""
    """An id shared by all ranks of a process group."""


class Loader(msgspec.Struct, tag="loader"):
    """A later line with the same id replaces this one."""

    id: _Count
    name: str
    is_shuffled: bool = False
    has_gradients: bool = True
    """Whether autograd was on when the loop began."""
    trains: bool = False
    """Whether a backward pass followed one of its batches."""
    framework: str = ""


class Steps(msgspec.Struct, tag="steps"):
    time: float
    device: str
    columns: dict[str, list[_Count]]
    """`loader`, `edge`, and times in microseconds. A column of zeros is left out, except for `wait`."""


class Memory(msgspec.Struct, tag="memory"):
    readings: dict[str, _Count]


class NewPeak(msgspec.Struct, tag="peak"):
    steps_ahead: _Count
    """The number of steps between the last step written before this line and the peak."""
    instances: _Count
    bytes: _Count


class Note(msgspec.Struct, tag="note"):
    text: str
    invalidates: bool = False
    """Whether `text` is a reason why the trace supports no verdict."""


Line = Header | Loader | Steps | Memory | NewPeak | Note
