"""Propose primaries when the user names none."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.data.examples import Example
from lesion.engine import gradients
from lesion.engine.edits import Replacement
from lesion.engine.runner import Runner
from lesion.errors import LesionError
from lesion.methods.study import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import Bootstrap
from lesion.units import Head

_MOST = 3
_SHARE_OF_FIRST = 0.1


def propose_primaries(
    runner: Runner, examples: Sequence[Example], replacement: Replacement, seed: int, progress: Progress
) -> tuple[list[Head], pd.DataFrame]:
    """The heads that write the answer most, and every head's direct effect (negative if it writes it).

    The direct effect is used because backups mask the total effect: that is what makes them backups.
    """
    heads = runner.model.heads
    effects = gradients.direct_effects(runner, examples, replacement, progress.at("Proposing primaries"))
    check_finite(effects)
    mean, low, high = Bootstrap([e.row for e in examples], seed).summarise(effects.reshape(len(heads), -1))
    order = np.argsort(mean, kind="stable")
    if not mean[order[0]] < 0 or len(heads) < 2:
        raise LesionError(
            "No head writes the answer directly, so none can be proposed. Name them with --primary."
        )
    chosen = [
        heads[i] for i in order[: min(_MOST, len(heads) - 1)] if mean[i] <= _SHARE_OF_FIRST * mean[order[0]]
    ]
    table = pd.DataFrame(
        {"unit": [str(head) for head in heads], "effect": mean, "effect_low": low, "effect_high": high}
    )
    return chosen, table.iloc[order].reset_index(drop=True)
