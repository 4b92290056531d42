"""A paper's figures, and whether a run bears them out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np
import pandas as pd

from lesion.stats.moments import Moments

REPRODUCED, FAILED, NOT_RUN = "reproduced", "not reproduced", "not run at this scale"


@dataclass(frozen=True)
class Claim:
    key: str
    """The quantity that tests it."""
    text: str
    reported: float
    """NaN for a check of our own."""
    accepted: tuple[float, float]
    """The range in which a measurement reproduces it. It is set before any run."""
    flags: str = ""
    """What the command needs besides its name to measure it."""


def near(key: str, text: str, reported: float, tolerance: float | None = None, flags: str = "") -> Claim:
    """By default within a quarter of the figure, or 0.05 if that is more."""
    tolerance = tolerance or max(0.25 * abs(reported), 0.05)
    return Claim(key, text, reported, (round(reported - tolerance, 6), round(reported + tolerance, 6)), flags)


def above(key: str, text: str, least: float, flags: str = "", *, ours: bool = False) -> Claim:
    return Claim(key, text, math.nan if ours else least, (least, math.inf), flags)


class Log:
    """Every value that a run measures. A quantity may be measured once for each of several seeds."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, int, float, float, float]] = []
        self.warnings: list[str] = []

    def add(
        self,
        key: str,
        seed: int,
        value: SupportsFloat,
        low: SupportsFloat = math.nan,
        high: SupportsFloat = math.nan,
    ) -> None:
        self._rows.append((key, seed, float(value), float(low), float(high)))

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows, columns=["quantity", "seed", "value", "low", "high"])

    def estimate(self, key: str) -> tuple[float, float, float] | None:
        """The value and its own interval, or the mean over seeds and Student's."""
        found = [row[2:] for row in self._rows if row[0] == key]
        if len(found) < 2:
            return found[0] if found else None
        moments = Moments(1).add(np.array([[value for value, _, _ in found]]))
        mean, margin = float(moments.mean[0]), float(moments.margin()[0])
        return mean, mean - margin, mean + margin


def judge(name: str, claims: Sequence[Claim], log: Log) -> pd.DataFrame:
    rows = []
    for claim in claims:
        found, (least, most) = log.estimate(claim.key), claim.accepted
        status = NOT_RUN if found is None else REPRODUCED if least <= found[0] <= most else FAILED
        command = f"lesion reproduce {name} {claim.flags}".strip() if found is None else ""
        rows.append(
            (claim.text, claim.reported, *(found or [math.nan] * 3), status, least, most, command, claim.key)
        )
    columns = ["claim", "reported", "measured", "low", "high", "status"]
    table = pd.DataFrame(rows, columns=[*columns, "accept_low", "accept_high", "command", "quantity"])
    return table.astype(dict.fromkeys(("reported", "accept_low", "accept_high"), float))
