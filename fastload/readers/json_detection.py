"""Identifies the format of a JSON file by its keys."""

import re
from pathlib import Path

from fastload.core.errors import SourceError

__all__ = [
    "UNSUPPORTED_FORMATS",
    "build_unsupported_format_error",
    "detect_json_format",
    "detect_unsupported_format",
]

_MAX_PROBE_BYTES = 1 << 20
_DISTINCTIVE_KEY = re.compile(
    rb'"(?:(?P<coco>images|annotations|licenses)|(?P<labelme>shapes|imageData|imagePath)'
    rb'|(?P<via>_via_settings|_via_img_metadata|regions|fileref|base64_img_data))"\s*:'
)
# A file is in one of these formats if it has all of the format's keys.
_UNSUPPORTED_FORMAT_KEYS = {
    "COCO panoptic": (b"segments_info",),
    "COCO captions": (b"image_id", b"caption"),
    "SA-1B": (b"image", b"annotations", b"predicted_iou"),
    "VIA 3": (b"project", b"pid", b"fname"),
    "Label Studio JSON": (b"annotations", b"result", b"from_name"),
    "Datumaro JSON": (b"categories", b"items", b"label_id"),
}
UNSUPPORTED_FORMATS = (*_UNSUPPORTED_FORMAT_KEYS, "CVAT XML")


def detect_json_format(path: Path) -> str | None:
    """Return a reader's format or one of UNSUPPORTED_FORMATS, from the start of the file."""
    with open(path, "rb") as file:
        data = file.read(_MAX_PROBE_BYTES)
    match = _DISTINCTIVE_KEY.search(data)
    if match and match.lastgroup != "coco":
        return match.lastgroup
    if match and (b'"category_id"' in data or b'"file_name"' in data) and b'"images"' in data:
        return "coco"
    # Label Studio's notes.json has only categories. So has the start of a COCO file with very many of them.
    is_coco = match or (len(data) == _MAX_PROBE_BYTES and b'"categories"' in data)
    return detect_unsupported_format(data) or ("coco" if is_coco else None)


def detect_unsupported_format(data: bytes) -> str | None:
    return next(
        (
            name
            for name, keys in _UNSUPPORTED_FORMAT_KEYS.items()
            if all(b'"%s"' % key in data for key in keys)
        ),
        None,
    )


def build_unsupported_format_error(path: Path, format_name: str) -> SourceError:
    return SourceError(
        f"{path} is in the {format_name} format, which is not supported; export or convert it to COCO "
        "instances"
    )
