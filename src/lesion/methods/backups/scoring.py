"""From per-prompt energies to a ranking and a list of backups. Nothing here knows a unit's layer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.outliers import outlier_level

FLOOR_SHARE = 0.005
# Energies below this are the rounding of float32 logits.
ROUNDING = 1e-9
# Fewer candidates than this say nothing about what is ordinary.
_CROWD = 8
# Only this many leaders get intervals. Those of every neuron would take gigabytes.
_WITH_INTERVALS = 2048


@dataclass(frozen=True)
class Gains:
    """How many times more each candidate matters once the primaries are gone.

    The gain is the geometric mean over prompts of `(conditional + floor) / (single + floor)`. A ratio
    finds heads that wake up, where a difference favours heads that were large anyway. The floor keeps
    out heads that go from nothing to almost nothing. The geometric mean keeps a few prompts with huge
    energies from deciding.
    """

    logs: Floats
    """[candidates, prompts] log gains."""
    floor: float
    typical: float
    """The median candidate's gain with no floor. A smaller residual makes norms amplify all heads."""
    threshold: float
    bound: Floats
    """[candidates] lower bounds on the gain that hold together with 95% confidence."""
    ordinary: float
    """The largest gain to expect from the scatter among candidates. Removing anything disturbs all heads."""
    clears: NDArray[np.bool_]
    """[candidates] whether the bound beats the threshold, the gain is not ordinary, and the energy grew."""

    @property
    def order(self) -> NDArray[np.intp]:
        """Candidates, best first."""
        return np.argsort(-self.logs.mean(1), kind="stable")


def score_gains(
    single: Floats,
    conditional: Floats,
    primary_energy: float,
    min_gain: float,
    bootstrap: Bootstrap,
    floor_share: float = FLOOR_SHARE,
) -> Gains:
    """`single` and `conditional` are [candidates, prompts]."""
    # A perfect backup hides the primaries' own energy, and then sets the scale in its place.
    scale = max(primary_energy, float((conditional - 2 * single).mean(1).max()))
    floor = max(floor_share * scale, ROUNDING)
    logs = np.log((conditional + floor) / (single + floor))
    typical, ordinary = 1.0, 0.0
    if len(logs) >= _CROWD:
        typical = float(np.exp(np.median(np.log((conditional + ROUNDING) / (single + ROUNDING)).mean(1))))
        ordinary = outlier_level(logs.mean(1))
    threshold = min_gain * max(typical, 1.0)
    bound, top = np.full(len(logs), np.nan), np.argsort(-logs.mean(1), kind="stable")[:_WITH_INTERVALS]
    bound[top] = np.exp(bootstrap.lower_bound(logs[top].mean(1), bootstrap.means(logs[top]), len(logs)))
    clears = (bound > threshold) & (logs.mean(1) > ordinary) & ((conditional - single).mean(1) > 0)
    return Gains(logs, floor, typical, threshold, bound, float(np.exp(ordinary)), clears)


def score_columns(single: Floats, conditional: Floats, gains: Gains, bootstrap: Bootstrap) -> pd.DataFrame:
    """Each candidate's scores, with 95% intervals in `NAME_low` and `NAME_high`."""

    def scores(alone: Floats, after: Floats, logs: Floats) -> dict[str, Floats]:
        return {
            "single": alone,
            "conditional": after,
            "growth": after - alone,
            "ratio": after / alone,
            "gain": np.exp(logs),
        }

    per_prompt = np.stack([single, conditional, gains.logs])
    # A head with no effect at all has no finite ratio.
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = scores(*per_prompt.mean(-1))
        top = gains.order[:_WITH_INTERVALS]
        for name, draws in scores(*bootstrap.means(per_prompt[:, top])).items():
            ends = np.full((2, len(single)), np.nan)
            ends[:, top] = bootstrap.interval(draws)
            columns[f"{name}_low"], columns[f"{name}_high"] = ends
    return pd.DataFrame(columns | {"gain_bound": gains.bound})
