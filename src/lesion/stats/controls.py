"""Random sets of units, matched by layer to a set under test."""

from collections.abc import Sequence

import numpy as np

from lesion.units import Target


def matched_units(
    targets: Sequence[Target], pool: Sequence[Target], rng: np.random.Generator
) -> tuple[list[Target], int]:
    """One unit of `pool` for each target: from its layer, else the nearest. Also how many were inexact."""
    if len(pool) < len(targets):
        raise ValueError("the pool is smaller than the set to match")
    left = [pool[i] for i in rng.permutation(len(pool))]
    chosen: list[Target] = []
    unmatched: list[Target] = []
    # Exact matches go first, so that a full layer's overflow cannot take them away.
    for target in targets:
        if unit := next((unit for unit in left if unit.layer == target.layer), None):
            left.remove(unit)
            chosen.append(unit)
        else:
            unmatched.append(target)
    for target in unmatched:
        chosen.append(min(left, key=lambda unit: abs(unit.layer - target.layer)))
        left.remove(chosen[-1])
    return sorted(chosen, key=lambda unit: (unit.layer, unit.index)), len(unmatched)
