"""Redirects one thread's random draws away from torch's global generator, which all threads share."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

__all__ = ["PrivateGeneratorMode"]

_RANDOM_FUNCTION_NAMES = {
    *("rand", "randn", "randint", "randperm", "multinomial", "bernoulli", "normal", "poisson"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "_sample_dirichlet", "_standard_gamma"),
}


class PrivateGeneratorMode(TorchFunctionMode):
    """Within the block, this thread's CPU draws that name no generator use one that is seeded with `seed`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "") in _RANDOM_FUNCTION_NAMES and kwargs.get("generator") is None:
            kwargs["generator"] = self._generator
        return function(*args, **kwargs)
