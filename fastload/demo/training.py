"""A small network that learns where the objects are. Its step is short, like a real one on a fast GPU."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import torch
from torch import nn

from fastload.starvation.detector import StarvationDetector

__all__ = ["TrainingResult", "train_model"]

_SUBSAMPLE, _STRIDE = 8, 16
_WARM_UP_STEPS, _MIN_STEP_COUNT = 3, 5

_Target = Mapping[str, torch.Tensor]
_Batch = tuple[Iterable[torch.Tensor], Sequence[_Target]]


class TrainingResult(NamedTuple):
    name: str
    images_per_second: float
    input_bound_ratio: float


def train_model(name: str, loader: Iterable[_Batch], device: torch.device, seconds: float) -> TrainingResult:
    """Train a new model for about `seconds`, after a warm-up that includes the start-up of any workers."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=_STRIDE // _SUBSAMPLE, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 1)
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def run_step(images: Iterable[torch.Tensor], targets: Sequence[_Target]) -> None:
        losses = [
            _compute_loss(model, image, target, device) for image, target in zip(images, targets, strict=True)
        ]
        optimizer.zero_grad()
        torch.autograd.backward(torch.stack(losses).mean())
        optimizer.step()

    batches = chain.from_iterable(repeat(loader))
    for _ in range(_WARM_UP_STEPS):
        run_step(*next(batches))
    detector = StarvationDetector(batches, device=device)
    image_count, deadline = 0, time.perf_counter() + seconds
    for step_index, (images, targets) in enumerate(detector):
        if step_index >= _MIN_STEP_COUNT and time.perf_counter() > deadline:
            break
        run_step(images, targets)
        image_count += len(targets)
    report = detector.report()
    assert report.input_bound_ratio is not None
    return TrainingResult(name, image_count / report.seconds, report.input_bound_ratio)


def _compute_loss(
    model: nn.Module, image: torch.Tensor, target: _Target, device: torch.device
) -> torch.Tensor:
    pixels = image.to(device, non_blocking=True).as_subclass(torch.Tensor)[:, ::_SUBSAMPLE, ::_SUBSAMPLE]
    logits = model(pixels[None] / 255 - 0.5)[0, 0]
    if "masks" in target:
        masks = target["masks"].to(device, non_blocking=True).as_subclass(torch.Tensor)
        foreground = masks[:, ::_STRIDE, ::_STRIDE].any(dim=0)
    else:
        boxes = target["boxes"].to(device, non_blocking=True).as_subclass(torch.Tensor)
        left, top, right, bottom = (boxes / _STRIDE).T[:, :, None, None]
        y, x = (torch.arange(length, device=device) for length in logits.shape)
        foreground = ((left <= x) & (x < right) & (top <= y[:, None]) & (y[:, None] < bottom)).any(dim=0)
    return nn.functional.binary_cross_entropy_with_logits(logits, foreground.float())
