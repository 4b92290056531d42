"""Distances between two sets of eigenvalues, which come in no order."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from lesion.stats.bootstrap import Floats

Complexes = NDArray[np.complex128]


def eigenvalues(matrix: Floats) -> Complexes:
    return np.linalg.eigvals(matrix).astype(complex)


def matched(ours: Complexes, theirs: Complexes) -> Floats:
    """Each of `ours`' distance to its partner, under the pairing with the least total (Hungarian)."""
    gaps: Floats = np.abs(ours[:, None] - theirs)
    return gaps[linear_sum_assignment(gaps)]


def bottleneck(ours: Complexes, theirs: Complexes) -> float:
    """The least that the largest distance can be under any pairing. `matched` may give a larger one."""
    gaps = np.abs(ours[:, None] - theirs)
    levels = np.unique(gaps[gaps <= matched(ours, theirs).max()])
    low, high = 0, len(levels) - 1
    while low < high:
        middle = (low + high) // 2
        too_far = gaps > levels[middle]
        if too_far[linear_sum_assignment(too_far)].any():
            low = middle + 1
        else:
            high = middle
    return float(levels[low])
