"""What a knock-out costs on ordinary text."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from lesion.data.examples import Example, Tokens
from lesion.engine.edits import INTACT, Replacement, Zero, ablate
from lesion.engine.likelihood import losses
from lesion.engine.replacements import mean_outputs
from lesion.engine.sampling import own_text
from lesion.methods.backups.case import Case
from lesion.methods.backups.controls import Controls
from lesion.methods.study import check_finite
from lesion.stats.bootstrap import Bootstrap
from lesion.targets import Target

LENGTH, WINDOWS = 64, 8
_RANDOM_SETS = 6


class Collateral:
    def __init__(self, case: Case, windows: Sequence[Tokens] | None) -> None:
        """Without windows, the model writes some when they are first needed."""
        self._case, self._given = case, windows
        self.source = "sampled" if windows is None else "given"

    @cached_property
    def _windows(self) -> Sequence[Tokens]:
        case = self._case
        length = min(LENGTH, case.runner.model.max_tokens or LENGTH)
        stage = case.progress.at("Sampling ordinary text from the model")
        return self._given or own_text(case.runner, length, WINDOWS, case.seed, stage)

    def table(self, removed: Mapping[str, list[Target]], controls: Controls | None) -> pd.DataFrame:
        """The rise in loss, in nats a token, for each set and for the primaries with random sets."""
        case = self._case
        random = [case.primary + units for units in controls.sets[:_RANDOM_SETS]] if controls else []
        sets = [*removed.values(), *random]
        replacement = self._replacement(sets)
        edit_sets = [INTACT, *(ablate(units, replacement) for units in sets)]
        values = losses(case.runner, self._windows, edit_sets, case.progress.at("Checking on ordinary text"))
        check_finite(values)
        rises, n = values[1:] - values[0], len(removed)
        bootstrap = Bootstrap(range(len(self._windows)), case.seed)
        names, means, draws = list(removed), rises.mean(1), bootstrap.means(rises)
        if controls:
            names.append("primary+random")
            means, draws = (
                np.append(means[:n], means[n:].mean()),
                np.vstack([draws[:n], controls.pooled(draws[n:])]),
            )
        low, high = bootstrap.interval(draws)
        columns = {"loss": values[0].mean() + means, "rise": means, "rise_low": low, "rise_high": high}
        return pd.DataFrame({"removed": names} | columns)

    def _replacement(self, sets: list[list[Target]]) -> Replacement:
        if self._case.replacement == Zero():
            return Zero()
        # The prompts' means and counterfactuals say nothing about other text.
        examples = [Example(row, window) for row, window in enumerate(self._windows)]
        return mean_outputs(self._case.runner, examples, {u.point for own in sets for u in own}, n_slots=2)
