"""Intervals for shares, which stay honest at 0 and 1 where a bootstrap's would have no width."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from lesion.stats.bootstrap import LEVEL, Floats
from lesion.stats.estimate import Estimate
from lesion.stats.ridge import Indices


def share(hits: Floats) -> tuple[float, float, float]:
    """The mean of [n] values from 0 to 1, and Wilson's 95% interval. NaN if there are none."""
    if not (n := len(hits)):
        return math.nan, math.nan, math.nan
    mean, z = float(hits.mean()), float(ndtri((1 + LEVEL) / 2))
    centre, reach = mean + z**2 / (2 * n), z * math.sqrt(mean * (1 - mean) / n + z**2 / (4 * n**2))
    low, high = ((centre + sign * reach) / (1 + z**2 / n) for sign in (-1, 1))
    return mean, min(max(low, 0), mean), max(min(high, 1), mean)


def grouped_share(hits: Floats, groups: Indices, whole: Callable[[float], int] = math.floor) -> Estimate:
    """`share` for [n] values in [n] groups, with an interval as if each group's values all agreed.

    It rests on Kish's count, made `whole`: the number of groups, or fewer where their sizes differ.
    """
    if not len(hits):
        return Estimate()
    mean, sizes = float(hits.mean()), np.bincount(groups)
    _, low, high = share(np.full(whole(len(hits) ** 2 / int(sizes @ sizes)), mean))
    return Estimate(mean, min(low, mean), max(high, mean))
