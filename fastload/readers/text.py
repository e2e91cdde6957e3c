"""Decodes annotation files as text and as JSON, with errors that name the file."""

import codecs
import re
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from fastload.core.errors import SourceError

__all__ = [
    "Coordinate",
    "Length",
    "decode_json",
    "decode_text",
    "escape_control_characters",
    "escape_surrogates",
    "read_first_line",
]

T = TypeVar("T")
Length = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Coordinate = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]

# C0 and C1 controls, line separators, bidirectional overrides and surrogates.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_PROBE_BYTES = 8192


def escape_surrogates(text: str) -> str:
    """Make a file name that is not UTF-8, as archives from other systems contain, encodable."""
    return text.encode(errors="backslashreplace").decode()


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret with backslash escapes."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def read_first_line(path: Path) -> str:
    """Return the first line of `path` that is neither empty nor a comment, to identify the file's type."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = map(str.strip, file.read(_MAX_PROBE_BYTES).splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def decode_text(data: bytes, path: str | Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def decode_json(data: bytes, path: Path, result_type: type[T], format_name: str) -> T:
    """Decode `data` as `result_type` without copying it, because it can be gigabytes."""
    view = memoryview(data)[len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0 :]
    try:
        # Exporters write 480.0 or "480" for a height, which strict mode rejects.
        return msgspec.json.decode(view, type=result_type, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        decode_text(data, path)  # A wrong encoding has its own error message.
        if isinstance(error, msgspec.ValidationError):
            raise SourceError(f"{path} is not a {format_name} file: {error}") from error
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise SourceError(f"{path} is not valid JSON: {cause}{_format_excerpt(view, error)}") from error


def _format_excerpt(data: memoryview, error: Exception) -> str:
    """Quote the text at the error's byte offset, which is hard to look up in a file of one long line."""
    if not (match := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    offset = int(match[1])
    return f", near {bytes(data[max(offset - 20, 0) : offset + 20]).decode(errors='ignore')!r}"
