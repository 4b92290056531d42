"""Backup heads by conditional co-ablation."""

from lesion import find_backups
from lesion.engine.model.model import Model
from lesion.papers.backups import induction, ioi, synthetic
from lesion.papers.backups.reported import FAMILIES, LARGER, SMALL, checks, claims
from lesion.papers.protocol import GPT2, Run

__all__ = ["PAPER", "checks", "claims", "measure"]

PAPER = "Gong et al. (arXiv 2607.01940)"


def measure(run: Run) -> None:
    if run.model not in (None, GPT2):
        name = str(run.model)
        model = run.load(name)
        ioi.measure_waking(run, name, model)
        induction.measure(run, name, model)
        return
    model = run.load(GPT2)
    ioi.measure(run, model)
    _greater_than(run, model)
    induction.measure(run, GPT2, model)
    del model
    synthetic.measure(run)
    if run.model is None:
        for name, model in run.available([*SMALL, *(FAMILIES.values() if run.full else ())]):
            induction.measure(run, name, model)
        for name, model in run.available(LARGER if run.full else ()):
            ioi.measure_waking(run, name, model)


def _greater_than(run: Run, model: Model) -> None:
    """The primaries are the MLPs that write the answer most directly."""
    primary = None
    for units in ("mlps", "heads", "neurons"):
        summary = find_backups(
            model,
            task="greater-than",
            primary=primary,
            units=units,
            ablation="zero",
            seed=run.seed,
            progress=run.progress.shown,
        ).summary
        primary, named = summary["primary"], len(summary["backups"])
        run.log.add(f"greater-than {units} named", run.seed, named)
        confirmed = summary["knockout"]["verdict"] == "confirmed"
        run.log.add(f"greater-than {units} confirmed", run.seed, named * confirmed)
