from pathlib import Path

import click

__all__ = ["demo"]


@click.command()
@click.argument("source", required=False, type=click.Path(path_type=Path))
@click.option(
    "--images", type=click.Path(path_type=Path), help="The image directory, if it is not found automatically."
)
def demo(source: Path | None, images: Path | None) -> None:
    """Run one short training loop on a plain DataLoader, and again on fastload.

    It uses generated images, or the first images of the COCO JSON file SOURCE.
    """
    from fastload.demo.compare import compare_loaders

    baseline, accelerated = compare_loaders(source, images, log=click.echo)
    click.echo(f"\n{'':30}{'images/s':>10}{'input-bound ratio':>20}")
    for run in (baseline, accelerated):
        click.echo(f"{run.name:30}{run.images_per_second:10.1f}{run.input_bound_ratio:20.1%}")
    click.echo(
        f"\nfastload trained at {accelerated.images_per_second / baseline.images_per_second:.1f}x the speed."
    )
