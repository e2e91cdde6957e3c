"""Computes and formats the statistics that `fastload inspect` prints."""

import math
import textwrap
from itertools import chain, pairwise
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from fastload.diagnostics.anchor_memory import estimate_anchor_memory, estimate_matching_bytes
from fastload.diagnostics.inspection.contents import DatasetContents
from fastload.readers.omissions import Omission, OmissionUnit
from fastload.readers.text import escape_control_characters
from fastload.system.resources import format_bytes

__all__ = ["DatasetSummary", "format_summary", "summarize_contents"]

_BIN_EDGES = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 1 << 62)
_MAX_CROWDED_IMAGES, _MAX_BAR_WIDTH = 5, 40
# Anchor matching may use this fraction of the GPU's memory. The model and its activations need the rest.
_MATCHING_MEMORY_DIVISOR = 8

_HistogramBin = TypedDict("_HistogramBin", {"from": int, "to": int, "images": int})


class _ClassSummary(TypedDict):
    label: int
    name: str
    instances: int


class _CrowdedImage(TypedDict):
    file_name: str
    instances: int
    matching_bytes: int


class _OmissionSummary(TypedDict):
    amount: int
    unit: OmissionUnit
    reason: str


class DatasetSummary(TypedDict):
    """The output of `fastload inspect --json`."""

    format: str
    split: str | None
    images: int
    instances: int
    crowd_instances: int
    has_masks: bool
    keypoints: int
    cache_bytes: int
    classes: list[_ClassSummary]
    widths: dict[str, int]
    heights: dict[str, int]
    instances_per_image: dict[str, int]
    histogram: list[_HistogramBin]
    most_crowded: list[_CrowdedImage]
    gpu_bytes: int
    gpu_assign_thr: int | None
    images_over_threshold: int
    omitted: list[_OmissionSummary]
    notes: list[str]
    problems: list[str]


def summarize_contents(contents: DatasetContents, gpu_bytes: int) -> DatasetSummary:
    images = contents.images
    counts, sizes = (
        np.array([len(image.labels) for image in images]),
        np.array([image.size for image in images]),
    )
    labels = np.fromiter(chain.from_iterable(image.labels for image in images), int)
    class_counts = np.bincount(labels, minlength=len(contents.classes) + 1)
    bins = zip(pairwise(_BIN_EDGES), np.histogram(counts, _BIN_EDGES)[0].tolist(), strict=True)
    estimate = estimate_anchor_memory(dict(enumerate(counts.tolist())), gpu_bytes // _MATCHING_MEMORY_DIVISOR)
    return {
        "format": contents.format,
        "split": contents.split,
        "images": len(counts),
        "instances": int(counts.sum()),
        "crowd_instances": sum(image.crowd_count for image in images),
        "has_masks": contents.has_masks,
        "keypoints": contents.keypoint_count,
        "cache_bytes": contents.cache_bytes,
        "classes": [
            {"label": label, "name": name, "instances": int(class_counts[label])}
            for label, name in enumerate(contents.classes, 1)
        ],
        "widths": _compute_percentiles(sizes[:, 1]),
        "heights": _compute_percentiles(sizes[:, 0]),
        "instances_per_image": _compute_percentiles(counts),
        "histogram": [
            {"from": start, "to": min(end - 1, int(counts.max())), "images": image_count}
            for (start, end), image_count in bins
            if start <= counts.max()
        ],
        "most_crowded": [
            {
                "file_name": images[index].file_name,
                "instances": count,
                "matching_bytes": estimate_matching_bytes(count),
            }
            for index in np.argsort(-counts, kind="stable")[:_MAX_CROWDED_IMAGES]
            if (count := int(counts[index]))
        ],
        "gpu_bytes": gpu_bytes,
        "gpu_assign_thr": estimate.threshold if estimate else None,
        "images_over_threshold": estimate.images_over_threshold if estimate else 0,
        "omitted": [
            {"amount": amount, "unit": unit, "reason": reason} for amount, unit, reason in contents.omissions
        ],
        "notes": contents.notes,
        "problems": contents.problems,
    }


def format_summary(summary: DatasetSummary) -> str:
    fields = {
        "Format": summary["format"],
        "Split": summary["split"],
        "Images": f"{summary['images']:,}",
        "Instances": f"{summary['instances']:,} {'with masks' if summary['has_masks'] else 'boxes'}"
        + f", {summary['crowd_instances']:,} of them crowds" * bool(summary["crowd_instances"]),
        "Keypoints": summary["keypoints"] and f"{summary['keypoints']} for each instance",
        "Width": _format_range(summary["widths"]),
        "Height": _format_range(summary["heights"]),
        "Per image": _format_range(summary["instances_per_image"]),
        "Cache size": ("" if summary["format"] == "cache" else "about ")
        + format_bytes(summary["cache_bytes"]),
    }
    lines = [f"{name:12}{value}" for name, value in fields.items() if value]
    lines += ["", "Label  Instances  Class"]
    lines += [f"{row['label']:5}{row['instances']:11,}  {row['name']}" for row in summary["classes"]]
    lines += ["", "  Instances   Images"]
    max_image_count = max(row["images"] for row in summary["histogram"])
    for row in summary["histogram"]:
        interval = f"{row['from']}" if row["from"] == row["to"] else f"{row['from']}-{row['to']}"
        bar = "#" * math.ceil(_MAX_BAR_WIDTH * row["images"] / max_image_count)
        lines.append(f"{interval:>11}{row['images']:9,}  {bar}".rstrip())
    lines += ["", "Instances  To match anchors  Most crowded images"]
    lines += [
        f"{image['instances']:9,}{format_bytes(image['matching_bytes']):>18}  {image['file_name']}"
        for image in summary["most_crowded"]
    ]
    paragraphs = map(escape_control_characters, (_format_memory_advice(summary), *summary["notes"]))
    lines += ["", *(line for paragraph in paragraphs for line in textwrap.wrap(paragraph, 110))]
    lines += [f"Omitted {Omission(**omission)}" for omission in summary["omitted"]]
    lines += [f"Bad sample: {problem}" for problem in summary["problems"]]
    return "\n".join(map(escape_control_characters, lines))


def _format_memory_advice(summary: DatasetSummary) -> str:
    gpu_size = format_bytes(summary["gpu_bytes"])
    budget = format_bytes(summary["gpu_bytes"] // _MATCHING_MEMORY_DIVISOR)
    if summary["gpu_assign_thr"] is None:
        advice = f"On a GPU of {gpu_size}, it stays under {budget}, and needs no gpu_assign_thr."
    else:
        advice = (
            f"On a GPU of {gpu_size}, mmdet's gpu_assign_thr={summary['gpu_assign_thr']} keeps it under "
            f"{budget}, by matching {summary['images_over_threshold']:,} images on the CPU."
        )
    return f"That memory is for an RPN at 800 x 1344. {advice}"


def _compute_percentiles(values: NDArray[np.int64]) -> dict[str, int]:
    percentiles = np.percentile(values, [0, 50, 90, 99, 100], method="nearest").tolist()
    return dict(zip(("min", "median", "p90", "p99", "max"), map(int, percentiles), strict=True))


def _format_range(percentiles: dict[str, int]) -> str:
    return f"{percentiles['min']:,} to {percentiles['max']:,}, median {percentiles['median']:,}"
