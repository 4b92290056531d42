"""Say in plain words what a sweep found, and what to be careful about."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.methods.common import accuracy
from lesion.methods.common.dataset import Dataset
from lesion.methods.sweep.effects import NEGLIGIBLE
from lesion.methods.sweep.options import SweepOptions
from lesion.units import NOUNS, UNITS, join

_NOUNS = {plural: NOUNS[kind] for plural, kind in UNITS.items()}
_NOUNS |= {"features": "firing feature", "residual": "residual site", "routes": "route"}
BYPASSED = (
    "This model's layers also read embeddings of their own, or the keys and values of earlier layers. So an "
    "edit of the residual stream does not replace all that the model knows of a token."
)


def describe(summary: dict[str, Any], scores: pd.DataFrame, options: SweepOptions, dataset: Dataset) -> str:
    shown = scores[scores["exact"] & (scores["effect"].abs() > summary["noise_floor"])]
    shown = shown[shown["effect"].abs() > NEGLIGIBLE * shown["effect"].abs().max()]
    label, before = Metric(summary["metric"]).label, summary["metric_before"]
    if options.attribution:
        named = _largest(shown)
        what = f"{label} of {before:.2f}"
        what = "top token's log-probability" if summary["metric"] == Metric.KL else what
        moves = _moves(named, "contribution", "raised most by", "lowered most by") or "moved by no part"
        sentences = [f"The {what} is {moves}."]
    else:
        swapped = shown["position"].isin(summary["swapped"])
        named, sentences = _largest(shown[~swapped]), [_action(summary, options, dataset)]
        moves = _moves(named, "effect", "rises most with", "falls most with")
        if not swapped.any():
            sentences.append(f"From {before:.2f}, the {label} {moves or 'moves only by rounding'}.")
        else:
            text, peak = _at_the_swap(shown[swapped], summary)
            sentences.append(f"From {before:.2f}, the {label} {text}.")
            if len(summary["swapped"]) < len(summary["axes"]["at"]):
                sentences.append(f"Elsewhere it {moves or 'hardly moves'}.")
            named = pd.concat([peak, named])
    if summary["n_distinct_prompts"] > 1 and len(named):
        sentences.append(_certainty(summary, named))
    if summary["top_choice_clean"] is not None:
        shares = summary["answer_metric"], summary["accuracy_clean"], summary["top_choice_clean"]
        sentences.append(f"In the intact model, {accuracy.in_words(*shares)}.")
    return " ".join(sentences)


def _action(summary: dict[str, Any], options: SweepOptions, dataset: Dataset) -> str:
    count, noun = summary["n_units"], _NOUNS.get(options.units, "unit")
    if options.units in UNITS and len(summary["axes"]["at"]) > 1:
        noun += "–position pair"
    donor = "the counterfactual" if dataset.reference == "counterfactuals" else "another prompt"
    done = {
        "zero": "cut" if options.units == "routes" else "zeroed",
        "mean": f"replaced by its mean over the {dataset.reference}",
        "resample": "restored in the counterfactual run" if options.denoise else f"patched from {donor}",
        "restore": "restored to its value in the intact model",
    }
    text = done[dataset.ablation] + f", in a window of {options.window} layers" * (options.window > 1)
    text += f", with noise on the embeddings at {options.noise}" * bool(options.noise)
    text += ", on top of the given edits" * bool(options.edits)
    if options.to is not None:
        text += f", on its path to {join(options.to) if options.to else 'the logits'} alone"
    which = f"each of {count:,} {noun}s in turn" if count > 1 else f"one {noun}"
    return f"{_technique(options, dataset)}: {which} was {text}."


def _technique(options: SweepOptions, dataset: Dataset) -> str:
    if options.to is not None:
        return "Path patching"
    if options.noise:
        return "Causal tracing"
    return "Ablation" if dataset.ablation in ("zero", "mean") else "Activation patching"


def _largest(scores: pd.DataFrame) -> pd.DataFrame:
    """The three largest of each sign, clear or not."""
    return scores.groupby(scores["effect"] > 0).head(3)


def _moves(named: pd.DataFrame, column: str, up: str, down: str) -> str:
    """It starts with the sign of the very largest."""
    clauses = []
    for rising, rows in named.groupby(named[column] > 0, sort=False):
        units = (f"{unit} ({value:+.3g})" for unit, value in rows[["label", column]].to_numpy())
        clauses.append(f"{up if rising else down} {join(units)}")
    return ", and ".join(clauses)


def _at_the_swap(cells: pd.DataFrame, summary: dict[str, Any]) -> tuple[str, pd.DataFrame]:
    """Patching the stream there swaps the text itself. What it shows is how deep the effect lasts."""
    peak = cells.head(1)
    effect = peak["effect"].item()
    deepest = cells["layer"][cells["effect"] / effect >= 0.5].max()
    where = join(dict.fromkeys(f"@{summary['spans'].get(place, place)}" for place in summary["swapped"]))
    text = (
        f"{'rises' if effect > 0 else 'falls'} by up to {abs(effect):.3g} at {where}, where the two texts "
        f"differ, and a patch there has half of that effect or more up to layer {deepest}"
    )
    return text, peak


def _certainty(summary: dict[str, Any], named: pd.DataFrame) -> str:
    count, total = summary["n_clear"], summary["n_units"]
    among = f"the {summary['n_exact']:,} measured exactly" if summary["screen"] else f"the {total:,}"
    text = (
        f"{f'{count:,}' if count else 'None'} of {among} {'is' if count < 2 else 'are'} significant after "
        "correcting for multiple comparisons"
    )
    unclear = named["label"][~named["clear"]].tolist()
    if not count:
        return f"{text}, so every effect is uncertain."
    if unclear:
        return f"{text}, but {join(unclear)} {'is' if len(unclear) == 1 else 'are'} not among them."
    return f"{text}."


def cautions(summary: dict[str, Any], scores: pd.DataFrame, dtype: str) -> Iterator[str]:
    if summary["n_distinct_prompts"] == 1:
        yield "One prompt gives no intervals, and no sign of whether the effects hold for others."
    if not scores["effect"].any():
        yield "No edit could change anything. A path stays at one position, and equal text patches to itself."
    if summary["metric_counterfactual"] is not None and "share" not in scores:
        yield "The counterfactuals do not clearly change the metric, so patching from them shows little."
    if dtype not in ("float32", "float64"):
        yield (
            f"In {dtype}, rounding alone moves the metric by about {summary['noise_floor']:.2g}. "
            "Confirm smaller effects in float32."
        )
