"""Propose primaries when the user names none."""

import numpy as np
import pandas as pd

from lesion.errors import LesionError
from lesion.methods.backups.setup import Setup
from lesion.units import Target

_MOST = 3
_SHARE_OF_FIRST = 0.1
_LISTED = 2048


def propose_primaries(setup: Setup) -> tuple[list[Target], pd.DataFrame]:
    """The units that write the answer most, and the leaders' direct effects (negative if they write it).

    The direct effect is used because backups mask the total effect: that is what makes them backups.
    """
    chosen, table = writers(setup, "Proposing primaries")
    if not chosen or len(setup.candidates) < 2:
        raise LesionError(
            f"No {setup.noun} writes the answer directly, so none can be proposed. Name them with --primary."
        )
    return chosen[: len(setup.candidates) - 1], table


def writers(setup: Setup, doing: str) -> tuple[list[Target], pd.DataFrame]:
    """The same among the candidates, with the primaries gone. The list may be empty."""
    base, progress = setup.without(setup.primary), setup.progress.at(doing)
    effects = setup.searched.slopes(setup.kind, base, direct=True, progress=progress)[setup.is_candidate]
    order = np.argsort(effects.mean(1), kind="stable")[:_LISTED]
    mean, low, high = setup.searched.bootstrap.summarise(effects[order])
    units = [setup.candidates[index] for index in order]
    leaders = zip(units[:_MOST], mean, strict=False)
    chosen = [unit for unit, effect in leaders if effect < 0 and effect <= _SHARE_OF_FIRST * mean[0]]
    names = [str(unit) for unit in units]
    return chosen, pd.DataFrame({"unit": names, "effect": mean, "effect_low": low, "effect_high": high})
