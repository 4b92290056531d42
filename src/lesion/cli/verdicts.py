"""`lesion audit` and `lesion direction`, which also list their checks, and can exit with their verdict."""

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

_LISTED = 64


@dataclass(kw_only=True)
class VerdictFlags(RunFlags):
    strict: Option[bool] = switch(False, "Exit with status 1 if the verdict is fail.")

    def deliver(self, result: "Result") -> None:
        if not self.json:
            _list_checks(result)
        super().deliver(result)
        if self.strict and result.summary["verdict"] == "fail":
            raise typer.Exit(1)


def _listed(units: list[str]) -> str:
    most = _LISTED // 4 if "->" in units[0] else _LISTED
    return ", ".join(units[:most]) + f" and {len(units) - most:,} more" * (len(units) > most)


def _list_checks(result: "Result") -> None:
    width = max(min(shutil.get_terminal_size().columns, 120), 60) if sys.stdout.isatty() else sys.maxsize
    summary, checks = result.summary, result.tables["checks"]
    rows = []
    if "circuit" in summary:
        rows.append(
            ("circuit", "proposed" if summary["proposed"] else "claimed", _listed(summary["circuit"]))
        )
    rows += zip(checks["check"], checks["verdict"], checks["reading"] + " " + checks["advice"], strict=True)
    if repair := summary.get("repair"):
        again = ", ".join(f"{name} {verdict}" for name, verdict in repair["checks"].items())
        members = f"It has {len(repair['circuit']):,} members: {_listed(repair['circuit'])}"
        rows.append(("circuit", "best repair", f"{members}. On held-out prompts: {again}."))
    for name, verdict, text in rows:
        start = f"{name:<13}{verdict:<14}"
        for line in textwrap.wrap(
            printable(text),
            width,
            initial_indent=start,
            subsequent_indent=" " * len(start),
            break_on_hyphens=False,
        ):
            say(line, sys.stdout)
    say("", sys.stdout)
