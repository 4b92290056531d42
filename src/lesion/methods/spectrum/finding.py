"""Say in plain words what a spectrum shows, and what it does not."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from lesion.engine.model.model import Model
from lesion.methods.spectrum.text import BlockedText, tokens_needed
from lesion.stats.estimate import Estimate
from lesion.stats.koopman.halves import Convergence
from lesion.units import join


def summarise(tables: dict[str, pd.DataFrame], curves: Sequence[Convergence]) -> dict[str, Any]:
    layers, eigenvalues = tables["layers"], tables["eigenvalues"]
    slope = Estimate(*Convergence.pooled(curves).exponent()[:, 0].tolist())
    return {
        "layers": layers["layer"].tolist(),
        "n_eigenvalues": len(eigenvalues),
        "n_resolved": int(eigenvalues["resolved"].sum()),
        "median_error": float(eigenvalues["error"].median()),
        **{name: None if math.isnan(value) else value for name, value in slope.columns("exponent").items()},
        **{name: fmean(layers[name]) for name in ("residual", "residual_identity")},
    }


def describe(summary: dict[str, Any]) -> str:
    sentences = [_compared(summary["comparison"], summary["layers"])] if summary["comparison"] else []
    resolved = f"{summary['n_resolved']:,}" if summary["n_resolved"] else "none"
    sentences.append(
        f"From {summary['n_tokens']:,} tokens, the {summary['n_eigenvalues']:,} eigenvalues of "
        f"{_layers(summary['layers'])} have a median error of {summary['median_error']:.2g}, and "
        f"{resolved} can be told apart from the nearest other."
    )
    if summary["comparison"]:
        return " ".join(sentences)
    if summary["exponent"] is not None:
        slope, low, high = (
            f"{summary[f'exponent{end}']:.2f}".replace("-", "−") for end in ("", "_low", "_high")
        )
        sentences.append(
            f"Between halves of the text, the largest error goes as tokens to the power {slope} "
            f"({low} to {high}), where theory gives −0.5."
        )
    sentences.append(
        f"On held-out text, the linear model misses {summary['residual']:.0%} of the observables' spread, "
        f"against {summary['residual_identity']:.0%} if a layer is taken to do nothing."
    )
    return " ".join(sentences)


def _compared(found: dict[str, Any], layers: list[int]) -> str:
    if not found["related"]:
        return (
            f"{found['model']} cannot be compared with this model layer for layer, since "
            f"{found['why_unrelated']}, so there is a ranking and no verdict. The spectra are "
            f"{found['distance']:.2g} apart, or {found['ratio']:.1f}× what other text or other observables "
            f"would give. Furthest apart: {_layers(found['ranking'][:3])}."
        )
    if not (differing := found["differing_layers"]):
        return (
            f"The copy {found['model']} does not differ by more than sampling noise at {_layers(layers)}: "
            f"it reaches {found['largest_ratio']:.2f}× that noise. They may still behave differently."
        )
    inherited = ""
    if later := found["inheriting_layers"]:
        inherited = f" The input of {_layers(later)} already differs, so the cause may lie earlier."
    return (
        f"The copy {found['model']} differs by more than sampling noise at {_layers(differing)}, by up to "
        f"{found['largest_ratio']:.1f}× that noise.{inherited}"
    )


def _layers(numbers: list[int]) -> str:
    if len(numbers) > 3 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"layers {numbers[0]} to {numbers[-1]}"
    return f"layer{'s' * (len(numbers) > 1)} {join(numbers)}"


def cautions(
    summary: dict[str, Any], model: Model, text: BlockedText, layers: pd.DataFrame, size: int
) -> Iterator[str]:
    if summary["text"] == "sampled":
        yield "The model wrote the text itself. A spectrum depends on the text, so use --text for yours."
    if text.n_windows < text.asked:
        yield f"The text gave only {text.n_windows:,} of the {text.asked:,} windows."
    if summary["exponent"] is None:
        yield (
            f"There is too little text: with {text.n_tokens:,} tokens the errors are rough, and convergence "
            f"cannot be measured. Fit at least {tokens_needed(model, layers['size'].max()):,}."
        )
    if len(short := layers[layers["size"] < size]):
        yield (
            f"At {_layers(short['layer'].tolist())}, as few as {short['size'].min()} "
            f"of the {size} observables are independent. The others were left out."
        )
    if crowded := summary["n_eigenvalues"] - summary["n_resolved"]:
        yield (
            f"{crowded:,} of the {summary['n_eigenvalues']:,} eigenvalues are too close to a neighbour to "
            "tell apart, so their single modes mean little. More text or a smaller --size parts them."
        )
