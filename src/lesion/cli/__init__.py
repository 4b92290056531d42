"""The command line. Each command parses, calls and prints, and imports torch only once it must."""

import sys

import typer

from lesion._version import __version__
from lesion.cli import inspect, report, reproduce, verdicts
from lesion.cli.flags import command
from lesion.cli.running import LoadFlags, RunFlags, run_method, say
from lesion.errors import LesionError
from lesion.methods.adaptation.options import AdaptOptions
from lesion.methods.audit.options import AuditOptions
from lesion.methods.backups.options import BackupOptions
from lesion.methods.circuits.options import CircuitOptions
from lesion.methods.directions.options import DirectionOptions
from lesion.methods.look.options import LookOptions
from lesion.methods.probes.options import ProbeOptions
from lesion.methods.pruning.options import PruneOptions
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.sweep.options import SweepOptions
from lesion.methods.training.options import TrainOptions

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("look")(command("look", run_method, LookOptions, RunFlags))
app.command("audit")(command("audit", run_method, AuditOptions, verdicts.VerdictFlags))
app.command("direction")(command("direction", run_method, DirectionOptions, verdicts.VerdictFlags))
for options in (
    CircuitOptions,
    BackupOptions,
    SweepOptions,
    RetrievalOptions,
    ProbeOptions,
    SpectrumOptions,
    PruneOptions,
    AdaptOptions,
    TrainOptions,
):
    app.command(options.command)(command(options.command, run_method, options, RunFlags))
app.command("reproduce")(reproduce.reproduce)
app.command("report")(report.report)
app.command("inspect")(command("inspect", inspect.inspect, LoadFlags))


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
        say(f"Error: {error}", sys.stderr)
        sys.exit(2)
