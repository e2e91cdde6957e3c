"""Converts tensors and arrays to raw memory, for a cache or another process."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

__all__ = ["build_tensor", "is_dense_on_cpu", "reduce_tensor", "transpose_to_memory_order"]


_Scalar = TypeVar("_Scalar", bound=np.generic)


def transpose_to_memory_order(array: NDArray[_Scalar]) -> tuple[NDArray[_Scalar], tuple[int, ...]]:
    """Return a view with its axes in memory order, and the axes that transpose a copy of that view back."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return array.transpose(order), tuple(map(order.index, range(array.ndim)))


def is_dense_on_cpu(value: "torch.Tensor") -> bool:
    import torch

    return value.is_cpu and value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def reduce_tensor(value: "torch.Tensor") -> tuple[object, ...]:
    """Return a `__reduce__` tuple that holds the data as an array. `value` must be dense and on the CPU."""
    import torch

    base_tensor = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
    try:
        array, dtype = base_tensor.numpy(force=True), None
    except TypeError:  # NumPy lacks this dtype.
        array = base_tensor.detach().view(getattr(torch, f"int{8 * base_tensor.element_size()}")).numpy()
        dtype = str(base_tensor.dtype).removeprefix("torch.")
    if base_tensor is value and not (dtype or value.requires_grad or vars(value)):
        return build_tensor, (array,)
    return build_tensor, (array, dtype, value.requires_grad, type(value), vars(value))


def build_tensor(
    array: NDArray[np.generic],
    dtype: str | None = None,
    requires_grad: bool = False,
    kind: "type[torch.Tensor] | None" = None,
    attributes: Mapping[str, object] | None = None,
) -> "torch.Tensor":
    """Rebuild a tensor from the arguments of `reduce_tensor`. Caches store this function by its name."""
    import torch

    result = torch.from_numpy(array)
    if kind is None:
        return result
    result = torch.Tensor._make_subclass(
        kind, result.view(getattr(torch, dtype)) if dtype else result, requires_grad
    )
    vars(result).update(attributes or {})
    return result
