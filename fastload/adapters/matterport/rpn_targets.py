"""The result of `build_rpn_targets`, without computing the IoU of every anchor with every box.

Anchors of one level and ratio form a grid, so their overlap with a box is a row's height times a column's
width. That bounds the IoU of whole rows and columns, and only the few anchors that may matter are computed.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.adapters.matterport.protocols import Array, Config

__all__ = ["AnchorGrids", "compute_rpn_targets"]

_NEGATIVE_IOU, _POSITIVE_IOU, _CROWD_IOU = 0.3, 0.7, 0.001
_TOLERANCE = 1e-9  # The areas of a grid's anchors differ by rounding errors.

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class _Level(NamedTuple):
    row_edges: Floats
    column_edges: Floats
    areas: Floats


class AnchorGrids:
    """The anchors as one grid for each level.

    Raises:
        ValueError: `anchors` does not consist of grids of `shapes`, each (rows, columns, anchors per cell).
    """

    def __init__(self, anchors: Floats, shapes: list[tuple[int, int, int]]) -> None:
        self._starts = list(
            accumulate((rows * columns * cell_size for rows, columns, cell_size in shapes), initial=0)
        )
        if anchors.shape != (self._starts[-1], 4) or anchors.dtype != np.float64:
            raise ValueError(
                f"anchors must be float64 of shape ({self._starts[-1]}, 4), "
                f"got {anchors.dtype} of shape {anchors.shape}"
            )
        self._levels = []
        for start, end, shape in zip(self._starts, self._starts[1:], shapes, strict=False):
            grid = anchors[start:end].reshape(*shape, 4)
            rows, columns, areas = grid[:, :1, :, ::2], grid[:1, :, :, 1::2], _compute_areas(grid)
            is_grid = (grid[..., ::2] == rows).all() and (grid[..., 1::2] == columns).all()
            if not (is_grid and areas.min() > 0 and np.allclose(areas, areas[0, 0], _TOLERANCE / 100, 0)):
                raise ValueError(f"anchors[{start}:{end}] is not a regular grid of shape {shape}")
            self._levels.append(_Level(rows[:, 0].T.copy(), columns[0].T.copy(), areas[0, 0]))

    def find_candidates(self, boxes: Array, threshold: float, include_best: bool) -> tuple[Indices, Indices]:
        """Return the box indices and anchor indices of a superset of the pairs that reach `threshold`.

        With `include_best`, the superset also has each box's best anchors.
        """
        bounds = []
        for rows, columns, areas in self._levels:
            heights, widths = (
                _compute_overlaps(rows, boxes[:, ::2]),
                _compute_overlaps(columns, boxes[:, 1::2]),
            )
            area_sums = (_compute_areas(boxes)[:, None] + areas)[:, :, None]
            intersections = heights * widths.max(2, keepdims=True), widths * heights.max(2, keepdims=True)
            bounds.append([area / (area_sums - area) for area in intersections])
        min_iou = np.full(len(boxes), threshold)
        if include_best:
            min_iou = np.minimum(min_iou, np.max([by_row.max((1, 2)) for by_row, _ in bounds], axis=0))
        box_indices, anchor_indices = [], []
        for start, (by_row, by_column) in zip(self._starts, bounds, strict=False):
            (top, height), (left, width) = (
                _find_true_range(bound >= min_iou[:, None, None] - _TOLERANCE)
                for bound in (by_row, by_column)
            )
            counts, (_, cell_size, columns) = height * width, by_column.shape
            span_indices = np.repeat(np.arange(len(counts)), counts)
            row_offsets, column_offsets = np.divmod(
                np.arange(len(span_indices)) - (counts.cumsum() - counts)[span_indices], width[span_indices]
            )
            box_indices.append(span_indices // cell_size)
            anchor_indices.append(
                start
                + ((top[span_indices] + row_offsets) * columns + left[span_indices] + column_offsets)
                * cell_size
                + span_indices % cell_size
            )
        return np.concatenate(box_indices), np.concatenate(anchor_indices)


def compute_rpn_targets(
    grids: AnchorGrids, anchors: Floats, class_ids: Array, all_boxes: Array, config: Config
) -> tuple[NDArray[np.int32], Floats]:
    """Return the anchors' matches and box deltas, with the same random draws as the original.

    At least one of `class_ids` must be positive.
    """
    crowds, sample_count = all_boxes[class_ids < 0], config.RPN_TRAIN_ANCHORS_PER_IMAGE
    boxes = all_boxes[class_ids > 0] if len(crowds) else all_boxes
    box_indices, anchor_indices = grids.find_candidates(boxes, _NEGATIVE_IOU, include_best=True)
    iou, best = _compute_iou(boxes[box_indices], anchors[anchor_indices]), np.zeros(len(boxes))
    np.maximum.at(best, box_indices, iou)
    positives = np.unique(anchor_indices[(iou >= _POSITIVE_IOU) | (iou == best[box_indices])])
    is_negative = np.ones(len(anchors), bool)
    is_negative[anchor_indices[iou >= _NEGATIVE_IOU]] = is_negative[positives] = False
    if len(crowds):
        box_indices, anchor_indices = grids.find_candidates(crowds, _CROWD_IOU, include_best=False)
        crowd_iou = _compute_iou(crowds[box_indices], anchors[anchor_indices])
        is_negative[anchor_indices[crowd_iou >= _CROWD_IOU]] = False
    positives = _subsample_indices(positives, sample_count // 2)
    match = np.zeros(len(anchors), np.int32)
    negatives = _subsample_indices(np.flatnonzero(is_negative), sample_count - len(positives))
    match[positives], match[negatives] = 1, -1

    chosen = anchors[positives]
    matched = boxes[_compute_iou(boxes[None], chosen[:, None]).argmax(axis=1)]
    (box_centers, box_sizes), (centers, sizes) = (
        _compute_centers_and_sizes(matched),
        _compute_centers_and_sizes(chosen),
    )
    deltas = np.zeros((sample_count, 4))
    deltas[: len(chosen)] = (
        np.hstack([(box_centers - centers) / sizes, np.log(box_sizes / sizes)]) / config.RPN_BBOX_STD_DEV
    )
    return match, deltas


def _subsample_indices(ids: Indices, count: int) -> Indices:
    """Keep at most `count` of `ids`.

    The original drops the result of `np.random.choice`, which is the start of this permutation.
    """
    return ids if len(ids) <= count else np.sort(ids[np.random.permutation(len(ids))[len(ids) - count :]])


def _compute_overlaps(spans: Floats, limits: Array) -> Floats:
    """Return the overlap lengths along one axis, with shape (boxes, anchors per cell, rows or columns).

    `spans` has shape (2, anchors per cell, rows or columns), and `limits` has shape (boxes, 2).
    """
    low, high = limits.T[:, :, None, None]
    return _intersect_intervals(low, high, spans[0], spans[1])


def _intersect_intervals(low: Array, high: Array, other_low: Array, other_high: Array) -> Floats:
    """Return the lengths of the intersections."""
    # These are separate statements, since mypy takes minutes to resolve the overloads of nested ufunc calls.
    start, stop = np.maximum(low, other_low), np.minimum(high, other_high)
    lengths: Floats = np.maximum(stop - start, 0)
    return lengths


def _find_true_range(is_candidate: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    """Return the start and the length of the range that covers all true values along the last axis."""
    flat = is_candidate.reshape(-1, is_candidate.shape[-1])
    first = flat.argmax(1)
    return first, (flat.shape[1] - flat[:, ::-1].argmax(1) - first) * flat.any(1)


def _compute_areas(boxes: Array) -> Array:
    areas: Array = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return areas


def _compute_iou(boxes: Array, anchors: Floats) -> Floats:
    """Use the original's order of floating-point operations, since exact ties decide matches."""
    height, width = (
        _intersect_intervals(
            boxes[..., axis], boxes[..., axis + 2], anchors[..., axis], anchors[..., axis + 2]
        )
        for axis in (0, 1)
    )
    intersections = width * height
    iou: Floats = intersections / (_compute_areas(boxes) + _compute_areas(anchors) - intersections)
    return iou


def _compute_centers_and_sizes(boxes: Array) -> tuple[Array, Array]:
    sizes = boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2] + 0.5 * sizes, sizes
