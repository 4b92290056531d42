"""Backup heads by conditional co-ablation."""

from functools import partial

from lesion import find_backups
from lesion.engine.model.model import Model
from lesion.papers.backups import induction, ioi, synthetic
from lesion.papers.backups.reported import FAMILIES, LARGER, SMALL, checks, claims
from lesion.papers.options import GPT2
from lesion.papers.run import Reproduction

__all__ = ["PAPER", "checks", "claims", "measure"]

PAPER = "Gong et al. (arXiv 2607.01940)"


def measure(run: Reproduction) -> None:
    name = run.options.model or GPT2
    model = run.load(name)
    if name != GPT2:
        ioi.measure_waking(run, name, model)
        induction.measure(run, name, model)
        return
    ioi.measure(run, model)
    _greater_than(run, model)
    induction.measure(run, GPT2, model)
    del model
    synthetic.measure(run)
    if run.options.model is None:
        for name, model in run.available([*SMALL, *(FAMILIES.values() if run.full else ())]):
            induction.measure(run, name, model)
        for name, model in run.available(LARGER if run.full else ()):
            ioi.measure_waking(run, name, model)


def _greater_than(run: Reproduction, model: Model) -> None:
    """The primaries are the MLPs that write the answer most directly."""
    find, primary = partial(find_backups, model, task="greater-than", ablation="zero", **run.keywords), None
    for units in ("mlps", "heads", "neurons"):
        summary = find(primary=primary, units=units).summary
        primary, named = summary["primary"], len(summary["backups"])
        run.log.add(f"greater-than {units} named", named)
        confirmed = summary["knockout"]["verdict"] == "confirmed"
        run.log.add(f"greater-than {units} confirmed", named * confirmed)
