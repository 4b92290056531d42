"""Random sets of heads, matched by layer to a set under test."""

from collections.abc import Sequence

import numpy as np

from lesion.units import Head


def matched_heads(
    targets: Sequence[Head], pool: Sequence[Head], rng: np.random.Generator
) -> tuple[list[Head], int]:
    """One head of `pool` for each target: from its layer, else the nearest. Also how many were inexact."""
    if len(pool) < len(targets):
        raise ValueError("the pool is smaller than the set to match")
    left = [pool[i] for i in rng.permutation(len(pool))]
    chosen: list[Head] = []
    unmatched: list[Head] = []
    # Exact matches go first, so that a full layer's overflow cannot take them away.
    for target in targets:
        if head := next((head for head in left if head.layer == target.layer), None):
            left.remove(head)
            chosen.append(head)
        else:
            unmatched.append(target)
    for target in unmatched:
        chosen.append(min(left, key=lambda head: abs(head.layer - target.layer)))
        left.remove(chosen[-1])
    return sorted(chosen), len(unmatched)
