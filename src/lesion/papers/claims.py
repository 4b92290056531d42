"""What a paper claims, and what a run measures. `rule` compares the two."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat

import numpy as np
import pandas as pd

from lesion.stats.estimate import Estimate
from lesion.stats.moments import Moments


@dataclass(frozen=True)
class Claim:
    """Facts only. The margin is the same for all claims, and is in `rule`."""

    key: str
    """The quantity that tests it."""
    text: str
    baseline: float
    """The quantity without the claimed effect: 0 for a difference, 1 for a ratio, chance for a score, or the
    paper's figure before the intervention. For a claim that something stays, its value once that is lost."""
    sign: int
    """1 if the quantity is claimed to lie above the baseline, and -1 if below."""
    figure: float = math.nan
    """NaN for a claim in words."""
    up_to: float = math.nan
    """The upper end, if the figure is a range."""
    flags: str | None = ""
    """What the command needs besides its name to measure it. None if no command does."""
    exact: bool = False
    """The run computes the very quantity, on the same inputs, so it has no sampling error."""
    stand_in: str = ""
    """What this run uses in place of the paper's model, data or method, if anything."""


def figure(
    key: str,
    text: str,
    value: float,
    baseline: float,
    flags: str | None = "",
    *,
    up_to: float = math.nan,
    exact: bool = False,
) -> Claim:
    return Claim(key, text, baseline, 1 if value > baseline else -1, value, up_to, flags, exact)


def above(key: str, text: str, baseline: float, flags: str | None = "") -> Claim:
    return Claim(key, text, baseline, 1, flags=flags)


def below(key: str, text: str, baseline: float, flags: str | None = "", *, exact: bool = False) -> Claim:
    return Claim(key, text, baseline, -1, flags=flags, exact=exact)


def measured_on(stand_in: str, claims: Iterable[Claim]) -> list[Claim]:
    """An empty `stand_in` is the paper's own setting."""
    return [replace(claim, stand_in=stand_in) for claim in claims]


@dataclass(frozen=True)
class Log:
    """Every value that a run measures. A quantity may be measured once for each of several seeds."""

    seed: int = 0
    prefix: str = ""
    rows: list[tuple[str, int, float, float, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def under(self, name: str = "", *, seed: int | None = None) -> "Log":
        """Writes to the same log, with `name` in front of each quantity's, or for another seed."""
        return replace(self, seed=self.seed if seed is None else seed, prefix=name and f"{name} ")

    def add(
        self, key: str, value: SupportsFloat, low: SupportsFloat = math.nan, high: SupportsFloat = math.nan
    ) -> None:
        self.rows.append((self.prefix + key, self.seed, float(value), float(low), float(high)))

    def add_column(self, key: str, row: "Mapping[Any, Any] | pd.Series[Any]", column: str) -> None:
        """A value from a result's table or summary, with the interval that stands beside it."""
        self.add(key, row[column], row[f"{column}_low"], row[f"{column}_high"])

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=["quantity", "seed", "value", "low", "high"])

    def estimate(self, key: str) -> Estimate | None:
        """The value and interval as they were added, or the mean over seeds and Student's interval."""
        found = [Estimate(*row[2:]) for row in self.rows if row[0] == key]
        if len(found) < 2:
            return found[0] if found else None
        moments = Moments(1).add(np.array([[estimate.value for estimate in found]]))
        mean, margin = float(moments.mean[0]), float(moments.margin()[0])
        return Estimate(mean, mean - margin, mean + margin)
