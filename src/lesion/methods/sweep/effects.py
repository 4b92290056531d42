"""Measure each unit's effect: exactly, or by screen and verification."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.methods.common.dataset import check_finite
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.moments import Moments
from lesion.stats.seeds import stream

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


@dataclass
class Effects:
    """An effect is the metric after an edit minus before."""

    size: int
    exact: dict[int, Floats] = field(default_factory=dict)
    """[prompts] for each unit that was measured."""
    estimates: Moments | None = None
    spot_checks: list[int] = field(default_factory=list)
    unscreened: set[int] = field(default_factory=set)
    """Units that were measured whatever their estimates."""

    def measure(self, units: list[int], measure: Measure) -> None:
        values = measure(units)
        check_finite(values)
        self.exact |= zip(units, values, strict=True)

    def verify(
        self, estimates: Moments, unscreened: list[int], measure: Measure, noise: float, seed: int
    ) -> None:
        """Measure the screen's leaders, those that take their places, and a random few of the rest.

        If a random one is a leader, or the estimates are poor, twice as many of both are measured, and so on
        until a round finds no leader.
        """
        check_finite(estimates.mean)
        self.estimates, self.unscreened = estimates, set(unscreened)
        shuffled = stream(seed, "spot checks").permutation(self.size)

        def draw(scale: int) -> list[int]:
            taken = [*self.exact, *unscreened]
            best = (order := self.order())[~np.isin(order, taken)][: scale * (LEADERS + _SPARE)].tolist()
            random = shuffled[~np.isin(shuffled, taken + best)][: scale * _SPOT_CHECKS].tolist()
            self.spot_checks += random
            return [*best, *random]

        wanted, scale = unscreened + draw(1), 1
        while wanted:
            self.measure(wanted, measure)
            sizes, leaders = np.abs(self.means()), self.order()[:LEADERS].tolist()
            least = max(noise, NEGLIGIBLE * sizes.max())
            found = {unit for unit in leaders if sizes[unit] > least} & set(wanted) - self.unscreened
            if found & set(self.spot_checks) or (found and self.error() > _TRUSTED_ERROR):
                wanted = draw(scale := 2 * scale)
            else:
                wanted = [unit for unit in leaders if unit not in self.exact]

    def error(self) -> float:
        """The share of their exact effects by which the estimates of the screen's picks were off."""
        assert self.estimates is not None
        picks = sorted(set(self.exact) - self.unscreened - set(self.spot_checks))
        exact = self.means()[picks]
        return float(np.abs(self.estimates.mean[picks] - exact).sum() / max(np.abs(exact).sum(), 1e-12))

    def means(self) -> Floats:
        means = np.zeros(self.size) if self.estimates is None else self.estimates.mean.copy()
        means[list(self.exact)] = [values.mean() for values in self.exact.values()]
        return means

    def order(self) -> NDArray[np.intp]:
        """Largest first, whatever the sign."""
        return np.argsort(-np.abs(self.means()), kind="stable")

    def scores(self, names: Sequence[str], bootstrap: Bootstrap, noise: float) -> pd.DataFrame:
        """One row a unit, in their own order."""
        effect, measured = self.means(), list(self.exact)
        margin = np.zeros(self.size) if self.estimates is None else self.estimates.margin()
        margin *= np.sqrt(bootstrap.rows_each)  # At worst, the rows that share a prompt are all alike.
        low, high, clear = effect - margin, effect + margin, np.zeros(self.size, dtype=bool)
        for start in range(0, len(measured), 2048):  # In pieces, since each unit has thousands of draws.
            units = measured[start : start + 2048]
            values = np.stack([self.exact[unit] for unit in units])
            _, low[units], high[units] = bootstrap.summarise(values)
            spread = Moments(len(units)).add(bootstrap.pooled(values))
            clear[units] = np.abs(effect[units]) - spread.margin(self.size) > noise
        columns = {
            "unit": names,
            "effect": effect,
            "low": low,
            "high": high,
            "rank": np.argsort(self.order()) + 1,
        }
        return pd.DataFrame(columns | {"exact": np.isin(np.arange(self.size), measured), "clear": clear})

    def agreement(self, names: Sequence[str]) -> pd.DataFrame | None:
        """The screen's estimate beside the exact effect, for each verified unit. None without a screen."""
        if self.estimates is None:
            return None
        units = [u for u in self.order().tolist() if u in self.exact and u not in self.unscreened]
        return pd.DataFrame(
            {
                "unit": [names[unit] for unit in units],
                "spot_check": np.isin(units, self.spot_checks),
                "estimate": self.estimates.mean[units],
                "effect": self.means()[units],
            }
        )

    def summarise_screen(self) -> dict[str, float | int] | None:
        if self.estimates is None:
            return None
        return {
            "n_verified": len(self.exact) - len(self.unscreened),
            "n_spot_checks": len(self.spot_checks),
            "n_unscreened": len(self.unscreened),
            "error": self.error(),
        }
