"""The options for reading a source. A cache stores them, so that `verify` reads its source alike."""

from typing import Literal

import msgspec

__all__ = ["ReadOptions"]


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Each field except `limit` is the command-line option of the same name. docs/formats.md has them all."""

    format: str | None = None
    images: str | None = None
    split: str | None = None
    classes: list[str] | None = None
    """The lines of the class list. Background entries are included, because they occupy class indices."""
    class_attribute: str | None = None
    csv_columns: str | None = None
    mask_values: Literal["instances", "classes"] | None = None
    keep_crowds: bool = False
    exif: Literal["auto", "apply", "ignore"] = "auto"
    max_size: int | None = None
    limit: int | None = None
    """The maximum number of images to read, from the start of the source."""
