"""Operations on the steps of a composed transform, which do not import torchvision."""

from collections.abc import Callable, Sequence
from typing import Any

__all__ = ["Step", "apply_steps", "is_customised"]

Step = Callable[..., object]


def apply_steps(steps: Sequence[Step], args: tuple[object, ...]) -> Any:
    """Apply `steps` in order, unpacking each result if there are several `args`, as `Compose` does."""
    result: Any = args if len(args) > 1 else args[0]
    for step in steps:
        result = step(*result) if len(args) > 1 else step(result)
    return result


def is_customised(step: object) -> bool:
    """Return whether `step` passes its input to a user's hook, `labels_getter` or instance-level method."""
    attributes = getattr(step, "__dict__", {})
    hooks = attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")
    return bool(hooks) or any(
        callable(value) and (name == "labels_getter" or hasattr(type(step), name))
        for name, value in attributes.items()
    )
