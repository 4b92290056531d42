"""The entry point: deal the text, fit each layer, compare, and gather the result."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import pandas as pd

from lesion.data.corpus import Corpus, TextLike, read_texts
from lesion.engine.loading import refreshed
from lesion.engine.model import Model
from lesion.engine.observables import Observables
from lesion.engine.runner import running
from lesion.methods import options
from lesion.methods.spectrum import comparison, finding, lifting
from lesion.methods.spectrum.comparison import Side
from lesion.methods.spectrum.layer import Layer, analyse
from lesion.methods.spectrum.measuring import Builder, measure
from lesion.methods.spectrum.request import BUILT_IN, CONTROLS, Request, read_request
from lesion.methods.spectrum.text import Text, deal, encoder_of
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.stats.koopman.halves import Halves
from lesion.targets import Kind, Target

_SHOWN = 3


def fit_spectrum(
    model: Model,
    text: TextLike | Corpus | None = None,
    *,
    layers: int | str | Iterable[int] | None = None,
    compare: Model | None = None,
    dictionary: str = "spectral",
    size: int = 128,
    control: Literal["raw", "residual"] = "raw",
    estimator: Literal["least-squares", "median-of-means"] = "least-squares",
    text_column: str | None = None,
    length: int = 128,
    windows: int | None = None,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Fit `Ψ(x') ≈ A Ψ(x) + B u` to some layers, and give the eigenvalues of each A with error bars.

    x is a token's residual stream going into the layer, u the attention's write, and x' what comes out.
    `lesion.Koopman` gives a layer's matrices, modes and interventions from the result.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        text: A file, a folder, a DataFrame, or an iterable of strings or records. By default the model
            writes some.
        layers: By default those at a quarter, half and three quarters of the depth, or all with `compare`.
        compare: Another model. A fine-tuned, pruned or rounded copy gets a verdict for each layer, and an
            unrelated model a ranking.
        dictionary: The observables Ψ: `spectral` or `random`.
        size: How many observables.
        control: `raw` fits A with the write held fixed. `residual` first takes from the write what Ψ(x)
            predicts of it, so that A includes the attention's usual response.
        estimator: `median-of-means` resists heavy tails.
        text_column: The column that holds the text, if it is a table with none named `text`.
        length: Tokens in a window, at most the model's context.
        windows: How many to fit. By default 512 of given text or 256 of the model's own, and more for a
            wide model.
        keep_text: False keeps the text's tokens out of the result.
        seed: Fixes the observables and every other random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model, other = refreshed(model), None if compare is None else refreshed(compare)
    request = read_request(
        layers=layers,
        size=size,
        control=control,
        estimator=estimator,
        length=length,
        windows=windows,
        seed=seed,
    )
    options.check_choice("dictionary", dictionary, BUILT_IN)
    numbers = _layers(model, other, request)
    corpus, shown = read_texts(text, None, text_column, None).get("text"), Progress(shown=progress)
    length = min(own.max_tokens or request.length for own in (model, other or model))
    with running(model) as runner:
        dealt = deal(runner, corpus, request, min(length, request.length), shown)
    unrelated = comparison.why_unrelated(model, other, dealt) if other else None
    builders = [partial(lifting.built_in, dictionary, request, draw) for draw in range(2 if unrelated else 1)]

    fitted, sides, shared = list[Layer](), list[Side](), dict[int, Observables]()
    with running(model) as runner:
        for draws in measure(runner, dealt, numbers, builders, request, shown):
            halves = Halves.of(draws[0].sample, CONTROLS if other else [control])
            fitted.append(analyse(draws[0], halves[control], request))
            if other:
                sides.append(Side.of(draws, halves))
                shared[draws[0].frame.layer] = draws[0].frame.observables
    tables = {
        "eigenvalues": pd.concat([own.eigenvalues for own in fitted], ignore_index=True),
        "layers": pd.DataFrame([own.row for own in fitted]),
        "convergence": pd.concat([own.curve() for own in fitted], ignore_index=True),
    }
    if other and unrelated:
        with running(other) as runner:
            theirs = deal(runner, corpus or dealt.decoded(model), request, dealt.length, shown)
        tables |= _compare(model, other, theirs, sides, builders, request, shown)
    elif other:
        tables |= _compare(model, other, dealt, sides, [lambda layer, _: shared[layer]], request, shown)
    if keep_text:
        pieces = [encoder_of(model).pieces(block[0]) for block in dealt.blocks[:_SHOWN]]
        tables["text"] = pd.DataFrame({"tokens": [json.dumps(own, ensure_ascii=False) for own in pieces]})

    summary: dict[str, Any] = finding.summarise(fitted, tables["eigenvalues"]) | {
        "text": "sampled" if corpus is None else "given",
        "n_tokens": dealt.n_tokens,
        "n_windows": dealt.n_windows,
        "length": dealt.length,
        "comparison": other and comparison.summarise(tables["comparison"], other, unrelated),
    }
    settings = vars(request) | {
        "text": corpus and corpus.path,
        "compare": other.name if other and not other.wrapped else None,
        "dictionary": dictionary,
        "text_column": text_column,
        "keep_text": bool(keep_text),
    }
    models = [own.describe() for own in (model, other) if own]
    inputs = ({"text": corpus.digest} if corpus else {}) | (
        {"compare": models[1]["weights"]} if other else {}
    )
    return Result(
        kind="spectrum",
        summary={"finding": finding.describe(summary)} | summary,
        settings=settings,
        provenance=provenance(models[0], inputs, request.seed) | {"models": models},
        warnings=[
            *(corpus.warnings if corpus else ()),
            *finding.cautions(summary, dealt, fitted, request.size),
        ],
        tables=tables,
        arrays={name: array for own in fitted for name, array in own.system.arrays(own.number).items()},
    )


def _layers(model: Model, other: Model | None, request: Request) -> list[int]:
    quarters = sorted({model.n_layers * part // 4 for part in (1, 2, 3)})
    numbers = request.layers or (list(range(model.n_layers)) if other else quarters)
    for layer in numbers:
        model.check_target(Target(layer, Kind.ATTN_OUT))
        if other:
            other.check_target(Target(_at_same_depth(layer, model, other), Kind.ATTN_OUT))
    return numbers


def _at_same_depth(layer: int, model: Model, other: Model) -> int:
    return layer * other.n_layers // model.n_layers


def _compare(
    model: Model,
    other: Model,
    text: Text,
    ours: Sequence[Side],
    builders: Sequence[Builder],
    request: Request,
    progress: Progress,
) -> dict[str, pd.DataFrame]:
    """One builder is the shared observables of a copy. Two are an unrelated model's own draws."""
    places = [_at_same_depth(side.layer, model, other) for side in ours]
    rows, spectra = [], []
    with running(other) as runner:
        for draws in measure(runner, text, sorted(set(places)), builders, request, progress):
            theirs = Side.of(draws, Halves.of(draws[0].sample, CONTROLS))
            spectra.append(theirs.eigenvalues(request.control))
            rows += [
                comparison.row(side, theirs, len(ours), related=len(builders) == 1)
                for side, place in zip(ours, places, strict=True)
                if place == theirs.layer
            ]
    return {"comparison": pd.DataFrame(rows), "other_eigenvalues": pd.concat(spectra, ignore_index=True)}
