"""By which attention route does the answer read a position? Cut each, patch each, and search for a few."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Replacement, Resample, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.errors import quote
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.part import PartialResult
from lesion.methods.probes.inputs import Position, ProbeData
from lesion.methods.probes.route_circuit import ENOUGH, Edge, eliminate
from lesion.methods.probes.split import other_factors
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.estimate import Estimate
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream
from lesion.stats.shares import grouped_share
from lesion.units import CONTINUATION, Kind, Place, Target

ANSWER: Place = (-1, CONTINUATION)
"""The queries that predict the answer's tokens."""
_LEVELS = (0.5, 1, 2.5)
"""The search is run at these multiples of the threshold."""
_CANDIDATES = 256
_SEARCH_PROMPTS = 512
_RANDOM_SETS = 5


def _to_answer(source: Position, layers: Iterable[int], replacement: Replacement) -> Edits:
    return ablate([Target(layer, Kind.ROUTE, None, ANSWER, (source.span,)) for layer in layers], replacement)


def cuts(held_out: Evaluator, data: ProbeData, progress: Progress) -> PartialResult:
    """For each source, in the first n layers and in the last n, for every n from 0."""
    depth, held = held_out.runner.model.n_layers, data.held
    edit_sets = {
        (source.name, end, n): _to_answer(source, layers[:n], Zero())
        for end, layers in (("first", range(depth)), ("last", range(depth)[::-1]))
        for source in data.sources
        for n in range(depth + 1)
    }
    found = held_out.measure(list(edit_sets.values()), progress)
    intervals = np.transpose(Grouped(held.groups, held.seed).summarise(found.metric))
    rows = [
        {"source": source, "end": end, "n_layers": n}
        | grouped_share(hits, held.groups, round).columns("accuracy")
        | Estimate(*interval).columns("metric")
        for (source, end, n), hits, interval in zip(edit_sets, found.correct, intervals, strict=True)
    ]
    return PartialResult(tables={"cuts": pd.DataFrame(rows)})


def patches(
    runner: Runner, data: ProbeData, right: NDArray[np.bool_], said: Indices | None, progress: Progress
) -> PartialResult:
    """In every layer, the answer's queries alone see the donor's keys and values at the source.

    `right` is [prompts]. Only pairs that the intact model gets right can show whose answer wins. Without
    answers, the [prompts] tokens in `said` choose the donors.
    """
    examples, layers = data.examples, range(runner.model.n_layers)
    patched = [Intervention(_to_answer(source, layers, Resample())) for source in data.sources]
    rows, warnings = list[dict[str, Any]](), []
    answered = examples
    if said is not None:
        answered = [replace(e, answers=((token,),)) for e, token in zip(examples, said.tolist(), strict=True)]
    for factor in progress.track(data.factors, len(data.factors)):
        if not (donors := _donors(factor, data, answered, right)):
            warnings.append(
                f"Nothing was patched for {quote(factor)}. That takes two prompts that differ in it alone, "
                "are answered right, and have their spans at the same positions."
            )
            continue
        groups = data.held.groups[np.searchsorted(data.held.rows, list(donors))]
        pairs = [(_with_donor(examples[a], examples[b]), examples[b]) for a, b in donors.items()]
        receivers, taken = [example for example, _ in pairs], np.zeros((len(patched), 0))
        if pairs[0][0].answers != pairs[0][1].answers:
            receivers = [_contest(example, example, donor) for example, donor in pairs]
            taken = sweep.measure(runner, [_contest(e, donor, e) for e, donor in pairs], patched).correct
        kept = sweep.measure(runner, receivers, patched).correct
        rows += [
            {"factor": factor, "source": source.name, "n": len(pairs)}
            | grouped_share(kept[i], groups, round).columns("kept")
            | grouped_share(taken[i], groups, round).columns("donor")
            for i, source in enumerate(data.sources)
        ]
    return PartialResult(tables={"patches": pd.DataFrame(rows)} if rows else {}, warnings=warnings)


