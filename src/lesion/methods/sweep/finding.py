"""Say in plain words what a sweep found, and what to be careful about."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lesion.data.examples import Metric
from lesion.methods.sweep.effects import LEADERS
from lesion.methods.sweep.request import Request
from lesion.units import join

_NOUNS = {
    "heads": "head",
    "mlps": "MLP",
    "neurons": "neuron",
    "features": "firing feature",
    "residual": "residual site",
    "routes": "route",
}


def describe(summary: dict[str, Any], scores: pd.DataFrame, request: Request) -> str:
    shown = scores[scores["exact"] & (scores["effect"].abs() > summary["noise_floor"])]
    shown = shown[shown["clear"]] if summary["n_clear"] else shown
    # A unit with a hundredth of the largest effect is not worth a place in the sentence.
    shown = shown[shown["effect"].abs() > 0.01 * shown["effect"].abs().max()]
    if request.attribution:
        what = "logit difference" if summary["metric"] == Metric.LOGIT_DIFFERENCE else "logit"
        moves = _extremes(shown, "contribution", "raised most by", "lowered most by") or "zero in every part"
        sentences = [f"The {what} of {summary['logit']:.2f} is {moves}."]
    else:
        moves = _extremes(shown, "effect", "rises most with", "falls most with") or "moves only by rounding"
        label = Metric(summary["metric"]).label
        sentences = [_action(summary, request), f"From {summary['metric_before']:.2f}, the {label} {moves}."]
    if summary["n_prompts"] > 1 and len(shown):
        count, total = summary["n_clear"], summary["n_units"]
        among = f"the {summary['n_exact']:,} measured exactly" if summary["screen"] else f"the {total:,}"
        sentences.append(
            f"{f'{count:,}' if count else 'None'} of {among} {'is' if count < 2 else 'are'} clear of zero, "
            "allowing for the number tried."
        )
    return " ".join(sentences)


def _action(summary: dict[str, Any], request: Request) -> str:
    count, noun = summary["n_units"], _NOUNS[request.units]
    if request.units in ("heads", "mlps", "neurons", "features") and len(summary["axes"]["at"]) > 1:
        noun += "–position pair"
    done = {"zero": "cut" if request.units == "routes" else "zeroed", "mean": "replaced by its mean"}
    text = (
        "restored in the counterfactual run" if request.denoise else done.get(request.ablation, "resampled")
    )
    if request.receivers is not None:
        text += f", on its path to {join(request.receivers) if request.receivers else 'the logits'} alone"
    return f"Each of {count:,} {noun}s in turn was {text}." if count > 1 else f"One {noun} was {text}."


def _extremes(scores: pd.DataFrame, column: str, up: str, down: str) -> str:
    """The three largest of each sign, starting with the sign of the very largest."""
    clauses = []
    for rising, rows in scores.groupby(scores[column] > 0, sort=False):
        named = (f"{unit} ({value:+.3g})" for unit, value in rows[["unit", column]].head(3).to_numpy())
        clauses.append(f"{up if rising else down} {join(named)}")
    return ", and ".join(clauses)


def cautions(summary: dict[str, Any], tables: dict[str, pd.DataFrame], dtype: str) -> Iterator[str]:
    if summary["n_prompts"] == 1:
        yield "One prompt gives no intervals, and no sign of whether the effects hold for others."
    if not tables["scores"]["effect"].any():
        yield "No edit could change anything. A path stays at one position, and equal text patches to itself."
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
