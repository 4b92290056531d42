"""Induction: add ten heads to the four that attend most to the token after the earlier copy."""

import numpy as np

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Zero
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure.capture import capture
from lesion.engine.model.model import Model
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.papers.protocol import Run
from lesion.stats.seeds import stream
from lesion.units import Kind, Target

_COPY, _IDS = 48, (1000, 10000)
_PRIMARIES, _ADDED, _RANDOM_SETS = 4, 10, 8


def measure(run: Run, name: str, model: Model) -> None:
    few = len(model.heads) < _PRIMARIES + 2 * _ADDED
    if few or model.anatomy.vocabulary < _IDS[1] or (model.max_tokens or 2 * _COPY) < 2 * _COPY:
        run.log.warnings.append(
            f"Induction was skipped on {name}, which has too few heads, tokens or positions."
        )
        return
    count = 64 if run.full else 12
    detect, score, evaluate = (
        _copies(run.seed, purpose, count) for purpose in ("detect", "score", "evaluate")
    )
    searched = [Example(row, own + own[:-1], (own[-1:],)) for row, own in enumerate(score)]
    held_out = [Example(row, own + own[:1], (own[1:],)) for row, own in enumerate(evaluate)]
    with running(model) as runner:
        primary = _detect(runner, detect)
        case = Setup.of(runner, searched, held_out, primary, Kind.HEADS, Zero(), run.seed, run.progress)
        groups = {method: [units] for method, units in _choose(case, exact=run.full).items()}
        rng = stream(run.seed, "any layer")
        groups["matched by layer"] = case.controls(groups["growth"][0], _RANDOM_SETS).sets
        groups["random"] = [
            [case.candidates[i] for i in rng.choice(len(case.candidates), _ADDED, replace=False)]
            for _ in range(_RANDOM_SETS)
        ]
        groups["primary"] = [[]]
        removed = [case.without(primary + units) for own in groups.values() for units in own]
        metric = case.measure([INTACT, *removed], "Knocking out").metric / (_COPY - 1)

    names = np.repeat(list(groups), [len(own) for own in groups.values()])
    drops = {method: (metric[0] - metric[1:][names == method]).mean(0) for method in groups}
    run.log.add(
        f"{name} induction, intact log-probability", run.seed, *case.held_out.bootstrap.summarise(metric[0])
    )
    for method, own in drops.items():
        run.log.add(f"{name} induction drop, {method}", run.seed, *case.held_out.bootstrap.summarise(own))
        ends = case.held_out.bootstrap.interval(
            case.held_out.bootstrap.means(own) / case.held_out.bootstrap.means(drops["random"])
        )
        if method != "random":
            run.log.add(f"{name} induction {method}", run.seed, own.mean() / drops["random"].mean(), *ends)


def _copies(seed: int, purpose: str, count: int) -> list[Tokens]:
    return [tuple(stream(seed, purpose, row).integers(*_IDS, size=_COPY).tolist()) for row in range(count)]


def _detect(runner: Runner, copies: list[Tokens]) -> list[Target]:
    routes, total = [Target(*point) for point in runner.model.points(Kind.ROUTE)], np.zeros(())
    queries = np.arange(_COPY, 2 * _COPY)
    for own in copies:
        found = capture(runner, [Example(0, own + own)], routes, INTACT)
        weights = [found[route][0].numpy()[queries, :, queries - _COPY + 1].mean(0) for route in routes]
        total = total + np.concatenate(weights)
    heads = runner.model.units(Kind.HEADS)
    return [heads[index] for index in np.argsort(-total, kind="stable")[:_PRIMARIES]]


def _choose(case: Setup, *, exact: bool) -> dict[str, list[Target]]:
    """The leaders by each score. All of them are measured exactly."""
    search = Search(case, 1).run(exact=exact)
    while True:
        single, conditional = search.energies.mean(-1)
        scores = {"growth": conditional - single, "single": single, "gain": search.gains().logs.mean(1)}
        leaders = {name: np.argsort(-own, kind="stable")[:_ADDED].tolist() for name, own in scores.items()}
        if search.exact[wanted := [index for own in leaders.values() for index in own]].all():
            return {name: [case.candidates[index] for index in own] for name, own in leaders.items()}
        search.verify(wanted)
