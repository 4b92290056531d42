"""Say in plain words what a sweep found, and what to be careful about."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lesion.data.examples import Metric
from lesion.methods.sweep.effects import LEADERS
from lesion.methods.sweep.request import Request
from lesion.units import join

_NOUNS = {"heads": "head", "mlps": "MLP", "neurons": "neuron", "residual": "site", "routes": "route"}


def action(request: Request) -> str:
    """What was done to each unit, to start a sentence."""
    unit = f"one {_NOUNS[request.units]} at a time"
    if request.denoise:
        text = f"Restoring {unit} in the counterfactual run"
    elif request.ablation == "zero":
        text = f"{'Cutting' if request.units == 'routes' else 'Zeroing'} {unit}"
    else:
        text = f"Replacing {unit} by its mean" if request.ablation == "mean" else f"Resampling {unit}"
    if request.receivers is not None:
        text += f", on its path to {join(request.receivers) if request.receivers else 'the logits'} alone,"
    return text


def describe(summary: dict[str, Any], scores: pd.DataFrame, request: Request) -> str:
    label, n, several = Metric(summary["metric"]).label, summary["n_units"], summary["n_prompts"] > 1
    measured = scores[scores["exact"] & (scores["effect"].abs() > summary["noise_floor"])]
    shown = measured[measured["clear"]] if summary["n_clear"] else measured
    sign = -1 if request.attribution else 1
    # A unit with a hundredth of the largest effect is not worth a place in the sentence.
    shown = shown[shown["effect"].abs() > 0.01 * shown["effect"].abs().max()]
    sides = {side: shown[side * sign * shown["effect"] > 0].head(3) for side in (-1, 1)}
    verbs = {-1: "lowered", 1: "raised"} if request.attribution else {-1: "falls", 1: "rises"}
    clauses = [
        f"{verbs[side]} most {'by' if request.attribution else 'with'} "
        + join(
            f"{unit} ({sign * effect:+.3g})"
            for unit, effect in zip(rows["unit"], rows["effect"], strict=True)
        )
        for side, rows in sorted(
            sides.items(), key=lambda item: item[1]["rank"].min() if len(item[1]) else n + 1
        )
        if len(rows)
    ]
    if request.attribution:
        what = "logit difference" if summary["metric"] == Metric.LOGIT_DIFFERENCE else "logit"
        sentences = [
            f"The {what} of {summary['logit']:.2f} is {', and '.join(clauses) or 'zero in every part'}."
        ]
    else:
        start = f"{action(request)} was tried on {n:,} unit{'s' * (n > 1)}."
        change = ", and ".join(clauses) or "does not move beyond rounding"
        sentences = [start, f"The {label} starts at {summary['metric_before']:.2f}. It {change}."]
    if several and clauses:
        among = f"the {summary['n_exact']:,} measured exactly" if summary["screen"] else "them"
        count = f"{summary['n_clear']:,}" if summary["n_clear"] else "None"
        verb = "is" if summary["n_clear"] < 2 else "are"
        sentences.append(f"{count} of {among} {verb} clear of zero, allowing for all {n:,}.")
    return " ".join(sentences)


def cautions(summary: dict[str, Any], tables: dict[str, pd.DataFrame], dtype: str) -> Iterator[str]:
    if summary["n_prompts"] == 1:
        yield "One prompt gives no intervals, and no sign of whether the effects hold for others."
    if summary["metric_counterfactual"] is not None and "share" not in tables["scores"]:
        yield "The counterfactuals do not clearly change the metric, so patching from them shows little."
    if (agreement := tables.get("screen")) is not None:
        leaders = tables["scores"].head(LEADERS)
        missed = agreement["unit"][agreement["spot_check"] & agreement["unit"].isin(leaders["unit"])]
        if len(missed):
            yield f"A random spot check found {join(missed)}, which the screen missed. Use --exact."
        elif summary["screen"]["error"] > 0.5 or not leaders["exact"].all():
            yield "The screen agrees poorly with the exact effects. Use --exact, perhaps with --layers."
    if dtype not in ("float32", "float64"):
        yield (
            f"In {dtype}, rounding alone moves the metric by about {summary['noise_floor']:.2g}. "
            "Confirm smaller effects in float32."
        )
