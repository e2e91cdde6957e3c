import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from fastload.cli.source_options import add_source_options

if TYPE_CHECKING:
    from fastload.readers.options import ReadOptions

__all__ = ["profile"]


@click.command()
@click.argument("source")
@click.option(
    "--step-time", type=click.FloatRange(1e-6, 1e6), help="Seconds that the device takes for one batch."
)
@click.option("--batch-size", type=click.IntRange(1, 65536), help="[default: the loader's, or 4]")
@click.option(
    "--samples",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    help="The maximum number of samples to time.",
)
@click.option(
    "--recipe", default="mask-rcnn", show_default=True, help="The steps for a cache, label files or --labels."
)
@click.option(
    "--labels", help="SOURCE's data as label files or a cache, to predict the gain of DetectionLoader."
)
@add_source_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def profile(
    source: str,
    step_time: float | None,
    batch_size: int | None,
    samples: int,
    recipe: str,
    labels: str | None,
    as_json: bool,
    options: "ReadOptions",
) -> None:
    """Show what each stage of loading costs, and what a cache would gain.

    SOURCE is package.module:factory, a function that returns a dataset or a loader; an mmdet config;
    a detection cache; or label files.
    """
    from fastload.augmentation.transforms.recipes import RECIPE_NAMES
    from fastload.diagnostics.profiling.sources import ProfileRequest, profile_source

    if recipe not in RECIPE_NAMES:
        raise click.BadParameter(f"choose from {', '.join(RECIPE_NAMES)}", param_hint="--recipe")
    with redirect_stdout(sys.stderr):  # Keep the dataset's own output out of the result.
        result = profile_source(source, ProfileRequest(batch_size, samples, recipe, options, labels))
    click.echo(json.dumps(result.to_dict(step_time), indent=2) if as_json else result.describe(step_time))
