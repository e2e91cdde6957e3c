"""Draws a grid of samples with their masks and boxes, to show whether labels and pixels are aligned."""

import math
import textwrap
import warnings
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from fastload.core.errors import FastloadError
from fastload.core.sample import Sample
from fastload.diagnostics.inspection.contents import DatasetContents
from fastload.readers.geometry import compute_downscaled_size
from fastload.readers.text import escape_control_characters

__all__ = ["draw_preview", "draw_sample"]

_MAX_SAMPLES, _MAX_COLUMNS = 12, 4
_CELL_INCHES, _CELL_PIXELS = 4, 480
_MAX_CAPTIONED_BOXES, _MAX_DRAWN_BOXES = 25, 2000
_COLORS = colormaps["tab10"](np.arange(10))[:, :3]


def draw_preview(contents: DatasetContents, output_path: Path) -> None:
    """Write a PNG of the image with the most instances, and of others at evenly spaced indices."""
    most_crowded_index = int(np.argmax([len(image.labels) for image in contents.images]))
    spaced_indices = np.linspace(0, len(contents.images) - 1, _MAX_SAMPLES).round().astype(int).tolist()
    indices = list(dict.fromkeys([most_crowded_index, *spaced_indices]))[:_MAX_SAMPLES]
    column_count = min(len(indices), _MAX_COLUMNS)
    row_count = math.ceil(len(indices) / column_count)
    figure_inches = _CELL_INCHES * column_count, 0.85 * _CELL_INCHES * row_count
    figure = Figure(figure_inches, dpi=_CELL_PIXELS / _CELL_INCHES, layout="constrained")
    for cell_number, index in enumerate(indices, 1):
        image, axes = contents.images[index], figure.add_subplot(row_count, column_count, cell_number)
        axes.set_axis_off()
        axes.set_title(escape_control_characters(image.file_name)[-44:], fontsize=8, parse_math=False)
        try:
            draw_sample(axes, contents.read_sample(image.sample_index), contents.classes)
        except FastloadError as error:
            axes.text(0, 0.5, textwrap.fill(str(error), 50), fontsize=8, parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(output_path, format="png")


def draw_sample(axes: Axes, sample: Sample, classes: list[str]) -> None:
    height, width = sample.image.shape[:2]
    size = compute_downscaled_size((height, width), _CELL_PIXELS)
    pixels = np.asarray(Image.fromarray(sample.image).resize(size[::-1])) / 255
    patches = () if sample.masks is None else sample.masks.resize(size).patches()
    for index, (top, left, mask) in enumerate(patches):
        region = pixels[top : top + mask.shape[0], left : left + mask.shape[1]]
        region[mask != 0] = (region[mask != 0] + _COLORS[index % len(_COLORS)]) / 2
    axes.imshow(pixels, extent=(0, width, height, 0))
    if sample.keypoints is not None:
        x, y, _ = sample.keypoints[sample.keypoints[..., 2] > 0].T
        axes.plot(x, y, ".", color="yellow", markersize=2, scalex=False, scaley=False)
    for index, (left, top, right, bottom) in enumerate(sample.boxes[:_MAX_DRAWN_BOXES].tolist()):
        color, line_style = _COLORS[index % len(_COLORS)], "--" if sample.iscrowd[index] else "-"
        axes.add_patch(
            Rectangle((left, top), right - left, bottom - top, fill=False, color=color, ls=line_style, lw=0.8)
        )
        if len(sample.boxes) <= _MAX_CAPTIONED_BOXES:
            axes.text(
                left,
                top,
                escape_control_characters(classes[sample.labels[index] - 1])[:30],
                va="top",
                fontsize=6,
                color="white",
                bbox={"color": color, "pad": 0.5},
                parse_math=False,
                clip_on=True,
            )
