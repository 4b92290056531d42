"""Distances between two sets of eigenvalues, which come in no order."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from lesion.stats.bootstrap import Floats

Complexes = NDArray[np.complex128]


def eigenvalues(matrix: Floats) -> Complexes:
    return np.linalg.eigvals(matrix).astype(complex)


def offsets(ours: Complexes, theirs: Complexes) -> Complexes:
    """From each of `ours` to its partner, under the pairing with the least total distance (Hungarian)."""
    every: Complexes = theirs - ours[:, None]
    return every[linear_sum_assignment(np.abs(every))]


def matched(ours: Complexes, theirs: Complexes) -> Floats:
    """The distances between partners."""
    return np.abs(offsets(ours, theirs))


def bottleneck(ours: Complexes, theirs: Complexes) -> float:
    """The least that the largest distance can be under any pairing. `matched` may give a larger one."""
    gaps = np.abs(ours[:, None] - theirs)
    levels = np.unique(gaps[gaps <= matched(ours, theirs).max()])

    def allows_pairing(level: float) -> bool:
        too_far = gaps > level
        return not too_far[linear_sum_assignment(too_far)].any()

    return float(levels[bisect_left(levels, True, key=allows_pairing)])
