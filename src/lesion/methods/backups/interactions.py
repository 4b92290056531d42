"""How far two ablations together differ from the sum of each alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.progress import SILENT, Progress


def interaction_energies(
    runner: Runner,
    examples: Sequence[Example],
    pairs: Sequence[tuple[Edits, Edits]],
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """[4, pairs, examples] the energies of δ_a, δ_b, δ_ab − δ_a and δ_ab − δ_a − δ_b.

    δ is the change in the logits from the intact model's.
    """
    energies, needs = np.zeros((4, len(pairs), len(examples))), Needs(a | b for a, b in pairs)
    batches = Batches(runner, examples, kept=needs.points(runner.model.n_layers))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        passes = Passes(runner, batches.of(indices), needs)
        energy, clean = passes.readout.fisher.energy, passes.clean
        for first, second in (pairs[step] for step in steps):
            a, b, both = passes.baseline(first), passes.baseline(second), passes.logits(first | second)
            own = energy(a, clean), energy(b, clean), energy(both, a), energy(both - a, b - clean)
            yield (torch.stack(own).cpu().numpy(),)

    for piece in loop.by_step(batches, ("interactions", pairs), len(pairs), work, progress):
        (energies[:, piece.step, piece.indices],) = piece.values
    return energies
