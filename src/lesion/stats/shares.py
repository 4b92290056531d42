"""Intervals for shares, which stay honest at 0 and 1 where a bootstrap's would have no width."""

import math

from scipy.special import ndtri

from lesion.stats.bootstrap import LEVEL, Floats


def share(hits: Floats) -> tuple[float, float, float]:
    """The mean of [n] values from 0 to 1, and Wilson's 95% interval. NaN if there are none."""
    if not (n := len(hits)):
        return math.nan, math.nan, math.nan
    mean, z = float(hits.mean()), float(ndtri((1 + LEVEL) / 2))
    centre, reach = mean + z**2 / (2 * n), z * math.sqrt(mean * (1 - mean) / n + z**2 / (4 * n**2))
    low, high = ((centre + sign * reach) / (1 + z**2 / n) for sign in (-1, 1))
    return mean, min(max(low, 0), mean), max(min(high, 1), mean)
