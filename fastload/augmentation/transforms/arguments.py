"""Validates and normalises the arguments of transforms."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastload.augmentation.affine import Integers
from fastload.augmentation.pipeline import Step

__all__ = [
    "Color",
    "Range",
    "Size",
    "check_non_negative",
    "check_probability",
    "parse_channel_values",
    "parse_positive_integers",
    "parse_range",
    "parse_size",
    "parse_steps",
    "repeat_size",
]

Size = int | Sequence[int]
"""(height, width), or one number for both."""
Color = float | Sequence[float]
"""One value for each channel, or one for all."""
Range = Sequence[float]
"""(low, high)."""


def parse_positive_integers(name: str, value: int | Sequence[int]) -> list[int]:
    numbers = list(value) if isinstance(value, Iterable) else [value]
    if not numbers or not all(isinstance(number, (int, np.integer)) and number > 0 for number in numbers):
        raise ValueError(f"{name} takes positive whole numbers, got {value!r}")
    return list(map(int, numbers))


def parse_size(name: str, value: Size) -> tuple[int, int]:
    numbers = parse_positive_integers(name, value)
    if len(numbers) > 2:
        raise ValueError(f"{name} must be one number or (height, width), got {value!r}")
    return numbers[0], numbers[-1]


def repeat_size(size: Size, count: int) -> Integers:
    return np.full((count, 2), parse_size("size", size))


def parse_channel_values(name: str, value: Color) -> list[float]:
    numbers = list(value) if isinstance(value, Iterable) else [value] * 3
    if len(numbers) != 3:
        raise ValueError(f"{name} must be one number or three, got {value!r}")
    return list(map(float, numbers))


def parse_range(name: str, value: Range, above: float = 0, at_most: float = np.inf) -> tuple[float, float]:
    numbers = list(value) if isinstance(value, Iterable) else []
    if len(numbers) != 2 or not above < numbers[0] <= numbers[1] <= at_most:
        upper_limit = f" <= {at_most}" if at_most < np.inf else ""
        raise ValueError(f"{name} must be (low, high) with {above} < low <= high{upper_limit}, got {value!r}")
    return numbers[0], numbers[1]


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_non_negative(**values: float) -> None:
    for name, value in values.items():
        if isinstance(value, Iterable) or not 0 <= value < np.inf:
            raise ValueError(f"{name} must be one number of at least 0, got {value!r}")


def parse_steps(steps: Step | Iterable[Step]) -> list[Step]:
    """Return one step or several as a list. The error for another library's transform shows its adapter."""
    is_single = callable(steps) or not isinstance(steps, Iterable)
    step_list: list[Step] = [steps] if is_single else list(steps)  # type: ignore[arg-type,list-item]
    for step in step_list:
        packages = {cls.__module__.partition(".")[0] for cls in type(step).__mro__}
        for package in packages & {"albumentations", "torchvision"}:
            raise TypeError(
                f"got {package}'s {type(step).__name__} as a step; wrap it: "
                f"transforms=[fastload.transforms.From{package.capitalize()}({type(step).__name__}(...))]"
            )
        if isinstance(step, type) or "torch" in packages or not callable(step):
            raise TypeError(f"expected an instance from fastload.transforms or fn(sample, rng), got {step!r}")
    return step_list
