"""Measure each unit's effect: exactly, or by screen and verification."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.common.screening import Screen
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.moments import Moments

# The top of the final ranking is exact to this depth. The first round takes a few more, to save a round.
LEADERS = 20
_SPARE = 4
_SPOT_CHECKS = 8
# Past this share of the leaders' effects, the estimates' error puts their order in doubt.
_TRUSTED_ERROR = 0.5
NEGLIGIBLE = 0.01
"""A share of the largest effect. Below it, a unit is no leader, whatever its rank."""

Measure = Callable[[list[int]], Floats]
"""Units, by their number → their [units, prompts] exact effects."""


class Effects(Screen):
    """An effect is the metric after an edit minus before. One below `noise` may be rounding."""

    def __init__(self, size: int, measure: Measure, noise: float) -> None:
        super().__init__(size)
        self.size, self._measure_exactly, self._noise = size, measure, noise
        self.values: dict[int, Floats] = {}
        """[prompts] for each unit that was measured."""
        self.estimates: Moments | None = None
        self.unscreened: set[int] = set()
        """Units that were measured whatever their estimates."""

    def _measure(self, units: list[int]) -> None:
        self.values |= zip(units, self._measure_exactly(units), strict=True)

    def screen(self, estimates: Moments, unscreened: list[int], seed: int) -> None:
        check_finite(estimates.mean)
        self.estimates, self.unscreened, width = estimates, set(unscreened), LEADERS + _SPARE
        best = (order := self.order())[~np.isin(order, unscreened)][:width].tolist()
        self.verify_leaders(LEADERS, seed, first=unscreened + best, spot_checks=_SPOT_CHECKS, widening=width)

    def in_doubt(self, measured: list[int]) -> bool:
        """A random unit was a leader, or the round found leaders and their estimates were poor."""
        sizes = np.abs(self.means())
        least = max(self._noise, NEGLIGIBLE * sizes.max())
        leaders = {unit for unit in self.leaders(LEADERS) if sizes[unit] > least}
        found = leaders.intersection(measured) - self.unscreened
        return bool(found & set(self.spot_checks) or (found and self.error() > _TRUSTED_ERROR))

    def error(self) -> float:
        """The share of their exact effects by which the estimates of the screen's picks were off."""
        assert self.estimates is not None
        picks = sorted(set(self.values) - self.unscreened - set(self.spot_checks))
        exact = self.means()[picks]
        return float(np.abs(self.estimates.mean[picks] - exact).sum() / max(np.abs(exact).sum(), 1e-12))

    def means(self) -> Floats:
        means = np.zeros(self.size) if self.estimates is None else self.estimates.mean.copy()
        means[list(self.values)] = [values.mean() for values in self.values.values()]
        return means

    def order(self) -> NDArray[np.intp]:
        """Largest first, whatever the sign."""
        return np.argsort(-np.abs(self.means()), kind="stable")

    def scores(self, names: Sequence[str], bootstrap: Bootstrap) -> pd.DataFrame:
        """One row a unit, in the order of their numbers."""
        effect, measured = self.means(), list(self.values)
        margin = np.zeros(self.size) if self.estimates is None else self.estimates.margin()
        margin *= np.sqrt(bootstrap.rows_each)  # At worst, the rows that share a prompt are all alike.
        low, high, clear = effect - margin, effect + margin, np.zeros(self.size, dtype=bool)
        for start in range(0, len(measured), 2048):  # In pieces, since each unit has thousands of draws.
            units = measured[start : start + 2048]
            values = np.stack([self.values[unit] for unit in units])
            _, low[units], high[units] = bootstrap.summarise(values)
            spread = Moments(len(units)).add(bootstrap.pooled(values))
            clear[units] = np.abs(effect[units]) - spread.margin(self.size) > self._noise
        table = pd.DataFrame({"unit": names, "effect": effect, "low": low, "high": high})
        return table.assign(rank=np.argsort(self.order()) + 1, exact=self.exact, clear=clear)

    def of_screen(self, names: Sequence[str]) -> PartialResult:
        """The screen's estimate beside the exact effect, for each verified unit."""
        if self.estimates is None:
            return PartialResult({"screen": None})
        units = [u for u in self.order().tolist() if self.exact[u] and u not in self.unscreened]
        table = pd.DataFrame(
            {
                "unit": [names[unit] for unit in units],
                "spot_check": np.isin(units, self.spot_checks),
                "estimate": self.estimates.mean[units],
                "effect": self.means()[units],
            }
        )
        summary = {
            "n_verified": len(units),
            "n_spot_checks": len(self.spot_checks),
            "n_unscreened": len(self.unscreened),
            "error": self.error(),
        }
        return PartialResult({"screen": summary}, {"screen": table})
