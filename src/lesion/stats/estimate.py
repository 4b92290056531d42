"""A value with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lesion.stats.bootstrap import Bootstrap, Floats


@dataclass(frozen=True)
class Estimate:
    """The interval is 95%. Estimates from one bootstrap share their draws, so their difference is paired."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    draws: Floats = field(default_factory=lambda: np.zeros(0), compare=False)

    @classmethod
    def of(cls, value: float, draws: Floats, bootstrap: Bootstrap) -> "Estimate":
        low, high = bootstrap.interval(draws)
        return cls(float(value), float(low), float(high), draws)

    def minus(self, other: "Estimate", bootstrap: Bootstrap) -> "Estimate":
        return Estimate.of(self.value - other.value, self.draws - other.draws, bootstrap)

    def over(self, other: "Estimate", bootstrap: Bootstrap) -> "Estimate":
        return Estimate.of(np.divide(self.value, other.value), self.draws / other.draws, bootstrap)

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low, -self.draws)

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __str__(self) -> str:
        return percent(self.value)


def ratios(values: Floats, whole: Floats, bootstrap: Bootstrap) -> list[Estimate]:
    """The mean of each row of [effects, prompts], over the mean of [prompts]."""
    draws = bootstrap.means(np.vstack([whole, values]))
    each = zip(values.mean(1) / whole.mean(), draws[1:] / draws[0], strict=True)
    return [Estimate.of(value, own, bootstrap) for value, own in each]


def matched_shares(values: Floats, whole: Floats, bootstrap: Bootstrap) -> list[Estimate]:
    """As `ratios`, but each prompt's error counts by its size: 1 − mean |value − whole| / mean |whole|."""
    return ratios(np.abs(whole) - np.abs(values - whole), np.abs(whole), bootstrap)


def as_columns(name: str, estimates: Sequence[Estimate]) -> dict[str, list[float]]:
    """For a table with one row an estimate."""
    rows = [estimate.columns(name) for estimate in estimates]
    return {column: [row[column] for row in rows] for column in rows[0]}


def percent(share: float) -> str:
    text = f"{share:.1%}" if 0.0005 <= abs(share) < 0.0295 else f"{round(share, 2) + 0.0:.0%}"
    return text.replace("-", "−")
