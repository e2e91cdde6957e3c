"""Counts the instances in a sample or a batch of any framework, from shapes alone."""

from collections.abc import Mapping
from typing import Any

__all__ = ["count_max_instances"]

_BOX_FIELD_NAMES = (
    "boxes",
    "bboxes",
    "bbox",
    "gt_bboxes",
    "gt_boxes",
    "gt_instances",
    "instances",
    "annotations",
)
_MAX_DEPTH, _MAX_ITEMS = 4, 64


def count_max_instances(value: object, depth: int = 0) -> int:
    """Return the highest instance count of any image in `value`, or 0 if unknown. It never syncs a device."""
    if depth > _MAX_DEPTH or hasattr(value, "dtype") or isinstance(value, (str, bytes, int, float)):
        return 0
    if isinstance(value, (list, tuple)):
        # This is a list of COCO annotations.
        if value and isinstance(value[0], Mapping) and "category_id" in value[0]:
            return len(value)
        return max((count_max_instances(item, depth + 1) for item in value[:_MAX_ITEMS]), default=0)
    if isinstance(value, Mapping):
        box_fields = [value[name] for name in _BOX_FIELD_NAMES if name in value]
        return (
            _count_boxes(box_fields[0], depth)
            if box_fields
            else count_max_instances(list(value.values()), depth)
        )
    box_fields = [member for name in _BOX_FIELD_NAMES if (member := getattr(value, name, None)) is not None]
    return _count_boxes(box_fields[0], depth) if box_fields else 0


def _count_boxes(boxes: Any, depth: int) -> int:
    if shape := getattr(boxes, "shape", None):
        return int(shape[-2]) if len(shape) > 1 else 0
    if isinstance(boxes, (list, tuple)) and boxes and len(getattr(boxes[0], "shape", ())) == 2:
        return max(map(len, boxes))  # There is one array for each image.
    if type(boxes).__name__ == "DataContainer" and depth < _MAX_DEPTH:  # mmdet 2 has a list for each device.
        return _count_boxes(boxes.data[0] if isinstance(boxes.data, list) else boxes.data, depth + 1)
    try:
        return len(boxes)
    except (NotImplementedError, TypeError):  # detectron2's Instances has no length without fields.
        return 0
