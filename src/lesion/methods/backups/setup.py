"""What the search and every check share."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import compress

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Example, Metric
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits, Replacement
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure import activity, sweep
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import NOUNS, Kind, Target, apart_from

_RANDOM_SETS = 40
_MOST_WRITERS, _SHARE_OF_FIRST, _LISTED = 3, 0.1, 2048


class Setup:
    """The primaries, the kind of candidate, and the prompts to search on and to check on."""

    def __init__(
        self,
        runner: Runner,
        searched: Sequence[Example],
        held_out: Sequence[Example],
        primary: list[Target],
        kind: Kind,
        replacement: Replacement,
        seed: int,
        progress: Progress = SILENT,
    ) -> None:
        self.runner, self.kind, self.noun, self.seed, self.progress = (
            runner,
            kind,
            NOUNS[kind],
            seed,
            progress,
        )
        self.metric, self.answer_metric = searched[0].metric, searched[0].answer_metric
        reach = [*primary, *(Target(*point) for point in runner.model.points(kind))]
        self.searched = Evaluator(runner, searched, replacement, seed, reach)
        self.held_out = Evaluator(runner, held_out, replacement, seed)
        self.has_held_out = len(held_out) > 1
        self.checked = self.held_out if self.has_held_out else self.searched
        """Without enough held-out prompts for an interval, the searched ones take their place."""
        self._set_primary(primary)

    def with_primary(self, primary: list[Target]) -> "Setup":
        """It shares what has been measured. Any new primaries must be of the candidates' kind."""
        other = copy(self)
        other._set_primary(primary)
        return other

    def _set_primary(self, primary: list[Target]) -> None:
        self.primary, self.base = primary, self.without(primary)
        units = live = self.runner.model.units(self.kind)
        if self.kind is Kind.FEATURES:  # Most never fire, and would make the controls too easy.
            states = list({INTACT, self.base})
            live = list(compress(units, activity.live_features(self.runner, self.searched.examples, states)))
        self.candidates = apart_from(primary, live)
        """Every live unit of the kind, except the primaries and what holds one or lies inside one."""
        chosen = set(self.candidates)
        self.is_candidate = np.array([unit in chosen for unit in units])

    def controls(self, units: Sequence[Target], count: int = _RANDOM_SETS) -> Controls:
        return Controls(units, {self.kind: self.candidates}, count, self.seed)

    def without(self, units: Sequence[Target]) -> Edits:
        return self.searched.without(units)

    def measure(self, edit_sets: Sequence[Edits], doing: str) -> sweep.Swept:
        """[edit sets, checked prompts]."""
        return self.checked.measure(edit_sets, self.progress.at(doing))

    def quantities(self, values: sweep.Swept) -> dict[str, Floats]:
        """By their columns' names. Without answers there is none to be the top choice."""
        top = {} if self.answer_metric is Metric.KL else {"top_choice": values.top_choice}
        return {"metric": values.metric, "accuracy": values.correct} | top

    def writers(self, doing: str) -> tuple[list[Target], pd.DataFrame]:
        """The candidates that write the answer most once the primaries are gone, if any do.

        The table has the leaders' direct effects, negative if they write it. The total effect would not do,
        because backups mask it: that is what makes them backups.
        """
        effects = self.searched.slopes(self.kind, self.base, direct=True, progress=self.progress.at(doing))
        effects = effects[self.is_candidate]
        order = np.argsort(effects.mean(1), kind="stable")[:_LISTED]
        mean, low, high = self.searched.bootstrap.summarise(effects[order])
        units = [self.candidates[index] for index in order]
        leaders = zip(units[:_MOST_WRITERS], mean, strict=False)
        chosen = [unit for unit, effect in leaders if effect < 0 and effect <= _SHARE_OF_FIRST * mean[0]]
        names = [str(unit) for unit in units]
        return chosen, pd.DataFrame({"unit": names, "effect": mean, "effect_low": low, "effect_high": high})

    def interactions(self, sets: Sequence[Sequence[Target]], together: Floats) -> Floats:
        """[sets, held-out prompts] the damage beyond what each set and the primaries do independently.

        `together` is the metric without both, in the same shape. To act independently is to make changes to
        the logits that add up. Changes in a log-probability or a KL need not, since those are curved.
        """
        runner, base, others = self.runner, self.base, list(map(self.without, sets))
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
