from pathlib import Path

import click

from fastload.cli.exiting import skip_gc_at_exit
from fastload.cli.printing import print_text

__all__ = ["verify"]


@click.command()
@click.argument("cache", type=click.Path(path_type=Path))
def verify(cache: Path) -> None:
    """Check every checksum of CACHE, and compare it with its source where that is present."""
    from fastload.diagnostics.inspection.verify import verify_cache

    skip_gc_at_exit()
    result = verify_cache(cache)
    for error in result.errors:
        print_text(error)
    if result.errors:
        count = len(result.errors)
        raise click.ClickException(f"{cache} has {count:,} error{'s' * (count > 1)}; {result.repair_advice}")
    print_text(f"{cache}: {result.success_message}")
