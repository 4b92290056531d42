"""The random sets that every causal check compares with."""

import numpy as np

from lesion.methods.backups.case import Case
from lesion.stats.bootstrap import DRAWS, Floats
from lesion.stats.controls import matched_units
from lesion.stats.seeds import stream
from lesion.targets import Target

_SETS = 40


class Controls:
    """Sets of other candidates, matched to `units` by size and layer."""

    def __init__(self, case: Case, units: list[Target], count: int = _SETS) -> None:
        chosen, self._seed = set(units), case.seed
        pool = [unit for unit in case.candidates if unit not in chosen]
        drawn = [matched_units(units, pool, stream(case.seed, "controls", draw)) for draw in range(count)]
        self.sets = [own for own, _ in drawn]
        self.mismatched = drawn[0][1]
        """How many of a set's units come from another layer."""

    def pooled(self, draws: Floats) -> Floats:
        """[sets, DRAWS] → [DRAWS]. The sets are a sample too, so they are resampled with the prompts."""
        mixture = stream(self._seed, "control weights").dirichlet(np.ones(len(draws)), size=DRAWS).T
        pooled: Floats = (draws * mixture).sum(0)
        return pooled
