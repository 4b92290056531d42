"""The exact sweep: trials, in an order that shares as much work as it can."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lesion.data.examples import Example
from lesion.engine import stages
from lesion.engine.batching import Blocks
from lesion.engine.edits import Edits
from lesion.engine.passes import Needs, Passes, anchor
from lesion.engine.records import Arrays
from lesion.engine.runner import Runner
from lesion.engine.work import Measurements, Trial
from lesion.progress import SILENT, Progress

_Run = Callable[[list[int], list[Trial]], Iterator[Arrays]]


@dataclass(frozen=True)
class Swept(Measurements):
    top_choice: NDArray[np.float64]
    """1 where greedy decoding gives an answer, else 0. It is `correct` unless there are wrong answers."""


def measure(
    runner: Runner, examples: Sequence[Example], trials: Sequence[Trial], progress: Progress = SILENT
) -> Swept:
    """Run every trial on every example."""
    needs = Needs(edits for trial in trials for edits in (trial.base, trial.all_edits))
    blocks = Blocks(runner, examples, kept=needs.points(runner.model.n_layers))

    def run(indices: list[int], some: list[Trial]) -> Iterator[Arrays]:
        return _run(Passes(runner, blocks.of(indices), needs), trials, some)

    return _measure(blocks, trials, run, progress)


class Rounds:
    """`measure`, for trials that are chosen round by round. Examples that fit one block share its passes."""

    def __init__(self, runner: Runner, examples: Sequence[Example], edit_sets: Iterable[Edits]) -> None:
        """Every trial must be made of these edits."""
        self._needs = Needs(edit_sets)
        self._blocks = Blocks(runner, examples, kept=self._needs.points(runner.model.n_layers))
        self._passes: Passes | None = None

    def measure(self, trials: Sequence[Trial], progress: Progress = SILENT) -> Swept:
        blocks = self._blocks
        if len(blocks.cut()) != 1:
            self._passes = None
            return measure(blocks.runner, blocks.examples, trials, progress)

        def run(indices: list[int], some: list[Trial]) -> Iterator[Arrays]:
            # They are put back only after a success, so that running out of memory frees them.
            whole, passes, self._passes = len(indices) == len(blocks.examples), self._passes, None
            if passes is None or not whole:
                passes = Passes(blocks.runner, blocks.of(indices), self._needs)
            passes.rewind()
            yield from _run(passes, trials, some)
            self._passes = passes if whole else None

        return _measure(blocks, trials, run, progress)


def _measure(blocks: Blocks, trials: Sequence[Trial], run: _Run, progress: Progress) -> Swept:
    order, found = sharing_order(trials), np.zeros((4, len(trials), len(blocks.examples)))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        return run(indices, [trials[order[step]] for step in steps])

    for piece in stages.by_step(blocks, ("trials", trials), len(trials), work, progress):
        (found[:, order[piece.step], piece.indices],) = piece.values
    return Swept(*found)


def sharing_order(trials: Sequence[Trial]) -> list[int]:
    """Sorting trials by their edits, layer by layer, walks the tree of shared layers depth first.

    So "u and the primaries" follows "u alone", and reuses its layers up to the first primary.
    """

    def by_layer(index: int) -> list[tuple[int, int, int, str]]:
        edits = anchor(trials[index].all_edits)
        keys = sorted((*e.target.point, e.target.index or 0, type(e.replacement).__name__) for e in edits)
        return [(-layer, -kind, part, name) for layer, kind, part, name in keys]

    return sorted(range(len(trials)), key=by_layer)


def _run(passes: Passes, trials: Sequence[Trial], some: list[Trial]) -> Iterator[Arrays]:
    """[4, examples] for `some` of the trials."""
    bases = {base: passes.baseline(base) for base in dict.fromkeys(trial.base for trial in trials)}
    for trial in some:
        logits = bases[trial.all_edits] if trial.all_edits in bases else passes.logits(trial.all_edits)
        energy = passes.readout.fisher.energy(logits, bases[trial.base])
        metric, correct = passes.readout.metric(logits)
        top_choice = passes.readout.top_choice(logits) if passes.block.examples[0].wrong_answers else correct
        yield (torch.stack([energy, metric, correct.float(), top_choice.float()]).cpu().numpy(),)
