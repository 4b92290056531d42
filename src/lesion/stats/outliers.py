"""Tell a few outliers from the many ordinary values around them."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from lesion.stats.bootstrap import LEVEL, Floats

# For normal data, n values give the median deviation the precision that 0.37 n give the standard one.
_EFFICIENCY = 0.37


def outlier_level(values: Floats) -> float:
    """The level that the largest of these values would exceed about 5% of the time, were all ordinary.

    It comes from the median and the median deviation, which a minority of outliers hardly moves.
    """
    centre = np.median(values)
    spread = np.median(np.abs(values - centre)) / ndtri(0.75)
    freedom = max(_EFFICIENCY * len(values), 5)
    return float(centre - spread * stdtrit(freedom, (1 - LEVEL) / len(values)))


def far_out(values: Floats, least_spread: float) -> NDArray[np.bool_]:
    """[n] which values lie over six deviations from the median. None, if too many do to be flukes."""
    distances = np.abs(values - np.median(values))
    far: NDArray[np.bool_] = distances > 6 * max(np.median(distances) / ndtri(0.75), least_spread)
    return far if far.sum() <= max(2, 0.05 * len(values)) else np.zeros_like(far)
