"""Parses the rows of YOLO label files.

A row has a class index followed by a box, a polygon, or a box with keypoints. Its length alone does not tell
which, so the layout is inferred from all rows of a split.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastload.readers.limits import MAX_KEYPOINTS

__all__ = ["RowLayout", "YoloLabel", "infer_row_layout", "parse_row"]

_MAX_RELATIVE_COORDINATE = 2  # Coordinates are fractions of the image's size, and a shape may exceed it.
_VISIBILITY_FLAGS = (0, 1, 2)


class YoloLabel(NamedTuple):
    class_index: int
    coordinates: Sequence[float]
    """Four values are the center and the size of a box, and more are the vertices of a polygon."""
    keypoints: Sequence[float] = ()
    """The x, y and visibility of each keypoint, flattened."""


class RowLayout(NamedTuple):
    keypoint_count: int = 0
    values_per_keypoint: int = 3
    has_extra_column: bool = False
    """Whether a box may be followed by a confidence or a track id, as FiftyOne and CVAT can write it."""

    @property
    def pose_length(self) -> int:
        """The number of values in a row with keypoints, including the class index."""
        return 5 + self.keypoint_count * self.values_per_keypoint


def infer_row_layout(rows: Iterable[Sequence[float]], keypoint_shape: tuple[int, int] | None) -> RowLayout:
    """Return the layout of most rows. `keypoint_shape` is the YAML's `kpt_shape`, which may be unused."""
    long_rows = [row for row in rows if len(row) > 6]
    if not long_rows:
        return RowLayout(*keypoint_shape) if keypoint_shape else RowLayout(has_extra_column=True)
    if keypoint_shape:
        layout = RowLayout(*keypoint_shape)
        pose_count = sum(len(row) == layout.pose_length for row in long_rows)
        # A row of even length cannot be a polygon, so the labels were meant to have keypoints.
        if 2 * pose_count >= len(long_rows) or all(len(row) % 2 == 0 for row in long_rows):
            return layout
    # Label Studio writes keypoints without a YAML file. They are recognized by their visibility flags.
    ((length, _),) = Counter(map(len, long_rows)).most_common(1)
    pose_rows = [
        row for row in long_rows if len(row) == length and set(row[7::3]).issubset(_VISIBILITY_FLAGS)
    ]
    keypoint_count, remainder = divmod(length - 5, 3)
    is_pose = not remainder and keypoint_count <= MAX_KEYPOINTS and 2 * len(pose_rows) > len(long_rows)
    # The flags 0 and 1 could be a polygon's coordinates on the image's border, but 2 could not.
    if is_pose and (length % 2 == 0 or keypoint_count > 4 or any(2 in row[7::3] for row in pose_rows)):
        return RowLayout(keypoint_count)
    return RowLayout()


def parse_row(row: Sequence[float], layout: RowLayout) -> YoloLabel:
    """Raise ValueError if `row`, whose first value is a valid class index, does not fit `layout`."""
    coordinates, keypoints = row[1:], list[float]()
    if layout.keypoint_count and len(row) == layout.pose_length:
        coordinates, keypoints = row[1:5], _parse_keypoints(row[5:], layout.values_per_keypoint)
    elif layout.has_extra_column and len(row) == 6:
        coordinates = row[1:5]
    elif layout.keypoint_count and len(row) != 5:
        raise ValueError(
            f"{len(row) - 1} numbers follow the class, where a box with {layout.keypoint_count} keypoints "
            f"has {layout.pose_length - 1}"
        )
    elif len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(
            f"{len(coordinates)} numbers follow the class, where a box has 4 and a polygon has pairs"
        )
    if not all(abs(value) <= _MAX_RELATIVE_COORDINATE for value in (*coordinates, *keypoints)):
        raise ValueError("coordinates must be fractions of the image's size, and not pixels")
    if len(coordinates) == 4 and min(coordinates[2:]) < 0:
        raise ValueError("the box has a negative size")
    return YoloLabel(int(row[0]), coordinates, keypoints)


def _parse_keypoints(values: Sequence[float], values_per_keypoint: int) -> list[float]:
    if values_per_keypoint == 3:
        return list(values)
    # Without a visibility flag, an unlabelled keypoint is written as negative or as (0, 0).
    points = zip(values[::2], values[1::2], strict=True)
    return [value for x, y in points for value in ((0, 0, 0) if min(x, y) < 0 or x == y == 0 else (x, y, 2))]
