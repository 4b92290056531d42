"""Balanced truncation (Moore 1981), with the error bound of Enns and Glover (1984)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.modes import separate

# A mode nearer to the unit circle than this has no usable Gramian, and is kept like an unstable one.
_STABLE = 1 - 1e-6
# Gramians are squares, so Hankel values below this share of the largest are rounding.
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Balanced:
    """Coordinates of the state, the most important first: the unstable ones, and then the balanced ones."""

    left: Floats
    """[at most k, k] from the state to the coordinates."""
    right: Floats
    """[k, at most k] and back."""
    n_unstable: int
    hankel: Floats
    """[k − n_unstable] the Hankel singular values, falling."""

    def bound(self, order: int) -> float:
        """On the error's gain at any frequency, if the first `order` coordinates are kept."""
        return float(2 * self.hankel[min(order, len(self.left)) - self.n_unstable :].sum())


def balance(transition: Floats, drive: Floats, readout: Floats) -> Balanced:
    """`drive` is [k, k] BΣBᵀ, for inputs of covariance Σ. The bound is then for inputs whitened by Σ."""
    left, right, count = separate(transition, lambda value: abs(value) >= _STABLE)
    if count == len(transition):
        return Balanced(left, right, count, np.zeros(0))
    into, back = left[count:], right[:, count:]
    stable, seen = into @ transition @ back, readout @ back
    reached = _root(linalg.solve_discrete_lyapunov(stable, into @ drive @ into.T))
    observed = _root(linalg.solve_discrete_lyapunov(stable.T, seen.T @ seen))
    outputs, hankel, inputs = np.linalg.svd(observed.T @ reached)
    real = hankel > _NEGLIGIBLE * hankel[0]
    scales = hankel[real] ** -0.5
    return Balanced(
        np.vstack([left[:count], (observed @ outputs[:, real] * scales).T @ into]),
        np.hstack([right[:, :count], back @ reached @ inputs[real].T * scales]),
        count,
        hankel,
    )


def _root(gramian: NDArray[np.floating]) -> Floats:
    """R with R Rᵀ = gramian. Cholesky would fail on the singular ones that low-rank writes give."""
    variances, directions = np.linalg.eigh((gramian + gramian.T) / 2)
    return np.asarray(directions * np.sqrt(variances.clip(0)), float)
