import json
from pathlib import Path

import click

__all__ = ["report"]

_SOURCE = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("source", type=_SOURCE)
@click.argument("after", type=_SOURCE, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with charts."
)
def report(source: Path, after: Path | None, as_json: bool, html: Path | None) -> None:
    """Report whether a run waited for input, and what else slowed it.

    SOURCE is a directory of traces, or a log of mmengine, mmdet 2, maskrcnn-benchmark, detectron2,
    MetricLogger, YOLOX, MTR or OpenPCDet. With AFTER, the two runs are compared.
    """
    from fastload.starvation.report import Comparison
    from fastload.starvation.sources import read_run

    paths = [source, after] if after else [source]
    if html and html.exists() and any(map(html.samefile, paths)):
        raise click.UsageError(f"--html would overwrite {html}, which is being read")
    runs = list(map(read_run, paths))
    result = Comparison(runs[0].report, runs[1].report) if after else runs[0].report
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))
    if html:
        from fastload.starvation.page import render_page

        html.write_text(render_page(runs), encoding="utf-8", errors="replace")
