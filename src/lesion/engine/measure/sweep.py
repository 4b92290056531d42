"""The exact sweep: interventions, in an order that shares as much work as it can."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits, Intervention
from lesion.engine.forward.passes import Needs, Passes, anchor
from lesion.engine.forward.readout import Swept as Swept
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.progress import SILENT, Progress


def measure(
    runner: Runner,
    examples: Sequence[Example],
    interventions: Sequence[Intervention],
    progress: Progress = SILENT,
) -> Swept:
    """Run every intervention on every example."""
    edit_sets = chain.from_iterable((each.base, each.all_edits) for each in interventions)
    return Rounds(runner, examples, edit_sets)._measure(interventions, progress, keep=False)


class Rounds:
    """`measure`, for interventions chosen round by round. Examples that fit one batch share its passes."""

    def __init__(self, runner: Runner, examples: Sequence[Example], edit_sets: Iterable[Edits]) -> None:
        """Every intervention must be made of these edits."""
        self._needs = Needs(edit_sets)
        self._batches = Batches(runner, examples, kept=self._needs.points(runner.model.n_layers))
        self._passes: Passes | None = None

    def measure(self, interventions: Sequence[Intervention], progress: Progress = SILENT) -> Swept:
        if len(self._batches.cut()) == 1:
            return self._measure(interventions, progress, keep=True)
        self._passes = None
        return measure(self._batches.runner, self._batches.examples, interventions, progress)

    def _measure(self, interventions: Sequence[Intervention], progress: Progress, *, keep: bool) -> Swept:
        batches, order = self._batches, sharing_order(interventions)

        def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
            # They are put back only after a success, so that running out of memory frees them.
            kept, passes, self._passes = keep and len(indices) == len(batches.examples), self._passes, None
            if passes is None or not kept:
                passes = Passes(batches.runner, batches.of(indices), self._needs)
            if kept:
                passes.rewind()
            yield from _run(passes, interventions, [interventions[order[step]] for step in steps])
            self._passes = passes if kept else None

        found = np.zeros((4, len(order), len(batches.examples)))
        for piece in loop.by_step(batches, ("interventions", interventions), len(order), work, progress):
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
