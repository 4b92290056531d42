"""Pair synergy: how far two ablations together differ from the sum of each alone."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.methods.backups.scoring import ROUNDING
from lesion.methods.backups.setup import Setup
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import Target

# A unit is dormant if its ablation moves the intact logits at most half as far as it does later.
_DORMANT = 1 / 4


def measure_synergy(setup: Setup, units: list[Target]) -> PartialResult:
    """Of each pair of the units, and of each with the primaries as a set. Uses the checked prompts."""
    pairs, others = list(combinations(units, 2)), [unit for unit in units if unit not in setup.primary]
    edits = [(setup.without([a]), setup.without([b])) for a, b in pairs]
    edits += [(setup.base, setup.without([unit])) for unit in others]
    energies = interaction_energies(
        setup.runner, setup.checked.examples, edits, setup.progress.at("Measuring synergy")
    )
    check_finite(energies)

    def normalised(parts: Floats) -> Floats:
        ratio: Floats = parts[3] / np.sqrt((parts[0] + ROUNDING) * (parts[1] + ROUNDING))
        return ratio

    among = energies[:, : len(pairs)]
    low, high = setup.checked.bootstrap.interval(normalised(setup.checked.bootstrap.means(among)))
    table = pd.DataFrame([(str(a), str(b)) for a, b in pairs], columns=["unit", "other"], dtype=str).assign(
        synergy=normalised(among.mean(-1)), synergy_low=low, synergy_high=high
    )
    _, single, conditional, interaction = energies[:, len(pairs) :].mean(-1)
    dormancy = pd.DataFrame({"unit": pd.Series(map(str, others), dtype=str)}).assign(
        single=single,
        growth=conditional - single,
        interaction=interaction,
        dormant=(single <= _DORMANT * conditional) & (interaction > ROUNDING),
    )
    shares = dormancy["growth"] / (dormancy["interaction"] + ROUNDING)
    summary = {"units": [str(unit) for unit in units], "n_dormant": int(dormancy["dormant"].sum())} | {
        f"growth_over_interaction_{name}": float(shares[chosen].median()) if chosen.any() else None
        for name, chosen in (("dormant", dormancy["dormant"]), ("active", ~dormancy["dormant"]))
    }
    return PartialResult(
        {"synergy": summary},
        {"synergy": table.sort_values("synergy", ascending=False, ignore_index=True), "dormancy": dormancy},
    )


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
            four = energy(a, clean), energy(b, clean), energy(both, a), energy(both - a, b - clean)
            yield (torch.stack(four).cpu().numpy(),)

    for piece in loop.by_step(batches, ("interactions", pairs), len(pairs), work, progress):
        (energies[:, piece.step, piece.indices],) = piece.values
    return energies
