"""`lesion reproduce`."""

import typer

from lesion.cli.flags import command
from lesion.cli.running import RunFlags
from lesion.engine.jobs import job
from lesion.papers.options import PAPERS, ReproduceOptions


def _run(name: str, options: ReproduceOptions, flags: RunFlags) -> None:
    flags.check_out(options, options.model)
    if (
        options.train or options.epochs or name in ("dictionaries", "spectrum")
    ):  # These mostly train, which is not shared.
        job.go_alone()

    from lesion.engine.loading.placement import check_device
    from lesion.papers import run

    flags.deliver(run.reproduce(options, flags.load, str(check_device(flags.device))))


_NAME = typer.Argument(metavar="NAME", help=f"What to reproduce: {', '.join(PAPERS)}.")
reproduce = command(ReproduceOptions.command, _run, ReproduceOptions, RunFlags, argument=_NAME)
