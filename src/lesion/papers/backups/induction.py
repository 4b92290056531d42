"""Induction: add ten heads to the four that attend most to the token after the earlier copy."""

import numpy as np

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Zero
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure.capture import capture
from lesion.engine.model.model import Model
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.papers.run import Reproduction
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.units import Kind, Target

_COPY, _IDS = 48, (1000, 10000)
_PRIMARIES, _ADDED, RANDOM_SETS = 4, 10, 8


def measure(run: Reproduction, name: str, model: Model) -> None:
    few = len(model.heads) < _PRIMARIES + 2 * _ADDED
    if few or model.anatomy.vocabulary < _IDS[1] or (model.max_tokens or 2 * _COPY) < 2 * _COPY:
        run.log.warnings.append(
            f"Induction was skipped on {name}, which has too few heads, tokens or positions."
        )
        return
    count = 64 if run.full else 12
    detect, score, evaluate = (_copies(run.seed, use, count) for use in ("detect", "score", "evaluate"))
    searched = [Example(row, ids + ids[:-1], (ids[-1:],)) for row, ids in enumerate(score)]
    held_out = [Example(row, ids + ids[:1], (ids[1:],)) for row, ids in enumerate(evaluate)]
    with running(model) as runner:
        primary = _detect(runner, detect)
        setup = Setup(runner, searched, held_out, primary, Kind.HEADS, Zero(), run.seed, run.progress)
        groups = {method: [units] for method, units in _choose(setup, exact=run.full).items()}
        groups["matched by layer"] = setup.controls(groups["growth"][0], RANDOM_SETS).sets
        groups["random"] = from_any_layer(setup.candidates, _ADDED, stream(run.seed, "any layer"))
        groups["primary"] = [[]]
        removed = [setup.without(primary + units) for sets in groups.values() for units in sets]
        metric = setup.measure([INTACT, *removed], "Knocking out").metric / (_COPY - 1)

    names = np.repeat(list(groups), [len(sets) for sets in groups.values()])
    drops = {method: (metric[0] - metric[1:][names == method]).mean(0) for method in groups}
    log, bootstrap, random = run.log.under(name), setup.held_out.bootstrap, drops["random"]
    log.add("induction, intact log-probability", *bootstrap.summarise(metric[0]))
    for method, drop in drops.items():
        log.add(f"induction drop, {method}", *bootstrap.summarise(drop))
        if method != "random":
            ends = bootstrap.interval(bootstrap.means(drop) / bootstrap.means(random))
            log.add(f"induction {method}", drop.mean() / random.mean(), *ends)


def from_any_layer(units: list[Target], size: int, rng: np.random.Generator) -> list[list[Target]]:
    """The paper's random sets, which are not matched by layer."""
    return [[units[i] for i in rng.choice(len(units), size, replace=False)] for _ in range(RANDOM_SETS)]


def _copies(seed: int, purpose: str, count: int) -> list[Tokens]:
    return [tuple(stream(seed, purpose, row).integers(*_IDS, size=_COPY).tolist()) for row in range(count)]


def _detect(runner: Runner, copies: list[Tokens]) -> list[Target]:
    """The heads that attend most from each token of the second copy to its successor in the first."""
    routes, total = [Target(*point) for point in runner.model.points(Kind.ROUTE)], np.zeros(())
    queries = np.arange(_COPY, 2 * _COPY)
    for ids in copies:
        found = capture(runner, [Example(0, ids + ids)], routes, INTACT)
        weights = [found[route][0].numpy()[queries, :, queries - _COPY + 1].mean(0) for route in routes]
        total = total + np.concatenate(weights)
    heads = runner.model.units(Kind.HEADS)
    return [heads[index] for index in _highest(total, _PRIMARIES)]


def _highest(scores: Floats, count: int) -> list[int]:
    return [int(index) for index in np.argsort(-scores, kind="stable")[:count]]


def _choose(setup: Setup, *, exact: bool) -> dict[str, list[Target]]:
    """The leaders by each score. All of them are measured exactly."""
    search = Search(setup, 1, exact=exact)
    while True:
        single, conditional = search.energies.mean(-1)
        scores = {"growth": conditional - single, "single": single, "gain": search.gains.logs.mean(1)}
        leaders = {name: _highest(score, _ADDED) for name, score in scores.items()}
        if search.exact[wanted := [index for top in leaders.values() for index in top]].all():
            return {name: [setup.candidates[index] for index in top] for name, top in leaders.items()}
        search.verify(wanted)
