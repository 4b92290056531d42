"""Trials reuse needles, so every interval counts needles and not trials."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lesion.stats.bootstrap import Floats
from lesion.stats.shares import share

Labels = NDArray[np.intp]


def numbered(labels: Iterable[object]) -> Labels:
    """[trials] from 0 with no gaps, in order of first use."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], dtype=np.intp)


def share_over(hits: Floats, needles: Labels) -> tuple[float, float, float]:
    """The mean of [trials] values from 0 to 1, and Wilson's interval as if a needle's trials all agreed."""
    mean, sizes = float(hits.mean()), np.bincount(needles)
    # Kish's count: the number of needles, or fewer where some have more trials than others.
    _, low, high = share(np.full(len(hits) ** 2 // int(sizes @ sizes), mean))
    return mean, min(low, mean), max(high, mean)
