"""Measure each unit's effect: exactly, or by screen and verification."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.methods.study import check_finite
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.moments import Moments
from lesion.stats.seeds import stream

# The top of the final ranking is exact to this depth. The first round takes a few more, to save a round.
LEADERS = 20
_SPARE = 4
_SPOT_CHECKS = 8
# Where estimates keep failing, verifying more of them will not help.
_MOST_VERIFIED = 200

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

    def measure(self, units: list[int], measure: Measure) -> None:
        values = measure(units)
        check_finite(values)
        self.exact |= zip(units, values, strict=True)

    def verify(self, estimates: Moments, measure: Measure, seed: int) -> None:
        """Measure the screen's leaders, those that take their places, and a random few of the rest."""
        check_finite(estimates.mean)
        self.estimates = estimates
        leaders = self.order()[: LEADERS + _SPARE].tolist()
        shuffled = stream(seed, "spot checks").permutation(self.size)
        self.spot_checks = shuffled[~np.isin(shuffled, leaders)][:_SPOT_CHECKS].tolist()
        wanted = leaders + self.spot_checks
        while wanted and len(self.exact) < _MOST_VERIFIED:
            self.measure(wanted, measure)
            wanted = [unit for unit in self.order()[:LEADERS].tolist() if unit not in self.exact]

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
        low, high, clear = effect - margin, effect + margin, np.zeros(self.size, dtype=bool)
        for start in range(0, len(measured), 2048):  # In pieces, since each unit has thousands of draws.
            units = measured[start : start + 2048]
            values = np.stack([self.exact[unit] for unit in units])
            _, low[units], high[units] = bootstrap.summarise(values)
            clear[units] = np.abs(effect[units]) - Moments(len(units)).add(values).margin(self.size) > noise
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
        units = [unit for unit in self.order().tolist() if unit in self.exact]
        return pd.DataFrame(
            {
                "unit": [names[unit] for unit in units],
                "spot_check": np.isin(units, self.spot_checks),
                "estimate": self.estimates.mean[units],
                "effect": self.means()[units],
            }
        )


def summarise_agreement(table: pd.DataFrame) -> dict[str, float | int]:
    """`error` is the share of their exact effects by which the leaders' estimates were off."""
    leaders = table[~table["spot_check"]]
    error = (leaders["estimate"] - leaders["effect"]).abs().sum() / max(leaders["effect"].abs().sum(), 1e-12)
    return {"n_verified": len(table), "n_spot_checks": int(table["spot_check"].sum()), "error": float(error)}
