"""The command line. Each command parses, calls and prints, and imports torch only once it must."""

import sys

import typer

from lesion._version import __version__
from lesion.cli import (
    adapt,
    audit,
    backups,
    common,
    inspect,
    probe,
    prune,
    report,
    reproduce,
    retrieval,
    spectrum,
    sweep,
    train_dictionary,
)
from lesion.errors import LesionError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("audit")(audit.audit)
app.command("backups")(backups.backups)
app.command("sweep")(sweep.sweep)
app.command("retrieval")(retrieval.retrieval)
app.command("probe")(probe.probe)
app.command("spectrum")(spectrum.spectrum)
app.command("prune")(prune.prune)
app.command("adapt")(adapt.adapt)
app.command("train-dictionary")(train_dictionary.train_dictionary)
app.command("reproduce")(reproduce.reproduce)
app.command("report")(report.report)
app.command("inspect")(inspect.inspect)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lesion {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Test an explanation of a transformer before you trust it."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="lesion")
    except LesionError as error:
        common.say(f"Error: {error}", sys.stderr)
        sys.exit(2)
