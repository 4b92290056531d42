"""`lesion audit`, which also lists its checks, and can exit with their verdict."""

import shutil
import sys
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

from lesion.cli.running import RunFlags, say
from lesion.errors import printable
from lesion.methods.common.declaring import Option, switch

if TYPE_CHECKING:
    from lesion.results.result import Result


@dataclass(kw_only=True)
class AuditFlags(RunFlags):
    strict: Option[bool] = switch(False, "Exit with status 1 if a check fails.")

    def deliver(self, result: "Result") -> None:
        if not self.json:
            _list_checks(result)
        super().deliver(result)
        if self.strict and result.summary["verdict"] == "fail":
            raise typer.Exit(1)


def _list_checks(result: "Result") -> None:
    width = max(min(shutil.get_terminal_size().columns, 120), 60) if sys.stdout.isatty() else sys.maxsize
    for row in result.tables["checks"].to_dict("records"):
        start = f"{row['check']:<11}{row['verdict']:<14}"
        text, indent = printable(f"{row['reading']} {row['advice']}"), " " * len(start)
        for line in textwrap.wrap(
            text, width, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False
        ):
            say(line, sys.stdout)
    say("", sys.stdout)
