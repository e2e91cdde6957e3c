"""Renders a report as one HTML page that needs no script and no other file."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from fastload.starvation.charts import render_charts
from fastload.starvation.report import Comparison
from fastload.starvation.sources import Run

__all__ = ["render_page"]

_CODE_PATTERN = re.compile(r"`([^`]+)`")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>fastload report</title>
<style>
body { font: 16px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 60rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1, h2 { font-size: 1.3rem; margin: .2rem 0 .6rem }
h3 { font-size: 1rem; margin: 1.4rem 0 .2rem }
p { margin: .25rem 0 }
section { margin-top: 2rem }
svg { width: 100%; height: auto }
.finding { border-left: 4px solid #c2570c; background: #fdf5ee; padding: .4rem .8rem; margin: .7rem 0 }
.quiet { color: #57606a; font-size: .9rem }
</style>
"""


def render_page(runs: Sequence[Run]) -> str:
    """Return the page for one run, or for a comparison if `runs` has two (before and after)."""
    if len(runs) == 1:
        return _HEAD + _render_section(runs[0], "", "h1")
    headline = _render_tag("h1", Comparison(runs[0].report, runs[1].report).summary)
    return (
        _HEAD
        + headline
        + _render_section(runs[0], "Before: ", "h2")
        + _render_section(runs[1], "After: ", "h2")
    )


def _render_section(run: Run, label: str, heading: str) -> str:
    report = run.report
    parts = [
        _render_tag("p", label + run.name, "quiet"),
        _render_tag(heading, report.summary),
        _render_paragraphs(report.details()),
    ]
    for finding in report.findings:
        title = _render_tag("strong", finding.kind.replace("_", " ").capitalize())
        parts.append(
            f'<div class="finding">{title}{_render_paragraphs([finding.evidence, finding.next_step])}</div>'
        )
    parts += [_render_tag("p", note, "quiet") for note in report.notes]
    for title, chart in render_charts(run):
        parts += [_render_tag("h3", title), chart or _render_tag("p", "Not recorded.", "quiet")]
    return "<section>\n" + "\n".join(parts) + "\n</section>\n"


def _render_paragraphs(texts: Iterable[str]) -> str:
    return "".join(_render_tag("p", text) for text in texts)


def _render_tag(name: str, text: str, css_class: str = "") -> str:
    content = _CODE_PATTERN.sub(r"<code>\1</code>", escape(text))
    return f'<{name} class="{css_class}">{content}</{name}>'
