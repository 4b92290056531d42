"""The entry point: cut the text, diagnose, refit, and gather the result."""

import math
from dataclasses import replace

import pandas as pd

from lesion.data.corpus.windows import check_enough
from lesion.data.tokens.examples import Tokens
from lesion.dictionaries import placing
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.placing import Placed
from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.adaptation import choice, comparison, finding
from lesion.methods.adaptation.diagnosis import Domain, diagnose, worst_tokens
from lesion.methods.adaptation.options import AdaptOptions
from lesion.methods.common import rounding
from lesion.methods.common.entry import entry_point
from lesion.methods.common.fidelity import HeldOut, dictionary_part
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import cut_text, encoder_of, window_length, with_text
from lesion.progress import Progress
from lesion.results.result import Result

_PAPERS_RANK = 64


@entry_point(AdaptOptions)
def adapt_dictionary(model: Model, options: AdaptOptions) -> Result:
    """Test whether an SAE or a transcoder holds on new text, and refit its decoder there.

    The encoder is frozen, so every feature fires where it did. What it writes may change, and the result says
    by how much. Saving the result writes the adapted dictionary to `dictionary/`. The input is never changed.
    `keep_text=False` also leaves out which features fire on the text.
    """
    opened, progress = options.opened, options.progress
    placing.check_place(model, opened)
    rank = _gap_rank(options)
    *fitting, tested, ordinary = _cut(model, options)
    with running(model) as runner:
        opened = placing.settle_site(runner, opened, ordinary)
        home = HeldOut(runner, opened.site, ordinary, options.seed, first_row=options.eval_windows)
        placed = placing.place(runner, opened, ordinary, home.pair)
        test = HeldOut(runner, opened.site, tested, options.seed)
        reference = _measure(placed, home, progress.at("Measuring on the reference text"))
        if options.diagnose_only:
            text = _measure(placed, test, progress.at("Measuring on the new text"))
            refit = PartialResult(dict.fromkeys(("chosen", "rotation", "n_tokens", "silent_in_fit")))
        else:
            choosing = HeldOut(runner, opened.site, fitting[1], options.seed)
            fits = choice.fit_and_choose(placed, fitting[0], choosing, options)
            text, refit = comparison.compare(fits, placed, test, rank, progress)
        refit |= PartialResult(warnings=rounding.on_text(runner, tested))
    part = _gather(placed, text, reference, refit, rank, options)
    fitted = not options.diagnose_only and part.summary["chosen"]["method"] != "fixed"
    part = with_text(part, model, options, tested, fitted=fitted)
    return part.finish(options, model.describe(), finding.describe(part.summary))


def _gap_rank(options: AdaptOptions) -> int:
    most = min(options.opened.dictionary.decoder.shape)
    if (rank := options.rank or min(_PAPERS_RANK, max(1, most // 4))) > most:
        raise LesionError(f"The rank is {rank:,}, but the dictionary spans at most {most:,} dimensions.")
    return rank


def _cut(model: Model, options: AdaptOptions) -> list[list[Tokens]]:
    """Windows to fit on and to choose on (unless only diagnosing), to test on, and of the reference."""
    length, counts = window_length(options, model), [options.eval_windows]
    fitting = [math.ceil(options.tokens / (length - 1)), max(2, options.eval_windows // 2)]
    parts: list[list[Tokens]] = []
    for name, wanted in (
        ("text", counts if options.diagnose_only else fitting + counts),
        ("reference", counts),
    ):
        parts += cut_text(model, corpus := options.corpora.get(name), length, wanted, options, floor=0.1)
        if corpus:
            check_enough(corpus, parts[-1:], length)
    return parts


def _measure(placed: Placed, held_out: HeldOut, progress: Progress) -> Domain:
    encoded = encode(placed.dictionary, *held_out.pair)
    values = encoded.reconstruct(Decoder.of(placed.dictionary))
    return Domain(held_out, encoded, held_out.measure([values], progress))


def _gather(
    placed: Placed, text: Domain, reference: Domain, refit: PartialResult, rank: int, options: AdaptOptions
) -> PartialResult:
    """The diagnosis beside the refit, with their cautions."""
    original, proxy = Decoder.of(options.opened.dictionary), options.reference is None
    part = diagnose(text, reference, original, rank, proxy=proxy)
    summary = part.summary | refit.summary
    summary |= {
        "dictionary": placed.describe(),
        "reference": "proxy" if proxy else "given",
        "n_eval_windows": len(text.held_out.windows),
        "n_reference_windows": len(reference.held_out.windows),
        "length": len(text.held_out.windows[0]),
    }
    tables = part.tables | refit.tables
    if options.keep_text:
        tables["features"] = pd.concat([part.tables["features"], refit.tables.get("features")], axis=1)
        tables["worst_tokens"] = worst_tokens(text, original, encoder_of(text.held_out.runner.model))
    else:  # What a feature stands for can be looked up.
        tables = {name: table for name, table in tables.items() if name not in ("features", "moved")}
    warnings = [*finding.cautions(summary, options), *refit.warnings]
    part = replace(refit, summary=summary, tables=tables, warnings=warnings)
    return dictionary_part("dictionary", options.opened, placed) | part
