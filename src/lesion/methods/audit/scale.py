"""Prompts on which effects are read as shares of the behaviour, a few at first and more while in doubt."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress

import numpy as np
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits
from lesion.methods.audit.options import Band
from lesion.methods.audit.verdicts import FEWEST, INCONCLUSIVE, verdict_of
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import SILENT, Progress
from lesion.stats import sequential
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.estimate import Estimate, matched_shares, ratios
from lesion.stats.outliers import far_out

FEW = 12
"""The prompts of a first look."""


def in_blocks(examples: Sequence[Example]) -> list[Sequence[Example]]:
    """Each block doubles the number so far. A short remainder joins the last."""
    starts, end = [0], FEW
    while end + FEW // 2 <= len(examples):
        starts, end = [*starts, end], 2 * end
    return [examples[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


class ScaledPrompts:
    """Intact is 1, and `floor` is 0."""

    def __init__(
        self, blocks: Sequence[Evaluator], floor: Edits, fewest: int = FEWEST, rows: Collection[int] = ()
    ) -> None:
        """`rows` picks among the blocks' prompts. Fewer than `fewest` distinct prompts get no interval."""
        self._blocks, self._floor, self._fewest, self._rows = blocks, floor, fewest, rows
        self._every = [example for block in blocks for example in block.examples]

    def only(self, rows: Collection[int]) -> "ScaledPrompts":
        return ScaledPrompts(self._blocks, self._floor, self._fewest, rows)

    @cached_property
    def _chosen(self) -> NDArray[np.bool_]:
        """All but the odd ones. Only the two ends of the scale decide that, so it favours no circuit."""
        if self._rows or len(self._every) <= FEWEST:
            return np.array([not self._rows or example.row in self._rows for example in self._every])
        intact, floor = self._measure([INTACT, self._floor], SILENT)[0]
        spread = float(np.abs(intact - floor).mean()) / 4
        return ~(far_out(intact - floor, spread) | far_out(floor, spread))

    @cached_property
    def examples(self) -> list[Example]:
        return list(compress(self._every, self._chosen))

    @property
    def odd(self) -> list[Example]:
        """Those left out, since one of them could outweigh all the rest."""
        return list(compress(self._every, ~self._chosen))

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap([example.original for example in self.examples], self._blocks[0].seed, self._fewest)

    def first(self, n: int) -> "ScaledPrompts":
        """The first look with this many prompts that shows the behaviour, or else all the prompts."""
        return next((look for look in self._early if len(look._every) >= n and look.has_scale), self)

    @cached_property
    def _early(self) -> list["ScaledPrompts"]:
        looks = [
            ScaledPrompts(self._blocks[:n], self._floor, self._fewest) for n in range(1, len(self._blocks))
        ]
        spaced = looks[:1]
        for look in looks[1:]:
            spaced += [look] * (len(look._every) >= 1.5 * len(spaced[-1]._every))
        return spaced

    def looks(self) -> Iterator["ScaledPrompts"]:
        """Ever more of the prompts, and at last all."""
        yield from (look for look in self._early if look.has_scale and not look.bootstrap.too_few)
        yield self

    def decisive(self, look: "ScaledPrompts", estimate: Estimate) -> Estimate:
        """With the interval by which to judge an estimate from one of the looks."""
        return estimate if look is self else sequential.early(estimate, look.bootstrap)

    def settle(self, measure: Callable[["ScaledPrompts"], Estimate], band: Band) -> "ScaledPrompts":
        """The first look on which a measure is clearly inside the band or outside it, or else the last."""
        for look in self.looks():
            if look is self or verdict_of(self.decisive(look, measure(look)), band) != INCONCLUSIVE:
                break
        return look

    def _measure(self, edit_sets: Sequence[Edits], progress: Progress) -> Floats:
        blocks, ends = self._blocks, accumulate(len(block.examples) for block in self._blocks)
        labelled = (progress.at(f"{progress.label}, to prompt {end}") for end in ends)
        found = (block.measure(edit_sets, own) for block, own in zip(blocks, labelled, strict=True))
        return np.concatenate([(x.metric, x.correct, x.top_choice) for x in found], axis=-1)

    def values(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[3, edit sets, prompts] the metric, whether the answer wins, and whether it is the top choice."""
        return self._measure(edit_sets, progress)[..., self._chosen]

    def above_floor(self, metric: Floats) -> Floats:
        """[..., prompts] in the metric's units, signed so that more is more of the behaviour."""
        above: Floats = self.examples[0].metric.better * (metric - self.values([self._floor])[0, 0])
        return above

    def left(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[edit sets, prompts] how far above the floor each leaves the metric."""
        return self.above_floor(self.values(edit_sets, progress)[0])

    def share_left(self, edits: Edits) -> float:
        return float(self.left([edits]).mean()) / self.whole.value

    def harms(self, pairs: Sequence[tuple[Edits, Edits]], progress: Progress = SILENT) -> Floats:
        """[pairs, prompts] what is lost on going from a pair's first edits to its second."""
        left = self.left([edits for pair in pairs for edits in pair], progress)
        return left[::2] - left[1::2]

    @cached_property
    def whole(self) -> Estimate:
        """The intact model's height above the floor. It has an interval however few the prompts are."""
        plain = Bootstrap([example.original for example in self.examples], self._blocks[0].seed)
        return beside_controls(self.left([INTACT]), plain, None)[0]

    @property
    def has_scale(self) -> bool:
        return self.whole.low > 1e-4

    def shares(self, values: Floats) -> list[Estimate]:
        """[effects, prompts] in the metric's units → each as a share of the behaviour."""
        return ratios(values, self.left([INTACT])[0], self.bootstrap)

    def matches(self, edit_sets: Sequence[Edits]) -> list[Estimate]:
        """How much of the distance from the floor to the intact model each closes, prompt by prompt."""
        left = self.left([INTACT, *edit_sets])
        return matched_shares(left[1:], left[0], self.bootstrap)
