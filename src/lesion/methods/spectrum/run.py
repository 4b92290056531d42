"""The entry point: deal the text, fit each layer, compare, and gather the result."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import pandas as pd

from lesion.data.corpus import windows as cutting
from lesion.data.corpus.corpus import Corpus, TextLike, read_texts
from lesion.dictionaries import files, placing
from lesion.dictionaries.files import DictionaryLike, Opened
from lesion.dictionaries.site_values import read_site
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import load, refreshed
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.spectrum import comparison, finding, lifting
from lesion.methods.spectrum.comparison import Side
from lesion.methods.spectrum.layer import Layer, analyse
from lesion.methods.spectrum.measuring import Builder, Measured, measure
from lesion.methods.spectrum.observing import Chosen
from lesion.methods.spectrum.request import CONTROLS, Request, is_built_in, read_request
from lesion.methods.spectrum.text import Text, deal, encoder_of
from lesion.progress import SILENT, Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.stats.koopman.estimate import few_threads
from lesion.stats.koopman.halves import Halves
from lesion.units import Kind, Target

_PLACING_WINDOWS = 8


def fit_spectrum(
    model: Model,
    text: TextLike | Corpus | None = None,
    *,
    layers: int | str | Iterable[int] | None = None,
    compare: Model | str | os.PathLike[str] | None = None,
    dictionary: DictionaryLike | Opened = "spectral",
    site: str | None = None,
    select: Literal["variance", "firing-rate"] | None = None,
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
        compare: Another model, or its name. A fine-tuned, pruned or rounded copy gets a verdict for each
            layer, and an unrelated model a ranking.
        dictionary: The observables Ψ: `spectral`, `random`, or an SAE of the residual stream, as
            `lesion.adapt_dictionary` takes it. An SAE is fitted at the layer that reads its site.
        site: Where the SAE sits, if its file does not say.
        select: Which of the SAE's features to take: by default those of highest variance.
        size: How many observables.
        control: `raw` fits A with the write held fixed. `residual` first takes from the write what Ψ(x)
            predicts of it, so that A includes the attention's usual response.
        estimator: `median-of-means` resists heavy tails.
        text_column: The column that holds the text, if it is a table with none named `text`.
        length: Tokens in a window, at most the model's context.
        windows: How many to fit. By default 512 of given text or 256 of the model's own, and more for a
            wide model.
        keep_text: False keeps the text's tokens out of the result, and so the matrices that `lesion.Koopman`
            needs too.
        seed: Fixes the observables and every other random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    asked: dict[str, Any] = {"layers": layers, "size": size, "control": control, "estimator": estimator}
    asked |= {"site": site, "select": select, "length": length, "windows": windows, "seed": seed}
    request, shown = read_request(dictionary=dictionary, **asked), Progress(shown=progress)
    if isinstance(compare, str | os.PathLike):
        compare = load(compare, device=model.device, dtype=model.dtype)
    other = None if compare is None else refreshed(compare)
    sae = None if is_built_in(dictionary) else files.open_dictionary(dictionary, site)
    numbers = _layers(model, other, request, sae)
    corpus = read_texts(text, None, text_column, None).get("text")
    room = min(request.length, *(own.max_tokens or request.length for own in (model, other or model)))
    dealt = deal(model, corpus, request, room, shown)

    unrelated = comparison.why_unrelated(model, other, dealt) if other else None
    if sae and unrelated:
        raise LesionError(f"The two models cannot share an SAE, since {unrelated}. Leave out --dictionary.")
    theirs = (
        _deal_to_other(other, corpus or dealt.decoded(model), request, room) if other and unrelated else dealt
    )
    if other and unrelated and dictionary == "random":
        comparison.check_sizes(*(min(request.size, own.anatomy.width) for own in (model, other)))
    placed = sae and _place(model, sae, dealt)
    # Unrelated models cannot share observables, so a second draw shows how much the draw itself matters.
    draws = range(2 if unrelated else 1)
    builders: list[Builder] = [partial(lifting.built_in, str(dictionary), request, draw) for draw in draws]
    builders = [partial(lifting.from_sae, placed.dictionary, request)] if placed else builders

    with few_threads(model.anatomy.width):
        fitted, sides = _fit(measure(model, dealt, numbers, builders, request, shown), request, bool(other))
        tables = {
            "eigenvalues": pd.concat([own.eigenvalues for own in fitted], ignore_index=True),
            "layers": pd.DataFrame([own.row for own in fitted]),
            "convergence": pd.concat([own.curve() for own in fitted], ignore_index=True),
        }
        if other:
            paired = [(side, _at_same_depth(side.layer, model, other)) for side in sides]
            tables |= comparison.compare(
                other, theirs, paired, builders if unrelated else None, request, shown
            )
    if keep_text:
        tables["text"] = cutting.shown([block[0] for block in dealt.blocks], encoder_of(model))

    summary: dict[str, Any] = finding.summarise(fitted, tables["eigenvalues"]) | {
        "text": "sampled" if corpus is None else "given",
        "n_tokens": dealt.n_tokens,
        "n_windows": dealt.n_windows,
        "length": dealt.length,
        "dictionary": placed and placed.describe() | Chosen.describe(placed.dictionary),
        "comparison": other and comparison.summarise(tables["comparison"], other, unrelated),
    }
    settings = {
        "text": corpus and corpus.path,
        "compare": other.name if other and not other.wrapped else None,
        "dictionary": sae.path if sae else dictionary,
        "site": sae and sae.site_given,
    }
    models = [own.describe() for own in (model, other) if own]
    inputs = {
        "text": corpus.digest if corpus else None,
        "dictionary": sae.dictionary.digest() if sae else None,
        "compare": models[1]["weights"] if other else None,
    }
    arrays = {name: array for own in fitted for name, array in own.system.arrays(own.number).items()}
    return Result(
        kind="spectrum",
        summary={"finding": finding.describe(summary)} | summary,
        settings=settings | vars(request) | {"text_column": text_column, "keep_text": bool(keep_text)},
        provenance=provenance(models[0], {role: own for role, own in inputs.items() if own}, request.seed)
        | {"models": models}
        | (sae.provenance if sae else {}),
        warnings=[
            *(corpus.warnings if corpus else ()),
            *(placed.warnings if placed else ()),
            *finding.cautions(summary, dealt, fitted, request.size),
            *(
                finding.cautions_of_other(other.name, other.anatomy.width, theirs, tables)
                if other and unrelated
                else ()
            ),
        ],
        tables=tables,
        # At any depth, the means and components point to the embeddings of the text's words.
        arrays=arrays if keep_text or corpus is None else {},
    )


def _layers(model: Model, other: Model | None, request: Request, sae: Opened | None) -> list[int]:
    usual = (
        list(range(model.n_layers)) if other else sorted({model.n_layers * part // 4 for part in (1, 2, 3)})
    )
    numbers = _beside(model, sae, request.layers) if sae else request.layers or usual
    for layer in numbers:
        model.check_target(Target(layer, Kind.ATTN_OUT))
        if other:
            other.check_target(Target(_at_same_depth(layer, model, other), Kind.ATTN_OUT))
    return numbers


def _beside(model: Model, sae: Opened, asked: list[int] | None) -> list[int]:
    """An SAE suits the layer that reads its site, which is the default, and the layer that writes it."""
    placing.check_place(model, sae)
    if (reader := sae.site.depth) is None:
        raise LesionError(f"{sae.name} is for {sae.site}. A spectrum needs one for resid_pre or resid_post.")
    beside = [own for own in (reader - 1, reader) if 0 <= own < model.n_layers]
    if far := sorted({*(asked or ())} - {*beside}):
        raise LesionError(
            f"{sae.name} is for {sae.site}, so it does not suit layer {far[0]}. Use --layers {beside[-1]}."
        )
    return asked or beside[-1:]


def _deal_to_other(other: Model, corpus: Corpus, request: Request, length: int) -> Text:
    try:
        return deal(other, corpus, request, length, SILENT)
    except LesionError as error:
        raise LesionError(
            f"{other.name} cannot be fitted. {error} Both models read --text and --windows."
        ) from None


def _place(model: Model, sae: Opened, text: Text) -> placing.Placed:
    windows = text.calibration[:_PLACING_WINDOWS]
    with running(model) as runner:
        return placing.place(runner, sae, windows, read_site(runner, sae.site, windows))


def _at_same_depth(layer: int, model: Model, other: Model) -> int:
    return layer * other.n_layers // model.n_layers


def _fit(
    measured: Iterable[list[Measured]], request: Request, comparing: bool
) -> tuple[list[Layer], list[Side]]:
    fitted, sides = [], []
    for draws in measured:
        halves = Halves.of(draws[0].sample, CONTROLS if comparing else [request.control])
        fitted.append(analyse(draws[0], halves[request.control], request))
        if comparing:
            sides.append(Side.of(draws, halves))
    return fitted, sides
