"""Resolves a `device` argument to an available torch device."""

import torch

__all__ = ["resolve_device"]


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Return the CPU or an indexed CUDA device. None selects the current CUDA device, or else the CPU.

    Raise ValueError if `device` is of another type or does not exist.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device must be 'cpu' or a CUDA device, got {device!r}")
    device_count = torch.cuda.device_count()
    if (resolved.index or 0) >= device_count:
        raise ValueError(
            f"device {device!r} is absent: torch sees {device_count} CUDA devices. Pass device='cpu'"
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)
