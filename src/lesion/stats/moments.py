"""Means with intervals, for more units than there is room to keep per-prompt values of."""

import numpy as np
from scipy.special import stdtr, stdtrit

from lesion.stats.bootstrap import LEVEL, Floats


class Moments:
    """Each unit's running mean and spread (Chan et al. 1979)."""

    def __init__(self, size: int) -> None:
        self.count, self.mean, self._squares = 0, np.zeros(size), np.zeros(size)

    @classmethod
    def of_sums(cls, sums: Floats, squares: Floats, rows: int, distinct: int) -> "Moments":
        """From sums over rows, of any shape. Rows that share a prompt are taken to add no evidence."""
        moments = cls(0)
        moments.count, moments.mean = distinct, sums / rows
        moments._squares = np.maximum(squares / rows - moments.mean**2, 0) * distinct
        return moments

    def add(self, values: Floats) -> "Moments":
        """`values` is [units, rows]."""
        rows, mean = values.shape[1], values.mean(1)
        shift, total = mean - self.mean, self.count + rows
        self._squares += ((values - mean[:, None]) ** 2).sum(1) + shift**2 * self.count * rows / total
        self.mean, self.count = self.mean + shift * rows / total, total
        return self

    def margin(self, comparisons: int = 1) -> Floats:
        """Half of Student's 95% interval, for that many means at once (Bonferroni). NaN for a single row."""
        if self.count < 2:
            return np.full_like(self.mean, np.nan)
        reach = -stdtrit(self.count - 1, (1 - LEVEL) / 2 / comparisons)
        margin: Floats = reach * np.sqrt(self._squares / (self.count - 1) / self.count)
        return margin

    def p_positive(self) -> Floats:
        """Student's one-sided p-value for a mean above zero. It needs two rows."""
        error = np.sqrt(self._squares / (self.count - 1) / self.count)
        p: Floats = stdtr(self.count - 1, -self.mean / error.clip(1e-30))
        return p
