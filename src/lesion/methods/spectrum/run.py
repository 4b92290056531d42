"""The entry point: split the text, fit each layer, compare, and gather the result."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from lesion.dictionaries import placing
from lesion.dictionaries.files import Opened
from lesion.dictionaries.site_values import read_site
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import load, refreshed
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.entry import entry_point
from lesion.methods.common.fidelity import dictionary_part
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import window_length, with_text
from lesion.methods.spectrum import finding
from lesion.methods.spectrum.comparison import ComparedLayer, Comparison, at_same_depth
from lesion.methods.spectrum.layer import analyse
from lesion.methods.spectrum.moments import BuildObservables, measure
from lesion.methods.spectrum.observables import SAE_SETTINGS, built_in, from_sae
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.spectrum.text import BlockedText, split_text
from lesion.results.result import Result
from lesion.stats.koopman.estimate import few_threads
from lesion.stats.koopman.halves import Halves
from lesion.units import Kind, Target

_PLACING_WINDOWS = 8


@entry_point(SpectrumOptions)
def fit_spectrum(model: Model, options: SpectrumOptions) -> Result:
    """Fit `Ψ(x') ≈ A Ψ(x) + B u` to some layers, and give the eigenvalues of each A with error bars.

    x is a token's residual stream going into the layer, u the attention's write, x' what comes out, and Ψ
    the observables. `lesion.Koopman` gives a layer's matrices, modes and interventions from the result.
    `keep_text=False` leaves those matrices out, since they give away the text's words.
    """
    options.load_models(
        partial(load, device=model.device, dtype=model.dtype, progress=options.progress.shown)
    )
    other = None if options.compare is None else refreshed(options.compare)
    models = [model, other] if other else [model]
    layers = _layers(model, other, options)
    text = split_text(model, options.corpora.get("text"), window_length(options, *models), options)
    comparison = Comparison(model, other, text, options) if other else None
    # Unrelated models cannot share observables, so a second draw shows how much the draw itself matters.
    builders, part = _observables(model, text, 2 if comparison and comparison.why_unrelated else 1, options)
    with few_threads(model.anatomy.width):
        fitted, compared = _fit(model, text, layers, builders, options)
        part |= fitted
        if comparison:
            part |= comparison.run(compared, builders)
    described = [each.describe() for each in models]
    inputs = {"compare": described[1]["weights"]} if other else {}
    part |= PartialResult(inputs=inputs, provenance={"models": described})
    part = with_text(part, model, options, [block[0] for block in text.blocks])
    return part.finish(options, described[0], finding.describe(part.summary))


def _layers(model: Model, other: Model | None, options: SpectrumOptions) -> list[int]:
    usual = range(model.n_layers) if other else {model.n_layers * part // 4 for part in (1, 2, 3)}
    asked, sae = options.layers, options.opened
    numbers: list[int] = _beside(model, sae, asked) if sae else asked or sorted(usual)
    for layer in numbers:
        model.check_target(Target(layer, Kind.ATTN_OUT))
        if other:
            other.check_target(Target(at_same_depth(layer, model, other), Kind.ATTN_OUT))
    return numbers


def _beside(model: Model, sae: Opened, asked: list[int] | None) -> list[int]:
    """An SAE suits the layer that reads its site, which is the default, and the layer that writes it."""
    placing.check_place(model, sae)
    if (reader := sae.site.depth) is None:
        raise LesionError(f"{sae.name} is for {sae.site}. A spectrum needs one for resid_pre or resid_post.")
    beside = [layer for layer in (reader - 1, reader) if 0 <= layer < model.n_layers]
    if far := sorted({*(asked or ())} - {*beside}):
        raise LesionError(
            f"{sae.name} is for {sae.site}, so it does not suit layer {far[0]}. Use --layers {beside[-1]}."
        )
    return asked or beside[-1:]


def _observables(
    model: Model, text: BlockedText, draws: int, options: SpectrumOptions
) -> tuple[list[BuildObservables], PartialResult]:
    """What builds each layer's observables, and what the result says of an SAE that gives them."""
    if (sae := options.opened) is None:
        part = PartialResult({"dictionary": None})
        return [partial(built_in, options, draw) for draw in range(draws)], part
    windows = text.calibration[:_PLACING_WINDOWS]
    with running(model) as runner:
        placed = placing.place(runner, sae, windows, read_site(runner, sae.site, windows))
    about = placed.describe() | {name: getattr(placed.dictionary, name) for name in SAE_SETTINGS}
    part = PartialResult({"dictionary": about}) | dictionary_part("dictionary", sae, placed)
    return [partial(from_sae, placed.dictionary, options)], part


def _fit(
    model: Model,
    text: BlockedText,
    layers: list[int],
    builders: Sequence[BuildObservables],
    options: SpectrumOptions,
) -> tuple[PartialResult, list[ComparedLayer]]:
    """The spectra, and with `--compare` what is to be compared of each layer."""
    fitted, compared = [], []
    for draws in measure(model, text, layers, builders, options):
        if options.compare:
            compared.append(ComparedLayer(draws))
        halves = compared[-1].halves if compared else Halves.of(draws[0].moments, [options.control])
        fitted.append(analyse(draws[0], halves[options.control], options))
    parts, curves = zip(*fitted, strict=True)
    tables = {name: pd.concat([p.tables[name] for p in parts], ignore_index=True) for name in parts[0].tables}
    summary = finding.summarise(tables, curves) | {
        "text": "given" if options.corpora else "sampled",
        "n_tokens": text.n_tokens,
        "n_windows": text.n_windows,
        "length": text.length,
        "comparison": None,
    }
    warnings = list(finding.cautions(summary, model, text, tables["layers"], options.size))
    # At any depth, the means and components point to the embeddings of the text's words.
    kept = parts if options.keep_text or not options.corpora else ()
    arrays = {name: array for part in kept for name, array in part.arrays.items()}
    return PartialResult(summary, tables, warnings, arrays), compared
