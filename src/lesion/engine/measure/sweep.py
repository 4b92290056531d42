"""The exact sweep: interventions, in an order that shares as much work as it can."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits, Intervention
from lesion.engine.forward.passes import Needs, Passes, anchor
from lesion.engine.forward.readout import Measurements
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.progress import SILENT, Progress

_Run = Callable[[list[int], list[Intervention]], Iterator[Arrays]]


@dataclass(frozen=True)
class Swept(Measurements):
    top_choice: NDArray[np.float64]
    """1 where greedy decoding gives an answer, else 0. It is `correct` unless there are wrong answers."""


def measure(
    runner: Runner,
    examples: Sequence[Example],
    interventions: Sequence[Intervention],
    progress: Progress = SILENT,
) -> Swept:
    """Run every intervention on every example."""
    needs = Needs(chain.from_iterable((each.base, each.all_edits) for each in interventions))
    batches = Batches(runner, examples, kept=needs.points(runner.model.n_layers))

    def run(indices: list[int], some: list[Intervention]) -> Iterator[Arrays]:
        return _run(Passes(runner, batches.of(indices), needs), interventions, some)

    return _measure(batches, interventions, run, progress)


class Rounds:
    """`measure`, for interventions chosen round by round. Examples that fit one batch share its passes."""

    def __init__(self, runner: Runner, examples: Sequence[Example], edit_sets: Iterable[Edits]) -> None:
        """Every intervention must be made of these edits."""
        self._needs = Needs(edit_sets)
        self._batches = Batches(runner, examples, kept=self._needs.points(runner.model.n_layers))
        self._passes: Passes | None = None

    def measure(self, interventions: Sequence[Intervention], progress: Progress = SILENT) -> Swept:
        batches = self._batches
        if len(batches.cut()) != 1:
            self._passes = None
            return measure(batches.runner, batches.examples, interventions, progress)

        def run(indices: list[int], some: list[Intervention]) -> Iterator[Arrays]:
            # They are put back only after a success, so that running out of memory frees them.
            whole, passes, self._passes = len(indices) == len(batches.examples), self._passes, None
            if passes is None or not whole:
                passes = Passes(batches.runner, batches.of(indices), self._needs)
            passes.rewind()
            yield from _run(passes, interventions, some)
            self._passes = passes if whole else None

        return _measure(batches, interventions, run, progress)


def _measure(batches: Batches, interventions: Sequence[Intervention], run: _Run, progress: Progress) -> Swept:
    order, found = sharing_order(interventions), np.zeros((4, len(interventions), len(batches.examples)))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        return run(indices, [interventions[order[step]] for step in steps])

    for piece in loop.by_step(batches, ("interventions", interventions), len(interventions), work, progress):
        (found[:, order[piece.step], piece.indices],) = piece.values
    return Swept(*found)


def sharing_order(interventions: Sequence[Intervention]) -> list[int]:
    """Sorting interventions by their edits, layer by layer, walks the tree of shared layers depth first.

    So "u and the primaries" follows "u alone", and reuses its layers up to the first primary.
    """

    def by_layer(index: int) -> list[tuple[int, int, int, str]]:
        edits = anchor(interventions[index].all_edits)
        keys = sorted((*e.target.point, e.target.index or 0, type(e.replacement).__name__) for e in edits)
        return [(-layer, -kind, part, name) for layer, kind, part, name in keys]

    return sorted(range(len(interventions)), key=by_layer)


def _run(passes: Passes, interventions: Sequence[Intervention], some: list[Intervention]) -> Iterator[Arrays]:
    """[4, examples] for `some` of the interventions."""
    bases = {base: passes.baseline(base) for base in dict.fromkeys(each.base for each in interventions)}
    for intervention in some:
        edits = intervention.all_edits
        logits = bases[edits] if edits in bases else passes.logits(edits)
        energy = passes.readout.fisher.energy(logits, bases[intervention.base])
        metric, correct = passes.readout.metric(logits)
        top_choice = passes.readout.top_choice(logits) if passes.batch.examples[0].wrong_answers else correct
        yield (torch.stack([energy, metric, correct.float(), top_choice.float()]).cpu().numpy(),)
