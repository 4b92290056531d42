"""How far two ablations together differ from the sum of each alone."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lesion.data.examples import Example
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.edits import Edits
from lesion.engine.passes import Needs, Passes
from lesion.engine.runner import Runner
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
    blocks = split_blocks(runner, examples, kept=needs.points(runner.model.n_layers))
    for indices in progress.track(blocks, len(blocks)):
        release_memory()
        passes = Passes(runner, [examples[i] for i in indices], needs)
        energy, clean = passes.readout.fisher.energy, passes.clean
        for place, (first, second) in enumerate(pairs):
            a, b, both = passes.baseline(first), passes.baseline(second), passes.logits(first | second)
            own = energy(a, clean), energy(b, clean), energy(both, a), energy(both - a, b - clean)
            energies[:, place, indices] = torch.stack(own).cpu().double().numpy()
    return energies
