"""The entry point: score the edges, rank them, choose a size, and measure that on other prompts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from lesion.data.circuits.edges import Bools, EdgeGraph
from lesion.data.tokens.examples import Example
from lesion.data.tokens.split import mirrors
from lesion.engine.edges import measure
from lesion.engine.edges.selfcheck import wired
from lesion.engine.edges.wiring import Wiring
from lesion.engine.measure.capture import patterns
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.circuits import curve, finding, learning, takeover
from lesion.methods.circuits.curve import Ranking, Tester
from lesion.methods.circuits.options import LEARNED, CircuitOptions
from lesion.methods.common import rounding
from lesion.methods.common.dataset import Dataset, check_finite, read_dataset
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.results.result import Result
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate
from lesion.stats.moments import Moments
from lesion.stats.seeds import stream

# The most prompts on which to choose the size, to screen for backups, and to test those.
_CHOOSING, _SCREENING, _VERIFYING = 48, 24, 64
_RANDOM_RANKINGS, _SHOWN_TOKENS = 2, 32


class _Ranked(NamedTuple):
    attribution: Moments
    scores: Floats
    """[writers, readers]. Their sizes give the ranking."""
    halves: list[Ranking]
    """What each half of the searched prompts gives."""


@entry_point(CircuitOptions)
def find_circuit(model: Model, options: CircuitOptions) -> Result:
    """Find a small set of edges that does a task, with every other edge carrying the counterfactual's values.

    An edge joins a writer (the input, a head or an MLP) to a later reader (a head's query, key or value, an
    MLP, or the logits). A positive score means that it helps the metric. Faithfulness is 1 for the intact
    model and 0 for no edges.
    """
    dataset, progress = _split(read_dataset(model, options), options), options.progress
    searched = _shuffled(dataset.search, options.seed)
    with wired(model) as wiring:
        graph, n_edges = wiring.graph, int(wiring.graph.real.sum())
        if (options.edges or 0) > n_edges:
            raise LesionError(f"--edges is {options.edges:,}, but {model.name} has only {n_edges:,}.")
        chooser = _tester(wiring, searched[:_CHOOSING], options.seed, "searched")
        tester = _tester(
            wiring, _shuffled(dataset.held_out, options.seed) or searched, options.seed, "held-out"
        )
        ranked = _rank(wiring, searched, chooser, options)
        ranking = graph.ranked(np.abs(ranked.scores))
        size = options.edges or curve.smallest_faithful(chooser, ranking, progress.at("Choosing a size"))
        circuit = graph.circuit(ranking[:size])
        part = _of_model(dataset, tester)
        part |= _of_edges(graph, ranked, size, circuit)
        part |= _of_curve(wiring, tester, ranked.scores, size, options)
        part |= _of_backups(wiring, chooser, tester, ranked.attribution.mean, circuit, options)
        part |= PartialResult(
            arrays={"attention": patterns(wiring.runner, dataset.examples[0], _SHOWN_TOKENS)}
        )
        part |= PartialResult(warnings=rounding.on_prompts(wiring.runner, tester.examples))
    part.tables["prompts"] = dataset.table(keep_text=options.keep_text)
    return part.finish(options, model.describe(), finding.describe(part.summary))


def _split(dataset: Dataset, options: CircuitOptions) -> Dataset:
    """Whole templates are held out where there are several. A pair and its reverse stay together."""
    if len({example.original for example in dataset.search}) < 2:
        raise LesionError("A circuit needs at least two different prompts, and about a hundred to be stable.")
    rows, templates = len(dataset.source.prompts), {e.row: e.template or "" for e in dataset.search}
    several = len(set(templates.values())) > 1
    groups = [templates.get(row, "") for row in range(rows)] if several else mirrors(dataset.search, rows)
    split = dataset.split("resample", options.holdout, groups)
    if min(len({example.original for example in side}) for side in (split.search, split.held_out)) >= 4:
        return split
    cause = "There are too few prompts on one side of the split" if options.holdout else "None were held out"
    whole = dataset.split("resample")
    warning = f"{cause}, so the circuit was found and measured on the same prompts. That flatters it."
    return replace(whole, warnings=[*whole.warnings, warning])


def _shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    """So that the first few are a fair sample. Copies of a prompt stay together."""
    return sorted(examples, key=lambda example: stream(seed, "order of prompts", example.original).random())


def _tester(wiring: Wiring, examples: Sequence[Example], seed: int, side: str) -> Tester:
    if not (tester := Tester(wiring, examples, seed)).has_scale:
        raise LesionError(
            f"The intact model does not clearly do better on the {side} prompts than on their "
            "counterfactuals, so there is no behaviour to explain. Check the answers, or give more prompts."
        )
    return tester


def _rank(wiring: Wiring, examples: Sequence[Example], chooser: Tester, options: CircuitOptions) -> _Ranked:
    graph, progress = wiring.graph, options.progress
    prompts = {row: place for place, row in enumerate(dict.fromkeys(e.original for e in examples))}
    sides = [prompts[example.original] % 2 for example in examples]
    moments, halves = measure.scores(
        wiring, examples, sides, options.steps or 0, progress.at("Scoring the edges")
    )
    check_finite(halves)
    if options.method != LEARNED:
        return _Ranked(moments, moments.mean, [graph.ranked(np.abs(half)) for half in halves])
    sizes = learning.sizes(int(graph.real.sum()), options.edges)
    learn = partial(learning.learn, wiring, sizes=sizes, weight=chooser.balance, seed=options.seed)
    drafts = [
        learn(
            [example for example, own in zip(examples, sides, strict=True) if own == side],
            learning.start(half),
            steps=learning.DRAFT_STEPS,
            progress=progress.at(f"Training mask {side + 1} of 3"),
        )
        for side, half in enumerate(halves)
    ]
    weights = learn(
        examples, np.mean(drafts, 0), steps=learning.STEPS, progress=progress.at("Training mask 3 of 3")
    )
    # Other tools rank by the scores' size, so the attributions' sizes are dealt out in the new order.
    scores = np.zeros(graph.real.shape)
    scores.flat[graph.ranked(weights)] = np.sort(np.abs(moments.mean[graph.real]))[::-1]
    return _Ranked(moments, np.copysign(scores, moments.mean), [graph.ranked(own) for own in drafts])


def _of_edges(graph: EdgeGraph, ranked: _Ranked, size: int, circuit: Bools) -> PartialResult:
    top = graph.ranked(np.abs(ranked.scores))[:size]
    ranks, halves = np.flatnonzero(circuit.flat[top]), [graph.circuit(half[:size]) for half in ranked.halves]
    edges = np.unravel_index(top[ranks], circuit.shape)
    mean, margin = ranked.attribution.mean, ranked.attribution.margin()
    table = pd.DataFrame({"edge": pd.Series([*map(graph.name, *edges)], dtype="str"), "rank": ranks + 1})
    table = table.assign(score=mean[edges], low=(mean - margin)[edges], high=(mean + margin)[edges])
    both = int(halves[0].sum() + halves[1].sum())
    summary = {
        "size": size,
        "n_edges": len(table),
        "n_all_edges": int(graph.real.sum()),
        "circuit": [str(graph.unit(writer)) for writer in np.flatnonzero(circuit.any(1)) if writer],
        "stability": 2 * int((halves[0] & halves[1]).sum()) / both if both else None,
    }
    arrays = {"scores": ranked.scores, "attribution": mean, "margin": margin}
    return PartialResult(summary, {"edges": table.assign(halves=np.sum(halves, 0)[edges])}, arrays=arrays)


def _of_curve(
    wiring: Wiring, tester: Tester, scores: Floats, size: int, options: CircuitOptions
) -> PartialResult:
    graph, progress = wiring.graph, options.progress
    standard = curve.standard_sizes(int(graph.real.sum()))
    sizes = sorted({*standard, size, -(-size // 4), -(-size // 2), min(2 * size, standard[-1])})
    ours = tester.along(graph.ranked(np.abs(scores)), sizes, progress.at("Measuring each size"))
    signed = tester.along(graph.ranked(scores), standard, progress.at("Measuring the edges that help"))
    tables = [ours.table.assign(ranking="absolute")]
    for draw in progress.at("Measuring random circuits").track(range(_RANDOM_RANKINGS), _RANDOM_RANKINGS):
        noise = stream(options.seed, "random edges", draw).random(scores.shape)
        tables.append(
            tester.along(graph.ranked(noise), sorted({*standard, size})).table.assign(ranking="random")
        )
    table = pd.concat([*tables, signed.table.assign(ranking="signed")], ignore_index=True)
    table = table[["ranking", *table.columns[:-1]]]
    at_standard = (ours.faithfulness[sizes.index(each)] for each in standard)
    gaps = [Estimate(abs(1 - each.value), draws=np.abs(1 - each.draws)) for each in at_standard]
    place = sizes.index(size)
    values = ours.table.drop(columns=["size", "n_edges", "metric", "accuracy"]).iloc[place].to_dict()
    values |= tester.area(signed.faithfulness).columns("cpr") | {"cmd": tester.area(gaps).value}
    summary: dict[str, object] = {str(key): None if math.isnan(x) else float(x) for key, x in values.items()}
    summary["faithful"] = bool(curve.is_faithful(ours.table).iloc[place])
    return PartialResult(summary, {"curve": table}, arrays={"alone": ours.metric[place]})


def _of_model(dataset: Dataset, tester: Tester) -> PartialResult:
    anatomy, ends = tester.model.anatomy, tester.ends
    summary = {
        "metric": dataset.metric.value,
        "metric_clean": float(ends.metric[0].mean()),
        "metric_floor": float(ends.metric[1].mean()),
        "kl_empty": float(ends.kl[1].mean()),
        "n_prompts": len(dataset.examples),
        "n_held_out": len(dataset.held_out),
        "width": anatomy.width,
        "parallel": anatomy.layers[0].parallel,
    }
    rows = np.array([example.row for example in tester.examples], dtype=np.int64)
    arrays = {"rows": rows, "intact": ends.metric[0], "floor": ends.metric[1]}
    # Edges are always resampled, so that is no setting.
    about = replace(dataset.part(float(ends.correct[0].mean())), settings={"chat": dataset.encoder.chat})
    return about | PartialResult(summary, arrays=arrays)


def _of_backups(
    wiring: Wiring, searched: Tester, tester: Tester, scores: Floats, circuit: Bools, options: CircuitOptions
) -> PartialResult:
    if not options.backups:
        return PartialResult({"primaries": None, "backups": None})
    teams, progress = takeover.primaries(scores / searched.whole), options.progress
    screened = searched.examples[:_SCREENING]
    seen = {example.original for example in screened}
    fresh = {e.original: e for e in (*tester.examples, *searched.examples) if e.original not in seen}
    # With so few prompts that none were held out, the result has a warning.
    tested = [*fresh.values()][:_VERIFYING] if len(fresh) >= 4 else screened
    tried = [
        *takeover.candidates(wiring, screened, teams, searched.whole, progress.at("Looking for backups"))
    ]
    table = takeover.verified(
        wiring, tested, tried, circuit, tester.whole, progress.at("Cutting their edges")
    )
    found = {str(primary): list(rows["backup"]) for primary, rows in table.groupby("primary", sort=False)}
    primaries = [takeover.name(wiring.graph, team) for team in teams]
    arrays = {"backup_rows": np.array([example.row for example in tested], dtype=np.int64)}
    return PartialResult({"primaries": primaries, "backups": found}, {"backups": table}, arrays=arrays)
