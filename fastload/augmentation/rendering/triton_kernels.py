"""The two Triton kernels. One renders all images of a batch, and the other all masks.

`triton_renderer` packs their tables. Coordinates are in the fixed point of `affine.convert_to_fixed_point`.
"""

import triton
import triton.language as tl

from fastload.augmentation import affine, tables
from fastload.augmentation.rendering import mask_jobs

__all__ = ["render_images", "render_masks"]

FRACTION_BITS, HALF_PIXEL = tl.constexpr(affine.FRACTION_BITS), tl.constexpr(1 << affine.FRACTION_BITS - 1)
PAINT, FILL, HSV = tl.constexpr(tables.PAINT), tl.constexpr(tables.FILL), tl.constexpr(tables.HSV)
COLOR_MATRIX, BLEND = tl.constexpr(tables.COLOR_MATRIX), tl.constexpr(tables.BLEND)
PARTNER_BUFFER, FLOAT_BUFFER = tl.constexpr(tables.PARTNER_BUFFER), tl.constexpr(tables.FLOAT_BUFFER)
# A command's integers: kind, buffer, box (4), inverse (6), bounds (4), window (4), is_rotated, and the
# source's address, row stride, plane stride and whether it is float32. Its floats: parameters, two radii.
COMMAND_INTEGERS, COMMAND_FLOATS = tl.constexpr(25), tl.constexpr(tables.PARAMETER_COUNT + 2)
MASK_JOB_COLUMNS = tl.constexpr(mask_jobs.COLUMN_COUNT)
# An output plane or image: height, width, offset in the output, first and last row of its table.
OUTPUT_COLUMNS = tl.constexpr(5)


