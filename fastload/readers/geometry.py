"""Determines the orientation that an image's labels refer to, and the size of its sample."""

from typing import NamedTuple

from fastload.core.errors import SourceError
from fastload.readers.images import Header, Size
from fastload.readers.options import ReadOptions

__all__ = ["ImageGeometry", "build_orientation_error", "choose_geometry", "compute_downscaled_size"]


class ImageGeometry(NamedTuple):
    orientation: int
    """The EXIF orientation to apply. The value 1 leaves the image unchanged."""
    full_size: Size
    """The size after `orientation` is applied. The labels' coordinates refer to it."""
    size: Size
    """The size after --max-size is applied."""

    @property
    def is_downscaled(self) -> bool:
        return self.size != self.full_size


def choose_geometry(
    name: str,
    header: Header,
    declared_size: Size | None,
    tool_applies_exif: bool | None,
    options: ReadOptions,
) -> ImageGeometry:
    """Choose the orientation from `options.exif`, else from `declared_size`, else from `tool_applies_exif`.

    Args:
        name: The image's path, for error messages.
        header: The image file's size and EXIF orientation.
        declared_size: The size according to the labels, if they have one.
        tool_applies_exif: Whether the labelling tool displayed the rotated image. None means unknown.
        options: The options that the source is read with.
    """
    stored_size, orientation = header
    rotated_size = (stored_size[1], stored_size[0]) if orientation > 4 else stored_size
    if declared_size not in (None, stored_size) and (
        declared_size != rotated_size or options.exif == "ignore"
    ):
        raise SourceError(
            f"{name} is {stored_size[1]}x{stored_size[0]} but its annotation says "
            f"{declared_size[1]}x{declared_size[0]}"
            + ("; it was labelled with its EXIF rotation applied" if declared_size == rotated_size else "")
        )
    if options.exif != "auto":
        applies_exif = options.exif == "apply"
    elif declared_size and rotated_size != stored_size:
        applies_exif = declared_size == rotated_size
    elif tool_applies_exif is None and orientation != 1:
        raise build_orientation_error(name, orientation)
    else:
        applies_exif = bool(tool_applies_exif)
    size = rotated_size if applies_exif else stored_size
    return ImageGeometry(
        orientation if applies_exif else 1, size, compute_downscaled_size(size, options.max_size)
    )


def build_orientation_error(name: str, orientation: int) -> SourceError:
    return SourceError(
        f"{name} has EXIF orientation {orientation}, and the labels do not show whether it was applied; "
        "compare `fastload inspect --preview` with --exif apply and --exif ignore, and pass the correct one"
    )


def compute_downscaled_size(size: Size, max_size: int | None) -> Size:
    if max_size is None or max(size) <= max_size:
        return size
    height, width = (max(1, round(side * max_size / max(size))) for side in size)
    return height, width
