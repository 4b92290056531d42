"""`lesion report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lesion.cli import common


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A saved result.")]) -> None:
    """Draw a saved result's report again. It needs no model."""
    from lesion.results.result import load_result
    from lesion.results.storage import REPORT

    (folder / REPORT).write_text(load_result(folder).to_html(), encoding="utf-8")
    common.say(f"Report: {folder / REPORT}", sys.stdout)
