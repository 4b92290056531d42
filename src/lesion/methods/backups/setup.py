"""What the search and every check share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example, Metric
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits, Replacement
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure import activity, sweep
from lesion.methods.common import accuracy
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import NOUNS, Kind, Target, apart_from

_RANDOM_SETS = 40


@dataclass(frozen=True)
class Setup:
    """The primaries, the kind of candidate, and the prompts to search on and to check on."""

    searched: Evaluator
    held_out: Evaluator
    primary: list[Target]
    kind: Kind
    progress: Progress = SILENT

    @classmethod
    def of(
        cls,
        runner: Runner,
        searched: Sequence[Example],
        held_out: Sequence[Example],
        primary: list[Target],
        kind: Kind,
        replacement: Replacement,
        seed: int,
        progress: Progress = SILENT,
    ) -> "Setup":
        reach = [*primary, *(Target(*point) for point in runner.model.points(kind))]
        searching = Evaluator(runner, searched, replacement, seed, reach)
        return cls(searching, Evaluator(runner, held_out, replacement, seed), primary, kind, progress)

    @property
    def runner(self) -> Runner:
        return self.searched.runner

    @property
    def seed(self) -> int:
        return self.searched.seed

    @property
    def noun(self) -> str:
        return NOUNS[self.kind]

    @property
    def metric(self) -> Metric:
        return self.searched.examples[0].metric

    @property
    def answer_metric(self) -> Metric:
        return self.searched.examples[0].answer_metric

    @property
    def has_held_out(self) -> bool:
        """Whether there are enough held-out prompts for an interval."""
        return len(self.held_out.examples) > 1

    def checkable(self) -> "Setup":
        """Without held-out prompts, the searched ones take their place."""
        return self if self.has_held_out else replace(self, held_out=self.searched)

    @cached_property
    def candidates(self) -> list[Target]:
        """Every unit of the kind, except the primaries and what holds one or lies inside one.

        Features must fire on the searched prompts. Most never do, and would make the controls too easy.
        """
        units = self.runner.model.units(self.kind)
        if self.kind is Kind.FEATURES:
            states = list({INTACT, self.without(self.primary)})
            units = list(compress(units, activity.live_features(self.runner, self.searched.examples, states)))
        return apart_from(self.primary, units)

    @property
    def is_candidate(self) -> NDArray[np.bool_]:
        """[all units of the kind]."""
        candidates = set(self.candidates)
        return np.array([unit in candidates for unit in self.runner.model.units(self.kind)])

    def controls(self, units: Sequence[Target], count: int = _RANDOM_SETS) -> Controls:
        return Controls(units, {self.kind: self.candidates}, count, self.seed)

    def without(self, units: Sequence[Target]) -> Edits:
        return self.searched.without(units)

    def measure(self, edit_sets: Sequence[Edits], doing: str) -> sweep.Swept:
        """[edit sets, held-out prompts]."""
        return self.held_out.measure(edit_sets, self.progress.at(doing))

    def shares(self, values: sweep.Swept) -> dict[str, Floats]:
        return accuracy.shares(self.answer_metric, values.correct, values.top_choice)

    def interactions(self, sets: Sequence[Sequence[Target]], together: Floats) -> Floats:
        """[sets, held-out prompts] the damage beyond what each set and the primaries do independently.

        `together` is the metric without both, in the same shape. To act independently is to make changes to
        the logits that add up. Changes in a log-probability or a KL need not, since those are curved.
        """
        runner, base, others = self.runner, self.without(self.primary), list(map(self.without, sets))
        apart, needs = np.zeros_like(together), Needs([base, *others])
        batches = Batches(runner, self.held_out.examples, kept=needs.points(runner.model.n_layers))

        def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
            passes = Passes(runner, batches.of(indices), needs)
            change = passes.logits(base) - passes.clean
            for step in steps:
                yield (passes.readout.value(passes.logits(others[step]) + change).cpu().numpy(),)

        progress = self.progress.at("Adding up the separate effects")
        for piece in loop.by_step(batches, ("additive", base, others), len(others), work, progress):
            (apart[piece.step, piece.indices],) = piece.values
        check_finite(apart)
        return self.metric.better * (apart - together)
