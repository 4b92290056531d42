"""How well scores rank a known set of units above the rest. Higher scores come first."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import permutation_test, rankdata
from sklearn.metrics import average_precision_score

from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream


def placements(scores: Floats, known: NDArray[np.bool_]) -> Floats:
    """[known] the share of other units that each outranks, with ties as halves. Their mean is the AUC."""
    shares: Floats = (rankdata(scores)[known] - rankdata(scores[known])) / (~known).sum()
    return shares


def average_precision(scores: Floats, known: NDArray[np.bool_]) -> float:
    return float(average_precision_score(known, scores))


def hits(scores: Floats, known: NDArray[np.bool_], depth: int) -> float:
    """How many known units are in the top `depth`, on average over ways to break ties."""
    first, last = rankdata(-scores, "min")[known], rankdata(-scores, "max")[known]
    return float(np.clip((depth - first + 1) / (last - first + 1), 0, 1).sum())


def paired_p(differences: Floats, seed: int) -> float:
    """Two-sided p of a mean difference of zero, by flipping signs. It is exact for up to 13 values."""
    if len(differences) < 2:
        return 1.0
    rng = stream(seed, "sign flips")
    return float(permutation_test((differences,), np.mean, permutation_type="samples", rng=rng).pvalue)
