"""What the search and every check share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example, Metric
from lesion.engine.forward import mask
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Replacement, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import activity, sweep
from lesion.methods.backups.additive import additive_metric
from lesion.methods.common import accuracy
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import check_finite
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.units import NOUNS, Kind, Target

_RANDOM_SETS = 40


@dataclass(frozen=True)
class Case:
    runner: Runner
    searched: Sequence[Example]
    held_out: Sequence[Example]
    primary: list[Target]
    kind: Kind
    """Of the candidates."""
    replacement: Replacement
    seed: int
    progress: Progress = SILENT

    @property
    def noun(self) -> str:
        return NOUNS[self.kind]

    @property
    def metric(self) -> Metric:
        return self.searched[0].metric

    @property
    def answer_metric(self) -> Metric:
        return self.searched[0].answer_metric

    @property
    def ablations(self) -> mask.Ablations:
        return mask.every(self.runner.model, self.kind, self.replacement)

    @cached_property
    def candidates(self) -> list[Target]:
        """Every unit of the kind, except the primaries and what holds one or lies inside one.

        Features must fire on the searched prompts. Most never do, and would make the controls too easy.
        """
        primary, units = set(self.primary), self.runner.model.units(self.kind)
        if self.kind is Kind.FEATURES:
            live = activity.live_features(
                self.runner, self.searched, list({INTACT, self.without(self.primary)})
            )
            units = list(compress(units, live))
        shared = {unit.layer for unit in primary if {unit.kind, self.kind} == {Kind.MLP_OUT, Kind.NEURONS}}
        return [u for u in units if u not in primary and u.layer not in shared]

    @property
    def is_candidate(self) -> NDArray[np.bool_]:
        """[all units of the kind]."""
        candidates = set(self.candidates)
        return np.array([unit in candidates for unit in self.runner.model.units(self.kind)])

    @property
    def bootstrap(self) -> Bootstrap:
        """Over the held-out prompts."""
        return Bootstrap([example.original for example in self.held_out], self.seed)

    def controls(self, units: Sequence[Target], count: int = _RANDOM_SETS) -> Controls:
        return Controls(units, {self.kind: self.candidates}, count, self.seed)

    def without(self, units: Sequence[Target]) -> Edits:
        return ablate(units, self.replacement)

    def measure(self, edit_sets: Sequence[Edits], stage: str) -> sweep.Swept:
        """[edit sets, held-out prompts]."""
        trials = [Intervention(edits) for edits in edit_sets]
        values = sweep.measure(self.runner, self.held_out, trials, self.progress.at(stage))
        check_finite(values.metric)
        return values

    def shares(self, values: sweep.Swept) -> dict[str, Floats]:
        return accuracy.shares(self.answer_metric, values.correct, values.top_choice)

    def interactions(self, sets: Sequence[Sequence[Target]], together: Floats) -> Floats:
        """[sets, held-out prompts] the damage beyond what each set and the primaries do independently.

        `together` is the metric without both, in the same shape.
        """
        base, stage = self.without(self.primary), self.progress.at("Adding up the separate effects")
        apart = additive_metric(self.runner, self.held_out, base, list(map(self.without, sets)), stage)
        check_finite(apart)
        return self.metric.better * (apart - together)
