"""Least squares with control (EDMDc), on any subset of the blocks of a sample."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg
from threadpoolctl import threadpool_limits

from lesion.stats.bootstrap import Floats

# Products are formed in float32, so a direction with less than this share of the variance is rounding.
_SINGULAR = 1e-6
_MEDIAN_STEPS = 100
_THREADED = 2048


@dataclass(frozen=True)
class Fit:
    """The regression of Ψ' on a constant, u and Ψ."""

    moments: Floats
    """[n, n] the mean of z zᵀ, for z = (1, u, Ψ, Ψ')."""
    size: int
    """Of Ψ."""

    @property
    def before(self) -> slice:
        """Where Ψ is in z."""
        return slice(-2 * self.size, -self.size)

    @property
    def after(self) -> slice:
        return slice(-self.size, None)

    @property
    def controls(self) -> slice:
        return slice(1, len(self.moments) - 2 * self.size)

    @cached_property
    def coefficients(self) -> Floats:
        """[size, n − size] the offset, B and A, side by side."""
        return _solve(self.moments[: -self.size, : -self.size], self.moments[: -self.size, self.after]).T

    def covariance(self, rows: slice, columns: slice) -> Floats:
        return self.moments[rows, columns] - np.outer(self.moments[0, rows], self.moments[0, columns])

    def slopes(self, what: slice, on: slice) -> Floats:
        """[what, on] of one part of z on another alone."""
        return _solve(self.covariance(on, on), self.covariance(on, what)).T

    def transition(self, control: str) -> Floats:
        """[size, size] A for the `raw` control.

        For the `residual` one, u − KΨ, it is A + BK, which is also the fit with no control at all.
        """
        if control == "raw":
            return self.coefficients[:, -self.size :].copy()
        return self.slopes(self.after, self.before)

    def error_bound(self, control: str, count: float) -> float:
        """What ‖Â − A‖₂ stays under 19 times in 20, for `count` independent steps with Gaussian noise.

        It is in coordinates where Ψ is white: the noise's largest deviation, over the least spread that
        Ψ has beside the control, times the norm of a Gaussian matrix (Davidson and Szarek 2001).
        """
        white = whitening(self.covariance(self.before, self.before))
        known = slice(1 if control == "raw" else self.before.start, self.before.stop)
        noise = white @ self._left(self.after, known) @ white
        spread = (
            white @ self._left(self.before, self.controls) @ white if control == "raw" else np.ones((1, 1))
        )
        ratio = np.linalg.eigvalsh(noise)[-1].clip(0) / np.linalg.eigvalsh(spread)[0].clip(_SINGULAR)
        return float(np.sqrt(ratio / count) * (2 * np.sqrt(self.size) + np.sqrt(2 * np.log(20))))

    def _left(self, what: slice, on: slice) -> Floats:
        """The covariance of one part of z once another is known."""
        return self.covariance(what, what) - self.slopes(what, on) @ self.covariance(on, what)

    def excitation(self) -> float:
        """The least eigenvalue of the covariance of (u, Ψ), each whitened. At 0, A and B cannot be parted."""
        both_ways = self.slopes(self.before, self.controls) @ self.slopes(self.controls, self.before)
        return float(1 - np.sqrt(np.abs(np.linalg.eigvals(both_ways)).max().clip(0, 1)))


@dataclass(frozen=True)
class BlockMoments:
    """Steps of a system, summed in blocks that are independent of each other."""

    sums: Floats
    """[blocks, n, n] each block's sum of z zᵀ, for z = (1, u, Ψ, Ψ')."""
    size: int
    robust: bool = False
    """Pool blocks by the geometric median of their moments (median of means), and not by the mean."""

    @property
    def counts(self) -> Floats:
        return self.sums[:, 0, 0]

    def fit(self, blocks: Sequence[int] | None = None) -> Fit:
        chosen = np.arange(len(self.sums)) if blocks is None else np.array(blocks)
        weights = np.full(len(chosen), 1 / self.counts[chosen].sum())
        if self.robust:
            weights = _median_weights(self._distances[np.ix_(chosen, chosen)]) / self.counts[chosen]
        total = np.zeros(self.sums[0].size)
        for weight, block in zip(weights, chosen, strict=True):
            total = linalg.blas.daxpy(self.sums[block].ravel(), total, a=weight)
        return Fit(total.reshape(self.sums.shape[1:]), self.size)

    @cached_property
    def _distances(self) -> Floats:
        """[blocks, blocks] squared, between the blocks' mean moments."""
        flat = self.sums.reshape(len(self.sums), -1)
        inner = flat @ flat.T / np.outer(self.counts, self.counts)
        squared: Floats = np.add.outer(inner.diagonal(), inner.diagonal()) - 2 * inner
        return squared


def _median_weights(squared: Floats) -> Floats:
    """The geometric median of some points, as weights on them, from their squared distances (Weiszfeld)."""
    weights, least = np.full(len(squared), 1 / len(squared)), 1e-12 * np.median(squared) + 1e-300
    for _ in range(_MEDIAN_STEPS if len(squared) > 2 else 0):
        reach = squared @ weights - weights @ squared @ weights / 2
        weights = 1 / np.sqrt(np.maximum(reach, least))
        weights /= weights.sum()
    return weights


def few_threads(width: int) -> AbstractContextManager[object]:
    """Small solves are faster on one thread, since NumPy's and SciPy's pools of threads compete."""
    limits: AbstractContextManager[object] = threadpool_limits(1 if width < _THREADED else None, "blas")
    return limits


def _solve(gram: Floats, right: Floats) -> Floats:
    """Where regressors are collinear, as when a feature never fires, the solution of least norm."""
    if not gram.size:
        return right
    try:
        factor = linalg.cho_factor(gram.T, lower=True, check_finite=False)
        if (factor[0].diagonal() ** 2 > _SINGULAR * gram.diagonal()).all():
            return np.asarray(linalg.cho_solve(factor, right, check_finite=False), float)
    except linalg.LinAlgError:
        pass
    return np.asarray(linalg.pinvh(gram, rtol=_SINGULAR) @ right, float)


def principal(covariance: Floats, least: float) -> tuple[Floats, Floats]:
    """The variances above `least`, from the largest, and their [width, kept] directions."""
    variances, directions = np.linalg.eigh(covariance)
    kept = np.flatnonzero(variances > least)[::-1]
    directions = directions[:, kept]
    # LAPACK's signs are arbitrary, and would differ between machines.
    return variances[kept], directions * np.sign(directions[np.abs(directions).argmax(0), range(len(kept))])


def whitening(covariance: Floats) -> Floats:
    """[k, k] the symmetric inverse square root. Directions that never vary get a finite scale."""
    variances, directions = np.linalg.eigh(covariance)
    scales = np.maximum(variances, _SINGULAR**2 * variances.max(initial=0) + 1e-300) ** -0.5
    return np.asarray(directions * scales @ directions.T, float)
