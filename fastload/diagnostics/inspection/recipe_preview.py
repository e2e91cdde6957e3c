"""Draws a grid of the samples that a recipe gives, with their masks and boxes."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fastload.augmentation.transforms.recipes import build_recipe
from fastload.core.sample import Sample
from fastload.detection.loading.loader import DetectionLoader
from fastload.diagnostics.inspection.contents import DatasetContents
from fastload.diagnostics.inspection.preview import draw_sample

__all__ = ["draw_recipe_preview"]

_ROW_COUNT, _COLUMN_COUNT = 3, 4
_CELL_INCHES, _DOTS_PER_INCH = 4, 120


def draw_recipe_preview(contents: DatasetContents, recipe_name: str, output_path: Path) -> None:
    """Write a PNG of augmented samples at evenly spaced indices. A small dataset's samples are repeated."""
    figure_inches = _CELL_INCHES * _COLUMN_COUNT, _CELL_INCHES * _ROW_COUNT
    figure = Figure(figure_inches, dpi=_DOTS_PER_INCH, layout="constrained")
    for cell_number, sample in enumerate(_augment_samples(contents, recipe_name), 1):
        axes, (height, width) = (
            figure.add_subplot(_ROW_COUNT, _COLUMN_COUNT, cell_number),
            sample.image.shape[:2],
        )
        axes.set_axis_off()
        axes.set_title(f"{recipe_name}: {width} x {height}, instances: {len(sample.boxes)}", fontsize=8)
        draw_sample(axes, sample, contents.classes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(output_path, format="png")


class _ValidSamples:
    """A map-style dataset of the images in `contents` that have no problems."""

    def __init__(self, contents: DatasetContents) -> None:
        self._contents = contents

    def __len__(self) -> int:
        return len(self._contents.images)

    def __getitem__(self, index: int) -> Sample:
        return self._contents.read_sample(self._contents.images[index].sample_index)


def _augment_samples(contents: DatasetContents, recipe_name: str) -> Iterator[Sample]:
    indices = np.linspace(0, len(contents.images) - 1, _ROW_COUNT * _COLUMN_COUNT).round().astype(int)
    loader = DetectionLoader(
        _ValidSamples(contents),
        batch_size=1,  # Each sample then shows its own draw of the size per batch.
        transforms=build_recipe(recipe_name),
        seed=0,
        masks="compact",
        threads=1,
        sampler=indices.tolist(),
    )
    for (image,), (target,) in loader:
        labels = target["labels"].numpy()
        yield Sample(
            image=image.permute(1, 2, 0).numpy(),
            boxes=target["boxes"].numpy(),
            labels=labels,
            category_ids=labels,
            iscrowd=np.zeros(len(labels), bool),
            masks=target.get("masks"),
            keypoints=target["keypoints"].numpy() if "keypoints" in target else None,
            image_id=target["image_id"],
            file_name="",
        )
