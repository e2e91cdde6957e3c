"""Access to libraries that may not be installed or are slow to import."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastload.core.errors import MissingDependencyError

__all__ = ["explain_missing_dependency", "get_loaded_type", "is_in_loader_worker", "is_torch_dataset"]

# The modules of the `full` extra, and the distribution that provides each.
_DISTRIBUTIONS = {"cv2": "opencv-python-headless", "matplotlib": "matplotlib", "torchvision": "torchvision"}


@contextmanager
def explain_missing_dependency() -> Iterator[None]:
    """Raise MissingDependencyError, with the install command, if the block lacks a module of `full`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (distribution := _DISTRIBUTIONS.get(error.name or "")) is None:
            raise
        raise MissingDependencyError(
            f"this feature needs the module {error.name}. To install it without changing other packages: "
            f"pip list --format=freeze > installed.txt && pip install -c installed.txt {distribution}",
            name=error.name,
        ) from None


def get_loaded_type(module: str, name: str) -> Any:
    """Return the class `module.name` for `isinstance`, without importing `module`.

    If the module is not loaded, no value has that type, and the result is `()`, which matches nothing.
    """
    return getattr(sys.modules.get(module), name, ())


def is_torch_dataset(value: object) -> bool:
    return issubclass(type(value), get_loaded_type("torch.utils.data", "Dataset"))


def is_in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
