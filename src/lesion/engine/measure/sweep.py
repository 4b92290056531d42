"""The exact sweep: interventions, in an order that shares as much work as it can."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop, stacking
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
        kept, stack = self._needs.points(runner.model.n_layers), stacking.stack_size(runner.model, examples)
        self._batches = Batches(runner, examples, kept=kept, stack=stack)
        self._passes: Passes | None = None

    def measure(self, interventions: Sequence[Intervention], progress: Progress = SILENT) -> Swept:
        if len(self._batches.cut()) == 1:
            return self._measure(interventions, progress, keep=True)
        self._passes = None
        return measure(self._batches.runner, self._batches.examples, interventions, progress)

    def _measure(self, interventions: Sequence[Intervention], progress: Progress, *, keep: bool) -> Swept:
        batches, order = self._batches, sharing_order(interventions)
        # A step is a stack's worth, so that a resumed or shared run makes the same stacks, and rounds alike.
        by_step = [order[first : first + batches.stack] for first in range(0, len(order), batches.stack)]

        def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
            # They are put back only after a success, so that running out of memory frees them.
            kept, passes, self._passes = keep and len(indices) == len(batches.examples), self._passes, None
            if passes is None or not kept:
                passes = Passes(batches.runner, batches.of(indices), self._needs)
            if kept:
                passes.rewind()
            bases = {base: passes.baseline(base) for base in dict.fromkeys(i.base for i in interventions)}
            copies = batches.copies(indices)
            stacks = ([interventions[i] for i in by_step[step]] for step in steps)
            yield from loop.fetched(_run(passes, bases, stack, copies) for stack in stacks)
            self._passes = passes if kept else None

        found = np.zeros((4, len(order), len(batches.examples)))
        about = "interventions", interventions, by_step
        for piece in loop.by_step(batches, about, len(by_step), work, progress):
            (found[:, np.array(by_step[piece.step])[:, None], piece.indices],) = piece.values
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


def _run(passes: Passes, bases: dict[Edits, Tensor], some: list[Intervention], copies: int) -> Tensor:
    """[4, interventions, examples], from passes of at most `copies` interventions."""
    readout, found = passes.readout, []
    for stack in _stacks(some, bases, copies):
        edit_sets = [each.all_edits for each in stack]
        logits = bases[edit_sets[0]][None] if edit_sets[0] in bases else passes.stacked(edit_sets)
        shared = all(each.base == stack[0].base for each in stack)
        base = bases[stack[0].base] if shared else torch.stack([bases[each.base] for each in stack])
        metric, correct = readout.metric(logits)
        top_choice = readout.top_choice(logits) if passes.batch.examples[0].wrong_answers else correct
        found.append(torch.stack([readout.fisher.energy(logits, base), metric, correct, top_choice]))
    return torch.cat(found, 1)


def _stacks(some: list[Intervention], bases: Collection[Edits], copies: int) -> Iterator[list[Intervention]]:
    """The interventions in their order. One that is a base goes alone, since it needs no pass."""
    for stackable, alike in groupby(
        some, lambda i: i.all_edits not in bases and stacking.can_stack(i.all_edits)
    ):
        run, size = list(alike), copies if stackable else 1
        yield from (run[first : first + size] for first in range(0, len(run), size))
