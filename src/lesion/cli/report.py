"""`lesion report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lesion.cli.running import say


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A saved result.", readable=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write it. By default, report.html in DIR.")
    ] = None,
) -> None:
    """Draw a saved result's report again. It needs no model."""
    from lesion.results.redraw import redraw

    result, path, kept = redraw(folder.expanduser(), out and out.expanduser())
    for warning in result.warnings:
        say(f"Warning: {warning}", sys.stderr, wrap=True)
    if kept:
        say(f"The earlier report may have been edited, so it is kept as {kept}.", sys.stderr)
    say(f"Report: {path}", sys.stdout)
