"""The separable antialiased resampler in Numba.

Weighted sums of whole rows vectorise, and sums along a row do not. A strip of output rows is therefore
filtered vertically, transposed, filtered in the same way again, and transposed back, within the CPU's cache.
"""

import math

import numpy as np
from numpy import float32, int32, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from fastload.augmentation.affine import Floats
from fastload.augmentation.rendering.kernel_selection import Box, Bytes
from fastload.augmentation.rendering.numba_support import BLOCK_SIDE, compile_kernel, transpose_block

__all__ = ["resample"]

_WEIGHT_SUM = 65535
_STRIP_HEIGHT = 64


@compile_kernel
def _compute_taps(
    start: float, step: float, count: int, low: int, high: int
) -> tuple[NDArray[uint32], NDArray[uint16]]:
    """Return the first source index of each output pixel, and the weights, of shape (taps, `count`)."""
    radius = max(abs(step), 1.0)
    tap_count = min(math.ceil(2 * radius), high - low)
    firsts, weights = np.empty(count, uint32), np.empty((tap_count, count), uint16)
    distances, totals = np.empty(count, float32), np.zeros(count, float32)
    for index in range(count):
        center = start + step * index
        first = max(min(math.floor(center - radius + 0.5), high - tap_count), low)
        firsts[index], distances[index] = first, (first + 0.5 - center) / radius
    sums = np.empty((tap_count, count), float32)
    for tap in range(tap_count):
        offset = float32(tap / radius)
        for index in range(count):
            totals[index] += max(float32(1) - abs(distances[index] + offset), float32(1e-9))
            sums[tap, index] = totals[index]
    # Rounding the running sum makes the weights add up exactly, so a constant image stays constant.
    previous = np.zeros(count, int32)
    for tap in range(tap_count):
        for index in range(count):
            rounded = int32(sums[tap, index] / totals[index] * float32(_WEIGHT_SUM) + float32(0.5))
            weights[tap, index], previous[index] = rounded - previous[index], rounded
    return firsts, weights


@compile_kernel
def _weigh_value(value: uint8, weight: uint16) -> uint16:
    """Return the product with 8 fractional bits, in a form that compiles to one 16-bit multiplication."""
    return uint16(uint32(uint16(value << 8)) * uint32(weight) >> 16)


@compile_kernel
def _filter_rows(
    source: Bytes,
    left: int,
    firsts: NDArray[uint32],
    weights: NDArray[uint16],
    start: int,
    output: Bytes,
    width: int,
) -> None:
    """Compute the rows of `output` from the taps at `start` and after, on `width` columns from `left`."""
    tap_count = len(weights)
    bias = uint16(128 + tap_count // 2)  # For rounding, and for what each product truncates.
    sums = np.empty(0 if 2 <= tap_count <= 4 else width, uint32)
    flat, stride = source.reshape(-1), uint64(source.shape[1])
    for y in range(min(len(output), len(firsts) - start)):
        row0 = uint64(firsts[start + y]) * stride + uint64(left)
        row1, row2, row3 = row0 + stride, row0 + stride + stride, row0 + stride * uint64(3)
        weight0, weight1 = weights[0, start + y], weights[min(1, tap_count - 1), start + y]
        if tap_count == 2:
            for x in range(uint64(width)):
                output[y, x] = (
                    uint16(
                        bias + _weigh_value(flat[row0 + x], weight0) + _weigh_value(flat[row1 + x], weight1)
                    )
                    >> 8
                )
        elif tap_count == 3:
            weight2 = weights[2, start + y]
            for x in range(uint64(width)):
                total = bias + _weigh_value(flat[row0 + x], weight0) + _weigh_value(flat[row1 + x], weight1)
                output[y, x] = uint16(total + _weigh_value(flat[row2 + x], weight2)) >> 8
        elif tap_count == 4:
            weight2, weight3 = weights[2, start + y], weights[3, start + y]
            for x in range(uint64(width)):
                total = bias + _weigh_value(flat[row0 + x], weight0) + _weigh_value(flat[row1 + x], weight1)
                total += _weigh_value(flat[row2 + x], weight2) + _weigh_value(flat[row3 + x], weight3)
                output[y, x] = uint16(total) >> 8
        else:
            sums[:] = 1 << 15  # Many truncated products would add up to a visible error, so use 32 bits.
            for tap in range(tap_count):
                row, weight = row0 + stride * uint64(tap), weights[tap, start + y]
                for x in range(uint64(width)):
                    sums[x] += uint32(flat[row + x] * weight)
            for x in range(uint64(width)):
                output[y, x] = sums[x] >> 16


@compile_kernel
def _transpose_strip(source: Bytes, target: Bytes) -> None:
    """Both sides of `source` must be multiples of BLOCK_SIDE."""
    height, width = source.shape
    source_address, target_address = np.intp(source.ctypes.data), np.intp(target.ctypes.data)
    for y in range(0, height, BLOCK_SIDE):
        for x in range(0, width, BLOCK_SIDE):
            transpose_block(source_address + y * width + x, width, target_address + x * height + y, height)


@compile_kernel
def resample(source: Bytes, window: Box, inverse: Floats, output: Bytes, box: Box) -> None:
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    columns, column_weights = _compute_taps(inverse[0, 2], inverse[0, 0], width, window[0], window[2])
    rows, row_weights = _compute_taps(inverse[1, 2], inverse[1, 1], height, window[1], window[3])
    first_column = np.intp(min(columns[0], columns[-1]))
    column_count = np.intp(max(columns[0], columns[-1])) - first_column + len(column_weights)
    for x in range(width):
        columns[x] -= first_column
    # A strip holds the rows of the three channels, one below the other.
    strip_height = min(_STRIP_HEIGHT, height + -height % BLOCK_SIDE)
    row_count = 3 * strip_height
    padded_count, padded_width = column_count + -column_count % BLOCK_SIDE, width + -width % BLOCK_SIDE
    strip, transposed = np.empty((row_count, padded_count), uint8), np.empty((padded_count, row_count), uint8)
    filtered, result = np.empty((padded_width, row_count), uint8), np.empty((row_count, padded_width), uint8)
    for start in range(0, height, strip_height):
        for channel in range(3):
            channel_rows = strip[channel * strip_height : (channel + 1) * strip_height]
            _filter_rows(source[channel], first_column, rows, row_weights, start, channel_rows, column_count)
        _transpose_strip(strip, transposed)
        _filter_rows(transposed, np.intp(0), columns, column_weights, np.intp(0), filtered, row_count)
        _transpose_strip(filtered, result)
        for channel in range(3):
            for y in range(min(strip_height, height - start)):
                for x in range(uint64(width)):
                    output[channel, uint64(top + start + y), uint64(left) + x] = result[
                        uint64(channel * strip_height + y), x
                    ]
