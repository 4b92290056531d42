"""By which route? Cut what the answer's queries read from each position, or patch it from a donor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Replacement, Resample, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.errors import quote
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import donors
from lesion.methods.probes.places import ANSWER, Position
from lesion.methods.probes.split import Side
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.ridge import Indices
from lesion.stats.shares import share
from lesion.units import Kind, Target


def rated(name: str, hits: Floats, groups: Indices) -> dict[str, float]:
    """The mean of [n] hits, and an interval for which each of the [n] groups counts once (Kish's number)."""
    if len(hits):
        hits = np.full(round(len(hits) ** 2 / (np.bincount(groups) ** 2).sum()), hits.mean())
    return dict(zip((name, f"{name}_low", f"{name}_high"), share(hits), strict=True))


def _to_answer(source: Position, layers: Iterable[int], replacement: Replacement) -> Edits:
    return ablate([Target(layer, Kind.ROUTE, None, ANSWER, (source.span,)) for layer in layers], replacement)


def cuts(
    runner: Runner, examples: Sequence[Example], held: Side, sources: Sequence[Position], progress: Progress
) -> PartialResult:
    """For each source, in the first n layers and in the last n, for every n from 0."""
    depth = runner.model.n_layers
    cases = {
        (source.name, end, n): _to_answer(source, layers, Zero())
        for source in sources
        for n in range(depth + 1)
        for end, layers in (("first", range(n)), ("last", range(depth - n, depth)))
    }
    distinct = {edits: i for i, edits in enumerate(dict.fromkeys([INTACT, *cases.values()]))}
    found = sweep.measure(
        runner, [examples[row] for row in held.rows], list(map(Intervention, distinct)), progress
    )
    metric = np.transpose(Grouped(held.groups, held.seed).summarise(found.metric))
    rows = [
        dict(zip(("source", "end", "n_layers"), case, strict=True))
        | rated("accuracy", found.correct[distinct[edits]], held.groups)
        | dict(zip(("metric", "metric_low", "metric_high"), metric[distinct[edits]], strict=True))
        for case, edits in cases.items()
    ]
    return PartialResult(
        tables={"cuts": pd.DataFrame(rows).sort_values("end", kind="stable", ignore_index=True)}
    )


def patches(
    runner: Runner,
    examples: Sequence[Example],
    held: Side,
    sources: Sequence[Position],
    factors: Mapping[str, Indices],
    right: NDArray[np.bool_],
    said: Indices | None,
    progress: Progress,
) -> PartialResult:
    """In every layer, the answer's queries alone see the donor's keys and values at the source.

    `right` is [prompts]. Only pairs that the intact model gets right can show whose answer wins. Without
    answers, the [prompts] tokens in `said` choose the donors.
    """
    trials = [
        Intervention(_to_answer(source, range(runner.model.n_layers), Resample())) for source in sources
    ]
    rows, warnings = list[dict[str, Any]](), []
    answered = list(examples)
    if said is not None:
        answered = [replace(e, answers=((token,),)) for e, token in zip(examples, said.tolist(), strict=True)]
    for factor in progress.track(factors, len(factors)):
        if not (pairs := donors.differing_in(factor, factors, answered, held, sources, right)):
            warnings.append(
                f"Nothing was patched for {quote(factor)}. That takes two prompts that differ in it alone, "
                "are answered right, and have their spans at the same positions."
            )
            continue
        groups = held.groups[np.searchsorted(held.rows, list(pairs))]
        theirs = [examples[row] for row in pairs.values()]
        own = [donors.with_donor(examples[row], other) for row, other in zip(pairs, theirs, strict=True)]
        taken = np.zeros((len(sources), 0))
        if own[0].answers != theirs[0].answers:
            both = list(zip(own, theirs, strict=True))
            own = [_contest(example, example, other) for example, other in both]
            taken = sweep.measure(runner, [_contest(e, other, e) for e, other in both], trials).correct
        kept = sweep.measure(runner, own, trials).correct
        rows += [
            {"factor": factor, "source": source.name, "n": len(own)}
            | rated("kept", a, groups)
            | rated("donor", b, groups)
            for source, a, b in zip(sources, kept, taken, strict=True)
        ]
    return PartialResult(tables={"patches": pd.DataFrame(rows)} if rows else {}, warnings=warnings)


def _contest(example: Example, winner: Example, loser: Example) -> Example:
    """Where prompts have wrong answers, the two answers are set against each other."""
    return replace(example, answers=winner.answers, wrong_answers=example.wrong_answers and loser.answers)
