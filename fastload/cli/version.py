import click

__all__ = ["print_version"]


def print_version(context: click.Context, _: object, is_requested: bool) -> None:
    if not is_requested:
        return
    from importlib import metadata

    import PIL
    import torch

    from fastload.readers.images import HAS_PILLOW_SIMD
    from fastload.torch_utils.devices import resolve_device

    dali_names = (f"nvidia-dali-cuda{cuda_version}" for cuda_version in (120, 130))
    dali_versions = [
        f"{distribution.name} {distribution.version}"
        for name in dali_names
        for distribution in metadata.distributions(name=name)
    ]
    device = resolve_device(None)
    device_name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    click.echo(f"fastload {metadata.version('fastload')}")
    click.echo(f"Pillow: {'Pillow-SIMD' if HAS_PILLOW_SIMD else 'Pillow'} {PIL.__version__}")
    click.echo(f"DALI: {dali_versions[0] if dali_versions else 'not installed'}")
    click.echo(f"Device: {device}{device_name}, with torch {torch.__version__}")
    context.exit()
