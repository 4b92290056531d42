"""The exact sweep: trials, planned as items that share as much work as they can."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch

from lesion.data.examples import Example
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.edits import Edits
from lesion.engine.passes import Needs, Passes, anchor
from lesion.engine.runner import Runner
from lesion.engine.work import Item, Measurements, Trial, merge
from lesion.progress import SILENT, Progress


def measure(
    runner: Runner, examples: Sequence[Example], trials: Sequence[Trial], progress: Progress = SILENT
) -> Measurements:
    """Run every trial on every example."""
    items = plan(runner, examples, trials)
    outcomes = progress.track(execute(runner, examples, trials, items), len(items))
    return merge(outcomes, len(trials), len(examples))


class Rounds:
    """`measure`, for trials that are chosen round by round. Examples that fit one block share its passes."""

    def __init__(self, runner: Runner, examples: Sequence[Example], edit_sets: Iterable[Edits]) -> None:
        """Every trial must be made of these edits."""
        self._runner, self._examples, needs = runner, examples, Needs(edit_sets)
        blocks = split_blocks(runner, examples, kept=needs.points(runner.model.n_layers))
        self._passes = Passes(runner, examples, needs) if len(blocks) == 1 else None

    def measure(self, trials: Sequence[Trial], progress: Progress = SILENT) -> Measurements:
        if self._passes is None:
            return measure(self._runner, self._examples, trials, progress)
        self._passes.rewind()
        items = [Item(trial, tuple(range(len(self._examples)))) for trial in sharing_order(trials)]
        outcomes = progress.track(_run(self._passes, trials, items), len(items))
        return merge(outcomes, len(trials), len(self._examples))


def plan(runner: Runner, examples: Sequence[Example], trials: Sequence[Trial]) -> list[Item]:
    """The sweep's items, in the order that shares most work."""
    order, kept = sharing_order(trials), _needs(trials).points(runner.model.n_layers)
    blocks = map(tuple, split_blocks(runner, examples, kept=kept))
    return [Item(trial, block) for block in blocks for trial in order]


def execute(
    runner: Runner, examples: Sequence[Example], trials: Sequence[Trial], items: Iterable[Item]
) -> Iterator[tuple[Item, Measurements]]:
    """Run any of a plan's items. Their order changes the time taken and nothing else."""
    needs = _needs(trials)
    for indices, group in groupby(items, key=lambda item: item.examples):
        release_memory()
        yield from _run(Passes(runner, [examples[i] for i in indices], needs), trials, group)


def sharing_order(trials: Sequence[Trial]) -> list[int]:
    """Sorting trials by their edits, layer by layer, walks the tree of shared layers depth first.

    So "u and the primaries" follows "u alone", and reuses its layers up to the first primary.
    """

    def by_layer(index: int) -> list[tuple[int, int, int, str]]:
        edits = anchor(trials[index].all_edits)
        keys = sorted((*e.target.point, e.target.index or 0, type(e.replacement).__name__) for e in edits)
        return [(-layer, -kind, part, name) for layer, kind, part, name in keys]

    return sorted(range(len(trials)), key=by_layer)


def _run(
    passes: Passes, trials: Sequence[Trial], items: Iterable[Item]
) -> Iterator[tuple[Item, Measurements]]:
    bases = {base: passes.baseline(base) for base in dict.fromkeys(trial.base for trial in trials)}
    for item in items:
        trial = trials[item.trial]
        logits = bases[trial.all_edits] if trial.all_edits in bases else passes.logits(trial.all_edits)
        energy = passes.readout.fisher.energy(logits, bases[trial.base])
        metric, correct = passes.readout.metric(logits)
        yield item, Measurements(*torch.stack([energy, metric, correct.float()]).cpu().double().numpy())


def _needs(trials: Sequence[Trial]) -> Needs:
    return Needs(edits for trial in trials for edits in (trial.base, trial.all_edits))
