"""The entry point: prepare, search, check, and gather the result."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from lesion.data.corpus.corpus import Corpus, TextLike, read_texts
from lesion.data.prompts.sources import PromptSet, PromptsLike
from lesion.data.tokens.examples import Scorer
from lesion.dictionaries.files import DictionaryLike, Opened, open_dictionary
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure import gradients
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.backups import finding, outcome
from lesion.methods.backups.case import Case
from lesion.methods.backups.checks import check_backups
from lesion.methods.backups.compare import compare_methods
from lesion.methods.backups.primaries import propose_primaries
from lesion.methods.backups.removal import remove_behaviour
from lesion.methods.backups.request import FOUND, MOST_IN_SYNERGY, Request, read_request
from lesion.methods.backups.search import Search
from lesion.methods.backups.synergy import measure_synergy
from lesion.methods.common import old as options
from lesion.methods.common import rounding
from lesion.methods.common.collateral import Collateral, ordinary_windows
from lesion.methods.common.dataset import prepare
from lesion.methods.common.features import attach
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.onward import from_retrieval
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result
from lesion.units import HeadLike, Kind, Target

Units = str | Iterable[HeadLike]


def find_backups(
    model: Model,
    prompts: PromptsLike | PromptSet | None = None,
    *,
    task: str | None = None,
    primary: Units | Result | os.PathLike[str] | None = None,
    units: Literal["heads", "mlps", "neurons", "features"] = "heads",
    dictionary: DictionaryLike | Opened | None = None,
    site: str | None = None,
    ablation: Literal["zero", "mean", "resample"] = "zero",
    exact: bool = False,
    holdout: float = 0.25,
    min_gain: float = 1.25,
    positions: Literal["last", "earlier", "all"] = "last",
    top_logits: int | None = None,
    compare: bool = False,
    known: Units | None = None,
    synergy: Units | None = None,
    until_gone: bool = False,
    text: TextLike | Corpus | None = None,
    text_column: str | None = None,
    metric: str | Scorer | None = None,
    chat: bool = False,
    bos: bool = False,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Find the heads, MLPs, neurons or features that take over when the primaries are removed.

    Each candidate is ablated twice, in the intact model and without the primaries, and scored by how
    far the next-token distribution moves. A backup moves it more the second time. The score has no
    sign, so causal checks on held-out prompts then test whether these units help the answer. Units
    that cover for each other completely are missed, since removing one of them still changes nothing.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        prompts: A file, a DataFrame, or an iterable of strings or records. The columns are `prompt`
            and, optionally, `answer`, `wrong_answer` and `counterfactual`.
        task: A built-in task, in place of `prompts`, such as `ioi`.
        primary: The units to remove, such as `["L9H9", "L9MLP", "L8N838"]`. By default, up to three of
            the candidates' kind that write the answer most directly. Or a retrieval result or its folder,
            for its heads and, unless others are given, its trials.
        units: The kind of candidate.
        dictionary: An SAE or a transcoder, as `lesion.adapt_dictionary` takes it, whose features may then be
            candidates or primaries (`F1234`). Its error is kept.
        site: The dictionary's, such as `6.resid_pre`, if its file does not say.
        ablation: What replaces a unit's output: zeros, its mean, or its value on another prompt.
        exact: Measure every candidate, instead of screening with gradients and verifying the leaders.
        holdout: The share of prompts kept for the causal checks. 0 skips them.
        min_gain: A backup's gain must exceed the typical candidate's by this factor.
        positions: Where energies are read: at the last token, at all `earlier` ones, or at `all`.
        top_logits: Read energies over only this many of the intact model's likeliest tokens.
        compare: Also rank the candidates by the paper's baselines.
        known: Backups that are known already. Each ranking is scored on them. Implies `compare`.
        synergy: Units whose pairs to measure, or `found` for the primaries and the backups.
        until_gone: Search again without all that was found, until the behaviour is gone or nothing grows.
        text: Ordinary text on which to measure collateral damage. By default the model writes some.
        text_column: The column that holds it, if it is a table with none named `text`.
        metric: As in `lesion.sweep`. It decides the knock-out and the proposed primaries, not the ranking.
        chat: Write the prompts in the tokenizer's chat template.
        bos: Start each prompt with a BOS token, if the tokenizer does not.
        keep_text: False keeps the prompts' text, tokens and labels out of the result.
        seed: Fixes the built-in prompts, the split and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    options.check_shared(ablation=ablation, holdout=holdout, seed=seed, metric=metric)
    options.check_min_gain(min_gain)
    if handed := from_retrieval(primary, wants_prompts=prompts is None and task is None):
        primary = handed.heads
        if handed.prompts:
            if (chat and not handed.chat) or (bos and not handed.bos):
                raise LesionError(
                    "The retrieval result's trials are run as they were then. Leave out --chat and --bos."
                )
            prompts, chat, bos = handed.prompts, handed.chat, handed.bos
    request = read_request(
        units=units,
        primary=primary,
        known=known,
        synergy=synergy,
        positions=positions,
        top_logits=top_logits,
        dictionary=dictionary,
        site=site,
    )
    seed, compare = int(seed), bool(compare or request.known)
    corpus = read_texts(text, None, text_column, None).get("text")
    dataset = prepare(
        model, prompts, task, ablation=ablation, holdout=holdout, bos=bos, seed=seed, chat=chat, metric=metric
    )
    attached = attach(
        model, opened := None if dictionary is None else open_dictionary(dictionary, site), dataset.search
    )
    model, request = attached.model, request.mapped(attached.model.placed)
    for unit in (*request.named, *(Target(*point) for point in model.points(request.kind))):
        model.check_target(unit)
    ordinary = ordinary_windows(corpus, dataset.encoder)

    with running(model) as runner:
        points = {*model.points(request.kind), *(unit.point for unit in request.named)}
        searched, held_out = (
            [replace(example, reading=request.reading) for example in own]
            for own in (dataset.search, dataset.held_out)
        )
        replacement, shown = dataset.replacement(runner, points), Progress(shown=progress)
        case = Case(runner, searched, held_out, request.primary or [], request.kind, replacement, seed, shown)
        extra = PartialResult(dict.fromkeys(("comparison", "synergy", "removal")))
        if request.primary is None:
            proposed, table = propose_primaries(case)
            case, extra = replace(case, primary=proposed), extra | PartialResult(tables={"proposal": table})
        _check_candidates(case, request)
        if callable(metric) and (compare or until_gone):  # Learn before the search if it has no gradient.
            gradients.estimate_slopes(runner, searched[:1], case.ablations)

        search = Search(case, min_gain).run(exact=exact)
        gains, collateral = search.gains(), Collateral(runner, ordinary, seed, shown)
        backups = [search.candidates[index] for index in search.named(gains)]
        part = (
            outcome.summarise(search, gains, dataset, keep_text)
            | check_backups(search, backups, collateral)
            | extra
        )
        part |= PartialResult(warnings=rounding.on_prompts(runner, searched, energy=True))
        if compare:
            part |= compare_methods(search, backups, request.known)
        if request.synergy is not None:
            chosen = request.synergy or (case.primary + backups)[:MOST_IN_SYNERGY]
            part |= measure_synergy(case if len(held_out) > 1 else replace(case, held_out=searched), chosen)
        if until_gone:
            part |= remove_behaviour(search, collateral, exact=exact, min_gain=min_gain)

    about_model, summary = model.describe(), part.summary | {"primary_proposed": request.primary is None}
    inputs = (
        {"prompts": dataset.source.digest}
        | ({"text": corpus.digest} if corpus else {})
        | attached.part.inputs
    )
    if handed and handed.prompts:
        inputs = {"retrieval": inputs.pop("prompts")} | inputs
    return Result(
        kind="backups",
        summary={"finding": finding.describe(summary, case.noun)} | summary | attached.part.summary,
        settings=dataset.settings(task, metric)
        | {
            "primary": _names(request.primary),
            "retrieval": handed.path if handed and handed.prompts else None,
            "units": units,
            "exact": bool(exact),
            "holdout": float(holdout),
            "min_gain": float(min_gain),
            "positions": positions,
            "top_logits": request.reading.top,
            "compare": compare,
            "known": _names(request.known),
            "synergy": FOUND if request.synergy == [] else _names(request.synergy),
            "until_gone": bool(until_gone),
            "text": corpus and corpus.path,
            "text_column": text_column,
            "keep_text": bool(keep_text),
            "seed": seed,
        }
        | ({"dictionary": opened.path, "site": opened.site_given} if opened else {}),
        provenance=provenance(about_model, inputs, seed) | attached.part.provenance,
        warnings=[
            *dataset.cautions(summary["accuracy_clean"]),
            *(corpus.warnings if corpus else ()),
            *attached.part.warnings,
            *(handed.cautions(about_model) if handed else ()),
            *finding.cautions(summary, part.tables, case.noun),
            *part.warnings,
        ],
        tables=part.tables,
        arrays=outcome.arrays(search, gains, units),
    )


def _names(units: list[Target] | None) -> list[str] | None:
    return None if units is None else [str(unit) for unit in units]


def _check_candidates(case: Case, request: Request) -> None:
    if case.kind is Kind.FEATURES and not case.candidates:
        raise LesionError("No other feature of the dictionary fires on these prompts. Check its site.")
    if not case.candidates:
        raise LesionError(f"Every {case.noun} is a primary, so none is left to be a backup.")
    if request.known is not None:
        if taken := sorted(map(str, set(request.known) - set(case.candidates))):
            cause = "is removed as a primary" + " or never fires" * (case.kind is Kind.FEATURES)
            raise LesionError(f"The known backup {taken[0]} {cause}, so it cannot be ranked.")
        if len(request.known) == len(case.candidates):
            raise LesionError("Every candidate is a known backup, so there is nothing to rank them above.")