@triton.jit
def _clamp(value: tl.tensor, low: float, high: float) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _locate_tile(
    output_row: tl.tensor, tile: tl.tensor, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the top left of this program's tile, and the coordinates of its pixels."""
    tiles_per_row = tl.cdiv(tl.load(output_row + 1).to(tl.int32), TILE_WIDTH)
    left, top = tile % tiles_per_row * TILE_WIDTH, tile // tiles_per_row * TILE_HEIGHT
    pixel = tl.arange(0, TILE_HEIGHT * TILE_WIDTH)
    return left, top, left + pixel % TILE_WIDTH, top + pixel // TILE_WIDTH


@triton.jit
def _overlaps_tile(
    row: tl.tensor, left: tl.tensor, top: tl.tensor, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr
) -> tl.tensor:
    overlaps_columns = (tl.load(row + 2) < left + TILE_WIDTH) & (tl.load(row + 4) > left)
    return overlaps_columns & (tl.load(row + 3) < top + TILE_HEIGHT) & (tl.load(row + 5) > top)


@triton.jit
def _map_to_source(row: tl.tensor, x: tl.tensor, y: tl.tensor) -> tuple[tl.tensor, ...]:
    """Commands and mask jobs have their box, inverse matrix and limits in the same columns."""
    left, top = tl.load(row + 2), tl.load(row + 3)
    source_x = tl.load(row + 6) * (x - left) + tl.load(row + 7) * (y - top) + tl.load(row + 8)
    source_y = tl.load(row + 9) * (x - left) + tl.load(row + 10) * (y - top) + tl.load(row + 11)
    is_inside = (x >= left) & (y >= top) & (x < tl.load(row + 4)) & (y < tl.load(row + 5))
    is_inside = is_inside & (source_x >= tl.load(row + 12)) & (source_y >= tl.load(row + 13))
    return source_x, source_y, is_inside & (source_x < tl.load(row + 14)) & (source_y < tl.load(row + 15))


@triton.jit
def _locate_taps(
    coordinate: tl.tensor, low: tl.tensor, high: tl.tensor, radius: tl.tensor, is_rotated: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the pixel at or before `coordinate`, the distance from it, the first tap and the count."""
    position = coordinate - HALF_PIXEL
    clamped = tl.minimum(tl.maximum(position, low << FRACTION_BITS), (high - 1) << FRACTION_BITS)
    position = tl.where(is_rotated, clamped, position)
    base = (position >> FRACTION_BITS).to(tl.int32)
    fraction = ((position >> (FRACTION_BITS - 24)).to(tl.int32) & 0xFFFFFF).to(tl.float32) / 16777216.0
    reach = tl.ceil(radius)
    first = tl.where(is_rotated, 1.0 - reach, tl.floor(fraction - radius + 1.0)).to(tl.int32)
    return base, fraction, first, tl.where(is_rotated, 2.0 * reach, tl.ceil(2.0 * radius)).to(tl.int32)


@triton.jit
def _weigh_tap(
    base: tl.tensor,
    fraction: tl.tensor,
    tap: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    radius: tl.tensor,
    is_rotated: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Return the source index and the weight of the pixel `tap` after `base`."""
    index, distance, slope = base + tap, tap.to(tl.float32), 1.0 / radius
    clamped = tl.minimum(tl.maximum(index, low.to(tl.int32)), high.to(tl.int32) - 1)
    aligned = tl.where(index == clamped, tl.maximum(1.0 - tl.abs(distance - fraction) * slope, 1e-9), 0.0)
    # A rotated layer is blurred on the source's grid, and then sampled bilinearly.
    rotated = (1.0 - fraction) * tl.maximum(1.0 - tl.abs(distance) * slope, 0.0)
    rotated += fraction * tl.maximum(1.0 - tl.abs(distance - 1.0) * slope, 0.0)
    return clamped, tl.where(is_rotated, rotated, aligned)


@triton.jit
def _resample(
    row: tl.tensor,
    floats: tl.tensor,
    source_x: tl.tensor,
    source_y: tl.tensor,
    is_inside: tl.tensor,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    left, top, right, bottom = tl.load(row + 16), tl.load(row + 17), tl.load(row + 18), tl.load(row + 19)
    is_rotated, pixels = tl.load(row + 20) != 0, tl.load(row + 21).to(tl.pointer_type(DTYPE))
    row_stride, plane_stride = tl.load(row + 22).to(tl.int32), tl.load(row + 23)
    x_radius, y_radius = tl.load(floats + COMMAND_FLOATS - 2), tl.load(floats + COMMAND_FLOATS - 1)
    x_base, x_fraction, x_first, x_count = _locate_taps(source_x, left, right, x_radius, is_rotated)
    y_base, y_fraction, y_first, y_count = _locate_taps(source_y, top, bottom, y_radius, is_rotated)
    red, green = tl.zeros(source_x.shape, tl.float32), tl.zeros(source_x.shape, tl.float32)
    blue, total = tl.zeros(source_x.shape, tl.float32), tl.zeros(source_x.shape, tl.float32)
    for y_tap in range(y_count):
        y, y_weight = _weigh_tap(y_base, y_fraction, y_first + y_tap, top, bottom, y_radius, is_rotated)
        for x_tap in range(x_count):
            x, x_weight = _weigh_tap(x_base, x_fraction, x_first + x_tap, left, right, x_radius, is_rotated)
            weight, offset = x_weight * y_weight, y * row_stride + x
            red += weight * tl.load(pixels + offset, is_inside, 0).to(tl.float32)
            green += weight * tl.load(pixels + plane_stride + offset, is_inside, 0).to(tl.float32)
            blue += weight * tl.load(pixels + 2 * plane_stride + offset, is_inside, 0).to(tl.float32)
            total += weight
    scale = 1.0 / tl.maximum(total, 1e-30)
    return red * scale, green * scale, blue * scale


@triton.jit
def _adjust_hsv(
    floats: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor
) -> tuple[tl.tensor, ...]:
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    difference = tl.where(value == red, green - blue, tl.where(value == green, blue - red, red - green))
    sector = tl.where(value == red, 0.0, tl.where(value == green, 2.0, 4.0))
    hue = sector + difference / tl.maximum(chroma, 1.0) + 6.0 * tl.load(floats)
    hue -= 6.0 * tl.floor(hue / 6.0)
    saturation = _clamp(chroma / tl.maximum(value, 1.0) * tl.load(floats + 1) + tl.load(floats + 2), 0.0, 1.0)
    value = _clamp(value * tl.load(floats + 3) + tl.load(floats + 4), 0.0, 255.0)
    chroma = value * saturation
    red = value - chroma + chroma * _clamp(tl.abs(hue - 3.0) - 1.0, 0.0, 1.0)
    green = value - chroma + chroma * _clamp(2.0 - tl.abs(hue - 2.0), 0.0, 1.0)
    return red, green, value - chroma + chroma * _clamp(2.0 - tl.abs(hue - 4.0), 0.0, 1.0)


@triton.jit
def _multiply_row(floats: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return (
        tl.load(floats) * red + tl.load(floats + 1) * green + tl.load(floats + 2) * blue + tl.load(floats + 3)
    )


@triton.jit
def _finish_channel(value: tl.tensor, floats: tl.tensor, buffer: tl.tensor) -> tl.tensor:
    """Apply the channel's gain and offset in the float buffer, and round to whole levels in the others."""
    mapped = value * tl.load(floats) + tl.load(floats + 3)
    return tl.where(buffer == FLOAT_BUFFER, mapped, tl.floor(_clamp(value, 0.0, 255.0) + 0.5))


@triton.jit(do_not_specialize=["tile_count"])
def render_images(
    outputs: tl.tensor,
    commands: tl.tensor,
    command_floats: tl.tensor,
    result: tl.tensor,
    tile_count: int,
    HAS_FLOAT_SOURCES: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """Run one image's commands on one tile. The main and the float buffer share registers."""
    output = outputs + tl.program_id(0) // tile_count * OUTPUT_COLUMNS
    height, width = tl.load(output), tl.load(output + 1)
    left, top, x, y = _locate_tile(output, tl.program_id(0) % tile_count, TILE_HEIGHT, TILE_WIDTH)
    zeros = tl.zeros(x.shape, tl.float32)
    main_red, main_green, main_blue = zeros, zeros, zeros
    partner_red, partner_green, partner_blue = zeros, zeros, zeros
    for index in range(tl.load(output + 3), tl.load(output + 4)):
        row, floats = commands + index * COMMAND_INTEGERS, command_floats + index * COMMAND_FLOATS
        if _overlaps_tile(row, left, top, TILE_HEIGHT, TILE_WIDTH):
            kind, buffer = tl.load(row), tl.load(row + 1)
            source_x, source_y, is_inside = _map_to_source(row, x, y)
            is_partner = buffer == PARTNER_BUFFER
            red = tl.where(is_partner, partner_red, main_red)
            green = tl.where(is_partner, partner_green, main_green)
            blue = tl.where(is_partner, partner_blue, main_blue)
            if kind == PAINT:
                if HAS_FLOAT_SOURCES:
                    if tl.load(row + 24) != 0:
                        red, green, blue = _resample(row, floats, source_x, source_y, is_inside, tl.float32)
                    else:
                        red, green, blue = _resample(row, floats, source_x, source_y, is_inside, tl.uint8)
                else:
                    red, green, blue = _resample(row, floats, source_x, source_y, is_inside, tl.uint8)
            elif kind == FILL:
                # A fill's gains are 0, so the float buffer also gets the colour.
                red, green = zeros + tl.load(floats + 3), zeros + tl.load(floats + 4)
                blue = zeros + tl.load(floats + 5)
            elif kind == HSV:
                red, green, blue = _adjust_hsv(floats, red, green, blue)
            elif kind == COLOR_MATRIX:
                new_red, new_green = (
                    _multiply_row(floats, red, green, blue),
                    _multiply_row(floats + 4, red, green, blue),
                )
                blue = _multiply_row(floats + 8, red, green, blue)
                red, green = new_red, new_green
            elif kind == BLEND:
                weight = tl.load(floats)
                red, green = (
                    partner_red + (red - partner_red) * weight,
                    partner_green + (green - partner_green) * weight,
                )
                blue = partner_blue + (blue - partner_blue) * weight
            red, green = _finish_channel(red, floats, buffer), _finish_channel(green, floats + 1, buffer)
            blue = _finish_channel(blue, floats + 2, buffer)
            to_partner, to_main = is_inside & is_partner, is_inside & (buffer != PARTNER_BUFFER)
            main_red, partner_red = tl.where(to_main, red, main_red), tl.where(to_partner, red, partner_red)
            main_green = tl.where(to_main, green, main_green)
            partner_green = tl.where(to_partner, green, partner_green)
            main_blue, partner_blue = (
                tl.where(to_main, blue, main_blue),
                tl.where(to_partner, blue, partner_blue),
            )
    is_in_image = (x < width) & (y < height)
    pixels = result + tl.load(output + 2) + y * width + x
    tl.store(pixels, main_red.to(result.dtype.element_ty), is_in_image)
    tl.store(pixels + height * width, main_green.to(result.dtype.element_ty), is_in_image)
    tl.store(pixels + 2 * height * width, main_blue.to(result.dtype.element_ty), is_in_image)


@triton.jit(do_not_specialize=["tile_count"])
def render_masks(
    outputs: tl.tensor,
    jobs: tl.tensor,
    result: tl.tensor,
    tile_count: int,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """Run the jobs of one plane on one tile. A job's offset is the address of its packed crop."""
    output = outputs + tl.program_id(0) // tile_count * OUTPUT_COLUMNS
    height, width = tl.load(output), tl.load(output + 1)
    left, top, x, y = _locate_tile(output, tl.program_id(0) % tile_count, TILE_HEIGHT, TILE_WIDTH)
    values = tl.zeros(x.shape, tl.int32)
    for index in range(tl.load(output + 3), tl.load(output + 4)):
        job = jobs + index * MASK_JOB_COLUMNS
        if _overlaps_tile(job, left, top, TILE_HEIGHT, TILE_WIDTH):
            source_x, source_y, is_inside = _map_to_source(job, x, y)
            row = ((source_y >> FRACTION_BITS) - tl.load(job + 16)).to(tl.int32)
            column = ((source_x >> FRACTION_BITS) - tl.load(job + 17)).to(tl.int32)
            bits = tl.load(job + 19).to(tl.pointer_type(tl.uint8))
            packed = tl.load(bits + column * tl.load(job + 18).to(tl.int32) + (row >> 3), is_inside, 0)
            is_set = ((packed.to(tl.int32) << (row & 7)) & 128) != 0
            values = tl.where(is_set, tl.load(job + 1).to(tl.int32), values)
    pixels = result + tl.load(output + 2) + y * width + x
    tl.store(pixels, values.to(result.dtype.element_ty), (x < width) & (y < height))