def _donors(
    factor: str, data: ProbeData, examples: Sequence[Example], usable: NDArray[np.bool_]
) -> dict[int, int]:
    """Held-out row → the closest of the [prompts] usable ones that differ in this factor and in no other.

    Its sources stand at the same positions, since a key carries its position. It may have another answer
    only if the factor accounts for that. If any pairs have different answers, only those are given.
    """
    levels, rest, sources = data.factors[factor], other_factors(factor, data.factors), data.sources
    layouts = [tuple(tuple(e.positions((source.span,))) for source in sources) for e in examples]
    pools = defaultdict(list)
    for row in stream(data.held.seed, f"donors {factor}").permutation(np.flatnonzero(usable)).tolist():
        pools[rest[row], layouts[row]].append(row)
    # With the other factors fixed, either of the factor and the answer settles the other.
    triples = set(zip(rest, levels.tolist(), (example.answers for example in examples), strict=True))
    settled = len(triples) in (len({t[:2] for t in triples}), len({t[::2] for t in triples}))

    def same_answer(row: int, other: int) -> bool:
        return examples[row].answers == examples[other].answers

    def changed(row: int, other: int) -> set[int]:
        tokens = zip_longest(examples[row].context, examples[other].context)
        return {position for position, (a, b) in enumerate(tokens) if a != b}

    def fair(row: int, other: int) -> bool:
        return settled or same_answer(row, other) or any(map(changed(row, other).issubset, layouts[row]))

    donors = {}
    for row in data.held.rows[usable[data.held.rows]].tolist():
        pool = np.array(pools[rest[row], layouts[row]])
        candidates = pool[levels[pool] != levels[row]][:_CANDIDATES].tolist()
        if others := [other for other in candidates if fair(row, other)]:
            donors[row] = min(others, key=lambda other: (same_answer(row, other), len(changed(row, other))))
    return {row: other for row, other in donors.items() if not same_answer(row, other)} or donors


def _with_donor(example: Example, donor: Example) -> Example:
    """Each token lines up with the donor's at the same position."""
    alignment = tuple(min(place, len(donor.context) - 1) for place in range(len(example.context)))
    return replace(example, donor=donor.context, alignment=alignment)


def _contest(example: Example, winner: Example, loser: Example) -> Example:
    """Where prompts have wrong answers, the two answers are set against each other."""
    return replace(example, answers=winner.answers, wrong_answers=example.wrong_answers and loser.answers)


def needed(drops: Floats, threshold: float) -> range:
    """The layers in which a route is kept. `drops[k]` is the accuracy lost by cutting it in 0 to k.

    They start at 0: such a cut cannot show that an early layer is idle, since later ones cover for it.
    """
    if not len(costly := np.flatnonzero(drops >= threshold)):
        return range(0)
    first = last = int(costly[0])
    for layer in range(first + 1, len(drops)):
        if layer > last + 2:
            break
        if drops[layer] - drops[last] > drops[first] / 5:
            last = layer
    return range(last + 1)


def _cutting(sources: Sequence[Position], edges: Iterable[Edge]) -> Edits:
    keys = defaultdict(list)
    for layer, source, destination in sorted(edges):
        keys[layer, destination].append(sources[source].exclusive)
    queries = [*((source.exclusive,) for source in sources), ANSWER]
    routes = [Target(layer, Kind.ROUTE, None, queries[to], tuple(keys[layer, to])) for layer, to in keys]
    return ablate(routes, Zero())


