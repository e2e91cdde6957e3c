"""A slow and obvious renderer, and an equally slow model of geometry that shares no code with the plan."""

import colorsys
import math

import numpy as np

from fastload.augmentation import tables

EDGE_TOLERANCE = 1e-4


def weigh_axis(coordinates, low, high, radius, is_rotated):
    """Return a (pixels, high - low) matrix with the weight of each source pixel of the window."""
    centers = np.arange(low, high) + 0.5
    if not is_rotated:
        weights = np.maximum(1 - abs(centers - coordinates[:, None]) / radius, 1e-12)
        return weights / weights.sum(1, keepdims=True)
    bilinear = np.maximum(1 - abs(centers - coordinates.clip(centers[0], centers[-1])[:, None]), 0)
    blur = np.zeros((len(centers), len(centers)))
    for index in range(len(centers)):
        for offset in range(-math.ceil(radius), math.ceil(radius) + 1):
            blur[index, min(max(index + offset, 0), len(centers) - 1)] += max(1 - abs(offset) / radius, 0)
    return bilinear @ (blur / blur.sum(1, keepdims=True))


def locate_region(operations, row, size, stride=1):
    """Return the local x and y of each pixel, whether it is in the region, and whether that is a tie."""
    y, x = (np.mgrid[: -(-size[0] // stride), : -(-size[1] // stride)] + 0.5) * stride
    inverse = np.linalg.inv(np.vstack([operations.matrix[row], [0, 0, 1]]))
    local_x, local_y = (inverse[axis, 0] * x + inverse[axis, 1] * y + inverse[axis, 2] for axis in (0, 1))
    (left, top, right, bottom), bounds = operations.clip[row], operations.bounds[row]
    margins = [x - left, y - top, right - x, bottom - y]
    margins += [local_x - bounds[0], local_y - bounds[1], bounds[2] - local_x, bounds[3] - local_y]
    margin = np.min(margins, 0)
    return local_x, local_y, margin > 0, abs(margin) < EDGE_TOLERANCE, inverse


def adjust_hsv(pixel, parameters):
    hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
    saturation = min(max(saturation * parameters[1] + parameters[2], 0), 1)
    value = min(max(value * parameters[3] + parameters[4], 0), 255)
    return colorsys.hsv_to_rgb((hue + parameters[0]) % 1, saturation, value)


def render_image(plan, sample):
    """Return the (H, W, 3) image, and the pixels whose centres lie on the edge of a region."""
    operations, size = plan.operations, plan.sizes[sample]
    buffers, ties = np.full((3, *size, 3), np.nan), np.zeros(size, bool)
    for row in np.flatnonzero(operations.sample == sample):
        x, y, is_inside, is_tie, inverse = locate_region(operations, row, size)
        ties |= is_tie
        if not is_inside.any():
            continue
        kind, buffer, parameters = operations.kind[row], operations.buffer[row], operations.parameters[row]
        values = buffers[buffer][is_inside]
        if kind == tables.PAINT:
            left, top, right, bottom = operations.window[row].round().astype(int)
            pixels = plan.sources[operations.source[row]].read_pixels()[:, top:bottom, left:right]
            is_rotated = bool(operations.matrix[row, 0, 1] or operations.matrix[row, 1, 0])
            x_weights = weigh_axis(x[is_inside], left, right, max(np.hypot(*inverse[0, :2]), 1), is_rotated)
            y_weights = weigh_axis(y[is_inside], top, bottom, max(np.hypot(*inverse[1, :2]), 1), is_rotated)
            values = ((y_weights @ pixels) * x_weights).sum(2).T
        elif kind == tables.FILL:
            values = np.zeros_like(values) + (0 if buffer == tables.FLOAT_BUFFER else parameters[3:6])
        elif kind == tables.HSV:
            values = np.array([adjust_hsv(pixel, parameters) for pixel in np.nan_to_num(values).tolist()])
        elif kind == tables.COLOR_MATRIX:
            values = values @ parameters.reshape(3, 4)[:, :3].T + parameters[3::4]
        elif kind == tables.BLEND:
            values = values * parameters[0] + buffers[tables.PARTNER_BUFFER][is_inside] * (1 - parameters[0])
        elif kind == tables.CONVERT:
            values = buffers[tables.MAIN_BUFFER][is_inside]
        is_float = buffer == tables.FLOAT_BUFFER
        values = values * parameters[:3] + parameters[3:6] if is_float else values.clip(0, 255).round()
        buffers[buffer][is_inside] = values
    return buffers[tables.FLOAT_BUFFER if plan.is_float[sample] else tables.MAIN_BUFFER], ties


def render_mask(plan, instance, stride):
    """Return one instance's dense mask, and the pixels whose centres lie between two source pixels."""
    instances = plan.instances
    (row,) = np.flatnonzero(plan.operations.source == instances.source[instance])
    x, y, is_inside, is_tie, _ = locate_region(
        plan.operations, row, plan.sizes[instances.sample[instance]], stride
    )
    (source,) = plan.sources[instances.source[instance]].annotations.masks[instances.row[instance]].to_numpy()
    rows, columns = (
        np.floor(axis).astype(int).clip(0, side - 1) for axis, side in zip((y, x), source.shape, strict=True)
    )
    is_tie |= is_inside & (np.minimum(abs(x - x.round()), abs(y - y.round())) < EDGE_TOLERANCE)
    return source[rows, columns] * is_inside, is_tie
