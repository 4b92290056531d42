"""Intervals over prompts, by the Bayesian bootstrap (Rubin 1981).

Each row draws its own weights, so no interval depends on which other rows came before it.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from lesion.stats.seeds import stream

Floats = NDArray[np.float64]

DRAWS = 2000
LEVEL = 0.95


@lru_cache(maxsize=512)
def _weights(seed: int, row: int) -> Floats:
    return stream(seed, "bootstrap", row).exponential(size=DRAWS)


class Bootstrap:
    """Reweightings of n rows. Every statistic gets the same ones, so differences are paired.

    A row that is listed twice has the same weights both times, and counts once.
    """

    def __init__(self, rows: Sequence[int], seed: int, fewest: int = 2) -> None:
        """With fewer than `fewest` distinct rows, intervals and bounds are NaN."""
        self._rows, self._seed, self._n = rows, seed, len(set(rows))
        self.too_few = self._n < fewest

    def means(self, values: Floats) -> Floats:
        """[..., n] per-row values → [..., DRAWS] resampled means."""
        sums, totals = np.zeros((*values.shape[:-1], DRAWS)), np.zeros(DRAWS)
        for start in range(0, len(self._rows), 1024):  # In pieces, so that memory does not grow with n.
            rows = self._rows[start : start + 1024]
            weights = np.stack([_weights(self._seed, row) for row in rows])
            sums += values[..., start : start + 1024] @ weights
            totals += weights.sum(0)
        return sums / totals

    def pooled(self, values: Floats) -> Floats:
        """[..., n] → one value for each distinct row, with the same mean and the spread that they support."""
        if self._n == len(self._rows):
            return values
        mean, groups = values.mean(-1, keepdims=True), np.unique(self._rows, return_inverse=True)[1]
        sums = np.zeros((self._n, *values.shape[:-1]))
        np.add.at(sums, groups, np.moveaxis(values - mean, -1, 0))
        pooled: Floats = mean + np.moveaxis(sums, 0, -1) * self._n / len(self._rows)
        return pooled

    @property
    def rows_each(self) -> float:
        """How often a row is listed, on average."""
        return len(self._rows) / self._n

    def interval(self, draws: Floats) -> tuple[Floats, Floats]:
        """[..., DRAWS] → the 95% percentile interval, widened for few rows."""
        if self.too_few:
            return np.full(draws.shape[:-1], np.nan), np.full(draws.shape[:-1], np.nan)
        tail = ndtr(-self._reach((1 - LEVEL) / 2))
        low, high = np.quantile(draws, [tail, 1 - tail], axis=-1)
        return low, high

    def summarise(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """[..., n] per-row values → their mean, and its interval."""
        return values.mean(-1), *self.interval(self.means(values))

    def lower_bound(self, estimate: Floats, draws: Floats, comparisons: int) -> Floats:
        """A one-sided 95% bound that holds for `comparisons` statistics at once (Bonferroni).

        That tail is too thin to read off the draws, so it comes from their spread and Student's t.
        """
        if self.too_few:
            return np.full(estimate.shape, np.nan)
        bound: Floats = estimate - self._reach((1 - LEVEL) / comparisons) * draws.std(-1)
        return bound

    def _reach(self, tail: float) -> float:
        """Student's quantile in units of the draws' spread, which is too small by √((n − 1)/(n + 1))."""
        return float(-stdtrit(self._n - 1, tail) * np.sqrt((self._n + 1) / (self._n - 1)))


class Grouped(Bootstrap):
    """For rows that come in groups. A group shares its weights, and counts as one piece of evidence."""

    def __init__(self, groups: NDArray[np.intp], seed: int) -> None:
        """`groups` is [n], numbered from 0 with no gaps."""
        super().__init__(range(groups.max() + 1), seed)
        self._order, self._sizes = np.argsort(groups, kind="stable"), np.bincount(groups)

    def means(self, values: Floats) -> Floats:
        sums = np.add.reduceat(values[..., self._order], self._sizes.cumsum() - self._sizes, axis=-1)
        both = super().means(np.vstack([sums.reshape(-1, self._n), self._sizes]))
        means: Floats = (both[:-1] / both[-1]).reshape(*values.shape[:-1], DRAWS)
        return means
