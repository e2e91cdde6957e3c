"""The `fastload` command. Subcommands import the library only when they run, to keep --help fast."""

import click

from fastload.cli.build_cache import build_cache
from fastload.cli.demo import demo
from fastload.cli.inspect import inspect
from fastload.cli.profile import profile
from fastload.cli.report import report
from fastload.cli.verify import verify
from fastload.cli.version import print_version
from fastload.cli.watch import watch
from fastload.core.errors import BadSamplesError, FastloadError
from fastload.core.optional import explain_missing_dependency

__all__ = ["main"]


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            with explain_missing_dependency():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click handles this error by exiting without a message.
        except BadSamplesError as error:
            raise click.ClickException(str(error)) from error
        except (FastloadError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error


@click.group(cls=_ErrorReportingGroup, commands=[build_cache, demo, inspect, profile, report, verify, watch])
@click.option(
    "--version",
    is_flag=True,
    expose_value=False,
    callback=print_version,
    help="Show the version, and which Pillow, DALI and device are in use.",
)
def main() -> None:
    """Stop GPUs waiting for input in detection and instance-segmentation training."""
