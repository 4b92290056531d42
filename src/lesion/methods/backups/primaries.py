"""Propose primaries when the user names none."""

import numpy as np
import pandas as pd

from lesion.engine.measure import gradients
from lesion.errors import LesionError
from lesion.methods.backups.case import Case
from lesion.methods.common.dataset import check_finite
from lesion.stats.bootstrap import Bootstrap
from lesion.units import Target

_MOST = 3
_SHARE_OF_FIRST = 0.1
_LISTED = 2048


def propose_primaries(case: Case) -> tuple[list[Target], pd.DataFrame]:
    """The units that write the answer most, and the leaders' direct effects (negative if they write it).

    The direct effect is used because backups mask the total effect: that is what makes them backups.
    """
    chosen, table = writers(case, "Proposing primaries")
    if not chosen or len(case.candidates) < 2:
        raise LesionError(
            f"No {case.noun} writes the answer directly, so none can be proposed. Name them with --primary."
        )
    return chosen[: len(case.candidates) - 1], table


def writers(case: Case, stage: str) -> tuple[list[Target], pd.DataFrame]:
    """The same among the candidates, with the case's primaries gone. The list may be empty."""
    base, shown = case.without(case.primary), case.progress.at(stage)
    effects = gradients.estimate_slopes(
        case.runner, case.searched, case.ablations, base=base, direct=True, progress=shown
    )[case.is_candidate]
    check_finite(effects)
    order = np.argsort(effects.mean(1), kind="stable")[:_LISTED]
    mean, low, high = Bootstrap([e.original for e in case.searched], case.seed).summarise(effects[order])
    units = [case.candidates[index] for index in order]
    leaders = zip(units[:_MOST], mean, strict=False)
    chosen = [unit for unit, effect in leaders if effect < 0 and effect <= _SHARE_OF_FIRST * mean[0]]
    names = [str(unit) for unit in units]
    return chosen, pd.DataFrame({"unit": names, "effect": mean, "effect_low": low, "effect_high": high})
