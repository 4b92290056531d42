"""Say in plain words what a search found, and what to be careful about."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.methods.backups.scoring import ROUNDING
from lesion.methods.common import accuracy
from lesion.units import join

_FEW_PROMPTS = 16
_MOST_LISTED = 16


def describe(summary: dict[str, Any], noun: str) -> str:
    primary, backups = summary["primary"], summary["backups"]
    metric = Metric(summary["metric"]).label
    one = len(primary) == 1
    without = f"once {join(primary)} {'is' if one else 'are'} removed"
    if summary["n_passing"] > len(backups):
        sentences = [f"At least {len(backups)} {noun}s matter more {without}: {_listed(backups)}."]
    elif len(backups) > 1:
        sentences = [f"{len(backups)} {noun}s matter more {without}: {_listed(backups)}."]
    elif backups:
        sentences = [f"One {noun} matters more {without}: {backups[0]}."]
    else:
        sentences = [f"No {noun} stands out as a backup {without}."]
    if opposing := summary["opposing"]:
        sentences.append(f"{_listed(opposing)} work{'s' * (len(opposing) == 1)} against the answer, though.")
    if uncertain := summary["uncertain"]:
        sentences.append(
            f"{_listed(uncertain)} {'is' if len(uncertain) == 1 else 'are'} uncertain: the effect on the "
            "output grew, but not clearly enough to call it self-repair."
        )
    if summary["primary_proposed"]:
        sentences.append("No primaries were given, so those that write the answer most directly were taken.")
    scope = f"Over all {summary['n_prompts']} prompts" if summary["n_prompts"] > 1 else "On the one prompt"
    intact = "" if summary["metric"] == Metric.KL else f"{summary['metric_clean']:.2f} intact and "
    sentences.append(
        f"{scope}, the {metric} is {intact}{summary['metric_without_primary']:.2f} without the "
        f"{'primary' if one else 'primaries'}."
    )
    if summary["top_choice_clean"] is not None:
        before, after = (
            (summary["answer_metric"], summary[f"accuracy_{state}"], summary[f"top_choice_{state}"])
            for state in ("clean", "without_primary")
        )
        sentences.append(
            f"Intact, {accuracy.in_words(*before)}; without {'it' if one else 'them'}, on "
            f"{accuracy.in_figures(*after)}."
        )
    if backups:
        sentences.append(_knockout(summary, metric, noun))
    if removal := summary["removal"]:
        sentences.append(_removal(removal, metric, summary["answer_metric"]))
    if (comparison := summary["comparison"]) and (aucs := comparison["auc"]):
        best = max((method for method in aucs if method != "gain"), key=aucs.__getitem__)
        sentences.append(
            f"On the known backups this ranking has an AUC of {aucs['gain']:.2f}, against "
            f"{aucs[best]:.2f} for the best other method, {best}."
        )
    return " ".join(sentences)


def _listed(units: list[str]) -> str:
    return join(units if len(units) <= _MOST_LISTED else [*units[:8], f"{len(units) - 8} more"])


def _knockout(summary: dict[str, Any], metric: str, noun: str) -> str:
    if (check := summary["knockout"])["verdict"] == "skipped":
        return f"This was not checked by a knock-out, because {check['reason']}."
    outcome = {
        "confirmed": "confirms the takeover",
        "inconclusive": "is inconclusive",
        "contradicted": "contradicts a takeover",
    }[check["verdict"]]
    return (
        f"A knock-out on {summary['n_held_out']} held-out prompts {outcome}: removing "
        f"{'them' if len(summary['backups']) > 1 else 'it'} as well takes the {metric} from "
        f"{check['metric_without_primary']:.2f} to {check['metric_without_backups_too']:.2f}, against "
        f"{check['metric_without_random_too']:.2f} for random {noun}s matched by layer."
    )


def _removal(removal: dict[str, Any], metric: str, answer_metric: str) -> str:
    units, n = join(removal["units"]), removal["n_rounds"]
    where = "held-out" if removal["held_out"] else "searched"
    left = f"the {where} {metric} at {removal['metric']:.2f}"
    if removal["gone"]:
        text = f"Removing {units} ends the behaviour, leaving {left}."
    else:
        after = f" after {n} round{'s' * (n > 1)}" if n else ""
        text = f"The repeated search stopped{after}, because {removal['stopped']}. "
        text += f"Removing {units} leaves {left}."
    text += f" Then {accuracy.in_words(answer_metric, removal['accuracy'], removal['top_choice'])}."
    if direct := removal["by_direct_effect"]:
        text += f" The backups were not enough, so {join(direct)} went too, for writing the answer directly."
    return text


def cautions(summary: dict[str, Any], tables: dict[str, pd.DataFrame], noun: str) -> Iterator[str]:
    searched = summary["n_prompts"] - summary["n_held_out"]
    if searched < _FEW_PROMPTS:
        yield (
            f"The search had only {searched} prompt{'s' * (searched > 1)}. Intervals are wide or missing, "
            "and real backups may not clear the threshold. About 50 prompts are enough."
        )
    if summary["primary_energy"] <= ROUNDING and not summary["backups"]:
        yield "Removing the primaries changed nothing. Check them, or try another ablation."
    signed = summary["metric"] == Metric.LOGIT_DIFFERENCE and summary["metric_clean"] > 0
    if summary["backups"] and signed and summary["metric_without_primary"] < 0.1 * summary["metric_clean"]:
        yield "The behaviour is already gone without the primaries, so these backups do not repair it."
    if summary["typical_ratio"] > 1.5:
        yield (
            f"The median {noun} matters {summary['typical_ratio']:.1f} times more without the primaries. "
            f"A change this broad singles no {noun} out, so a backup must beat it."
        )
    if (proposal := tables.get("proposal")) is not None:
        unclear = proposal["unit"].isin(summary["primary"]) & ~(proposal["effect_high"] < 0)
        if unclear.any():
            yield f"The direct effect of {join(proposal['unit'][unclear])} may be zero. Use --primary."
