"""Executes the commands of one output image on the CPU."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from fastload.augmentation.affine import Floats, transform_boxes
from fastload.augmentation.rendering import library_kernels
from fastload.augmentation.rendering.commands import Commands
from fastload.augmentation.rendering.kernel_selection import Box, load_kernels
from fastload.augmentation.rendering.library_kernels import get_region
from fastload.augmentation.sources import Planes, Source
from fastload.augmentation.tables import (
    BLEND,
    COLOR_MATRIX,
    CONVERT,
    FILL,
    FLOAT_BUFFER,
    HSV,
    MAIN_BUFFER,
    PAINT,
    PARTNER_BUFFER,
)
from fastload.memory.buffer_pool import BufferPool

__all__ = ["render_image"]


class _Buffers(dict[int, Planes]):
    """The output, and intermediate buffers of its shape that are allocated on first use."""

    def __init__(self, output: Planes, pool: BufferPool) -> None:
        super().__init__({FLOAT_BUFFER if output.dtype == np.float32 else MAIN_BUFFER: output})
        self._shape, self._pool = output.shape, pool

    def __missing__(self, buffer: int) -> Planes:
        self[buffer] = self._pool.allocate(self._shape, np.uint8)
        return self[buffer]


def render_image(
    commands: Commands, sample: int, sources: Sequence[Source], output: Planes, pool: BufferPool
) -> None:
    """Write image `sample` to the top left of the contiguous `output`, and leave the rest unchanged."""
    buffers, kernels = _Buffers(output, pool), load_kernels()
    first_row = commands.starts[sample]
    for row in range(first_row, commands.starts[sample + 1]):
        kind, parameters = commands.kind.item(row), commands.parameters[row]
        box: Box = tuple(commands.box[row].tolist())
        if kind == FILL and row > first_row and _repeats_previous_fill(commands, row):
            continue
        image = buffers[commands.buffer.item(row)]
        target, target_box = image, box
        if commands.is_rotated.item(
            row
        ):  # Work on a copy of the box, of which only the covered pixels return.
            target_box = (0, 0, box[2] - box[0], box[3] - box[1])
            target = pool.allocate((3, target_box[3], target_box[2]), image.dtype)
            if kind in (HSV, COLOR_MATRIX):
                target[:] = get_region(image, box)
        region = get_region(target, target_box)
        if kind == PAINT:
            pixels = sources[commands.source.item(row)].read_pixels()
            _paint_source(
                pixels, tuple(commands.window[row].tolist()), commands.inverse[row], target, target_box, pool
            )
            if target.dtype == np.float32 and parameters[:6].tolist() != [1, 1, 1, 0, 0, 0]:
                _map_values(region, parameters, region)
        elif kind == FILL:
            region[...] = parameters[3:6, None, None].astype(region.dtype)
        elif kind == HSV:
            kernels.adjust_hsv(target, target_box, parameters)  # type: ignore[arg-type]
        elif kind == COLOR_MATRIX:
            kernels.multiply_colors(target, target_box, parameters)  # type: ignore[arg-type]
        elif kind == BLEND:
            main, partner = (get_region(buffers[buffer], box) for buffer in (MAIN_BUFFER, PARTNER_BUFFER))
            for first, second, plane in zip(main, partner, region, strict=True):
                cv2.addWeighted(first, parameters[0], second, 1 - parameters[0], 0, plane)
        elif kind == CONVERT:
            _map_values(get_region(buffers[MAIN_BUFFER], box), parameters, region)
        if target is not image:
            kernels.copy_covered(target, commands.inverse[row], commands.bounds[row], image, box)


def _repeats_previous_fill(commands: Commands, row: int) -> bool:
    """Return whether the previous command has filled this one's box with the same colour."""
    previous_box, box = commands.box[row - 1 : row + 1].tolist()
    return (
        commands.kind.item(row - 1) == FILL
        and not commands.is_rotated.item(row - 1)
        and commands.buffer.item(row - 1) == commands.buffer.item(row)
        and commands.parameters[row - 1].tolist() == commands.parameters[row].tolist()
        and all(
            previous_box[axis] <= box[axis] and box[axis + 2] <= previous_box[axis + 2] for axis in (0, 1)
        )
    )


def _map_values(source: Planes, parameters: Floats, output: Planes) -> None:
    for channel in range(3):
        gain, offset = parameters[channel], parameters[channel + 3]
        cv2.addWeighted(source[channel], gain, source[channel], 0, offset, output[channel], cv2.CV_32F)


def _paint_source(
    source: Planes, window: Box, inverse: Floats, output: Planes, box: Box, pool: BufferPool
) -> None:
    (x_step, x_skew, x_start), (y_skew, y_step, y_start) = inverse.tolist()
    if x_skew or y_skew:
        return _paint_rotated(source, window, inverse, get_region(output, box), pool)
    if abs(x_step) == abs(y_step) == 1 and max(abs(x_start % 1 - 0.5), abs(y_start % 1 - 0.5)) < 1e-5:
        width, height = box[2] - box[0], box[3] - box[1]
        left, top = int(x_start) - (x_step < 0) * (width - 1), int(y_start) - (y_step < 0) * (height - 1)
        region = get_region(source, (left, top, left + width, top + height))
        return library_kernels.copy_region(region, y_step < 0, x_step < 0, get_region(output, box))
    kernels = load_kernels() if source.dtype == np.uint8 else library_kernels
    kernels.resample(source, window, inverse, output, box)  # type: ignore[arg-type]


def _paint_rotated(source: Planes, window: Box, inverse: Floats, output: Planes, pool: BufferPool) -> None:
    """Blur the part of `window` that `output` shows as far as it shrinks, and sample that bilinearly."""
    radii = np.hypot(inverse[:, 0], inverse[:, 1]).clip(1)
    corners = np.array([[0, 0, output.shape[2] - 1, output.shape[1] - 1]], np.float64)
    extent = transform_boxes(corners, inverse[None])[0]
    starts = (extent[:2] - radii - 2).clip(window[:2], np.subtract(window[2:], 1)).astype(int)
    stops = (extent[2:] + radii + 2).clip(starts + 1, window[2:]).astype(int)
    if max(*(stops - starts), *output.shape) > library_kernels.MAX_WARP_SIDE:
        raise ValueError(f"cannot rotate an image with a side over {library_kernels.MAX_WARP_SIDE} pixels")
    region = get_region(source, (*starts, *stops))
    if radii.max() > 1 + 1e-6:
        taps = [1 - abs(np.arange(1 - math.ceil(radius), math.ceil(radius))) / radius for radius in radii]
        x_taps, y_taps = (weights / weights.sum() for weights in taps)
        blurred = pool.allocate(region.shape, region.dtype)
        for plane, target in zip(region, blurred, strict=True):
            cv2.sepFilter2D(plane, -1, x_taps, y_taps, target, borderType=cv2.BORDER_REPLICATE)
        region = blurred
    library_kernels.warp_bilinear(region, inverse - [[0, 0, starts[0]], [0, 0, starts[1]]], output)
