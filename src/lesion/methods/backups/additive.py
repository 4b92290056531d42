"""The metric that two ablations would give together if their changes to the logits only added up."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.progress import SILENT, Progress


def additive_metric(
    runner: Runner,
    examples: Sequence[Example],
    base: Edits,
    others: Sequence[Edits],
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """[others, examples] the metric of the logits under `base`, plus each other's change to the intact ones.

    A log-probability or a KL is curved in the logits, so adding up changes in the metric would not do.
    """
    found, needs = np.zeros((len(others), len(examples))), Needs([base, *others])
    batches = Batches(runner, examples, kept=needs.points(runner.model.n_layers))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        passes = Passes(runner, batches.of(indices), needs)
        change = passes.logits(base) - passes.clean
        for step in steps:
            yield (passes.readout.value(passes.logits(others[step]) + change).cpu().numpy(),)

    for piece in loop.by_step(batches, ("additive", base, others), len(others), work, progress):
        (found[piece.step, piece.indices],) = piece.values
    return found
