"""Say in plain words what a search found, and what to be careful about."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lesion.data.examples import Metric
from lesion.methods.backups.scoring import ROUNDING
from lesion.units import join

_FEW_PROMPTS = 16


def describe(summary: dict[str, Any]) -> str:
    primary, backups = summary["primary"], summary["backups"]
    metric = Metric(summary["metric"]).label
    one = len(primary) == 1
    without = f"once {join(primary)} {'is' if one else 'are'} removed"
    if len(backups) > 1:
        sentences = [f"{len(backups)} heads matter more {without}: {join(backups)}."]
    elif backups:
        sentences = [f"One head matters more {without}: {backups[0]}."]
    else:
        sentences = [f"No head clearly matters more {without}."]
    if summary["primary_proposed"]:
        sentences.append("No primaries were given, so they were proposed by first-order direct effect.")
    sentences.append(
        f"Over all {summary['n_prompts']} prompt{'s' * (summary['n_prompts'] > 1)}, the {metric} is "
        f"{summary['metric_clean']:.2f} intact and {summary['metric_without_primary']:.2f} without the "
        f"{'primary' if one else 'primaries'}."
    )
    check = summary["knockout"]
    if check["verdict"] != "skipped":
        them = "them" if len(backups) > 1 else "it"
        outcome = {
            "confirmed": "confirms the takeover",
            "inconclusive": "is inconclusive",
            "contradicted": "contradicts a takeover",
        }[check["verdict"]]
        sentences.append(
            f"A knock-out on {summary['n_held_out']} held-out prompts {outcome}: removing "
            f"{them} as well takes the {metric} from {check['metric_without_primary']:.2f} to "
            f"{check['metric_without_backups_too']:.2f}, against {check['metric_without_random_too']:.2f} "
            "for random heads matched by layer."
        )
    elif backups:
        sentences.append(f"This was not checked by a knock-out, because {check['reason']}.")
    return " ".join(sentences)


def cautions(summary: dict[str, Any], agreement: pd.DataFrame | None, dtype: str) -> Iterator[str]:
    searched = summary["n_prompts"] - summary["n_held_out"]
    if searched < _FEW_PROMPTS:
        yield (
            f"The search had only {searched} prompt{'s' * (searched > 1)}. Intervals are wide or missing, "
            "and real backups may not clear the threshold. About 50 prompts are enough."
        )
    chance = {Metric.LOGIT_DIFFERENCE: 0.65, Metric.LOG_PROBABILITY: 0.25, Metric.KL: 0.0}
    if summary["accuracy_clean"] < chance[Metric(summary["metric"])]:
        yield (
            f"The intact model gets only {summary['accuracy_clean']:.0%} of these prompts right, "
            "so there may be no behaviour to back up."
        )
    if summary["primary_energy"] <= ROUNDING and not summary["backups"]:
        yield "Removing the primaries changed nothing. Check the heads, or try another ablation."
    if summary["typical_gain"] > 1.5:
        yield (
            f"The median head matters {summary['typical_gain']:.1f} times more without the primaries. "
            "The change is broad, so only heads that stand out from it were named."
        )
    if agreement is not None:
        if missed := [
            unit for unit in agreement["unit"][agreement["spot_check"]] if unit in summary["backups"]
        ]:
            yield f"A random spot check found {join(missed)}, which the screen missed. Use --exact."
        elif summary["screen"]["ratio_error"] > 1.5:
            yield "The screen's estimates agree poorly with the exact values. Use --exact."
    if dtype not in ("float32", "float64"):
        yield f"In {dtype}, rounding adds to every energy and can hide weak backups. Confirm them in float32."
