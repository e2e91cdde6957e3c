"""Prints text that contains names from a dataset."""

import sys

import click

__all__ = ["print_text"]


def print_text(text: str) -> None:
    """Print `text`, with backslash escapes for the characters that the encoding of stdout does not have."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