def _find(
    sample: Evaluator, sources: list[Position], threshold: float
) -> tuple[dict[Edge, float], list[Edge]]:
    """Each kept route's last edge, with the accuracy that the route is worth; and every edge tried."""
    routes, edges, depths = {}, list[Edge](), {len(sources): sample.runner.model.n_layers}
    for to in range(len(sources), 0, -1):
        layers = range(depths.get(to, 0))
        edges += [(layer, source, to) for layer in layers for source in range(to)]
        # Each route is cut from layer 0 up to each layer.
        cut = [[(layer, source, to) for layer in range(k + 1)] for source in range(to) for k in layers]
        accuracy = sample.measure([INTACT, *(_cutting(sources, some) for some in cut)]).correct.mean(1)
        for source, drops in enumerate(np.split(accuracy[0] - accuracy[1:], to)):
            if kept := needed(drops, threshold):
                routes[kept[-1], source, to] = float(drops[kept[-1]])
                # A key in layer k holds what the layers before k have written.
                depths[source] = max(depths.get(source, 0), kept[-1])
    return routes, edges


def search(held_out: Evaluator, data: ProbeData, threshold: float, progress: Progress) -> PartialResult:
    """Search from the answer backwards for a sparse set of routes that keeps the behaviour.

    They are found on some of the fitting prompts, and scored on the held-out ones with all others cut.
    """
    runner, held = held_out.runner, data.held
    chosen = stream(held.seed, "route search").permutation(data.fitted.rows)[:_SEARCH_PROMPTS]
    sample = Evaluator(runner, [data.examples[row] for row in chosen], Zero(), held.seed)
    names = [*(position.name for position in data.sources), "the answer"]
    every = [
        (layer, a, b) for layer in range(runner.model.n_layers) for b in range(len(names)) for a in range(b)
    ]
    cutting = partial(_cutting, data.sources)

    def score(kept: set[Edge], edges: list[Edge]) -> dict[str, Any]:
        sets = [kept, *(_matched(kept, edges, held.seed, draw) for draw in range(_RANDOM_SETS))]
        intact, right, *random = held_out.measure([INTACT, *(cutting(set(edges) - x) for x in sets)]).correct
        return (
            {"n_edges": len(kept), "share_of_edges": len(kept) / len(every)}
            | grouped_share(right, held.groups, round).columns("accuracy")
            | grouped_share(np.mean(random, axis=0), held.groups, round).columns("random")
            | {"intact": float(intact.mean())}
        )

    rows, listed, dropped = [], [], []
    for level in progress.track((threshold * factor for factor in _LEVELS), len(_LEVELS)):
        routes, edges = _find(sample, data.sources, level)
        kept = {(layer, source, to) for last, source, to in routes for layer in range(last + 1)}
        rows.append({"threshold": level} | score(kept, edges))
        listed += [(level, names[a], names[b], 0, last, drop) for (last, a, b), drop in routes.items()]
        dropped.append(cutting(set(edges) - kept))
    types = {"threshold": float, "source": str, "destination": str, "first_layer": int, "last_layer": int}
    table = pd.DataFrame(listed, columns=[*types, "drop"]).astype(types | {"drop": float})
    summary = rows[_LEVELS.index(1)] | {"positions": names, "circuit": None}
    tables = {"routes": table, "sensitivity": pd.DataFrame(rows)}
    intact, sparse = sample.measure([INTACT, dropped[_LEVELS.index(1)]]).correct.mean(1)
    if sparse < ENOUGH * intact:
        circuit = eliminate(sample, every, cutting)
        summary["circuit"] = score(set(circuit), every)
        named = [(layer, names[a], names[b]) for layer, a, b in circuit]
        tables["route_circuit"] = pd.DataFrame(named, columns=["layer", "source", "destination"])
    return PartialResult({"routes": summary}, tables)


def _matched(kept: set[Edge], edges: list[Edge], seed: int, draw: int) -> set[Edge]:
    """As many random edges in each layer."""
    rng, chosen = stream(seed, "random routes", draw), set[Edge]()
    for layer in sorted({edge[0] for edge in kept}):
        pool = [edge for edge in edges if edge[0] == layer]
        chosen.update(pool[i] for i in rng.permutation(len(pool))[: sum(edge[0] == layer for edge in kept)])
    return chosen
