"""Stop drawing once the answer is known, without raising the error rate."""

from collections.abc import Iterable

import numpy as np

from lesion.stats.bootstrap import LEVEL, Bootstrap
from lesion.stats.estimate import Estimate

# The share of random sets that a real effect is expected to beat.
_EXPECTED = 0.9
# A look before the last is wrong fifty times less often than the last may be: 0.1% on each side.
_EARLY = 50


def beats_most(wins: Iterable[bool]) -> bool:
    """Whether more than half of all draws would be wins, by Wald's sequential test.

    It takes no more of `wins` than it needs: 6 if all are, and 9 with one loss. Were half or fewer wins, it
    would say yes at most 5% of the time, however long it went on (Ville's inequality).
    """
    odds = 1.0
    for won in wins:
        odds *= 2 * (_EXPECTED if won else 1 - _EXPECTED)
        if not 1 - LEVEL < odds < 1 / (1 - LEVEL):
            break
    return odds >= 1 / (1 - LEVEL)


def early(estimate: Estimate, bootstrap: Bootstrap) -> Estimate:
    """With the wider interval that may end a test before all its data are in (Haybittle and Peto)."""
    values, draws = estimate.value * np.array([1, -1]), np.stack([estimate.draws, -estimate.draws])
    low, high = np.minimum(bootstrap.lower_bound(values, draws, _EARLY), [estimate.low, -estimate.high])
    return Estimate(estimate.value, float(low), -float(high), estimate.draws)
