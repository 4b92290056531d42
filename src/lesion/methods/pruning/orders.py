"""The order in which each method removes heads."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lesion.data.corpus.windows import to_predict
from lesion.data.tokens.examples import Example, Reading, Tokens
from lesion.engine.forward.edits import Intervention
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import gradients, sweep
from lesion.methods.common.dataset import check_finite
from lesion.methods.pruning import projections
from lesion.methods.pruning.compensation import Compensation
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.units import Kind, Target

# A step removes at most this share of all heads, and screens on this many tokens.
_STEP = 1 / 18
_STEP_TOKENS = 1536
# The screen can mistake a vital head for an idle one. So this many times the heads that a step needs
# are measured exactly, on this share of its windows. A refit leaves so little that the screen errs less.
_SHORTLIST = {"none": 3, "mean": 3, "refit": 1.5}
_VERIFIED_SHARE = 1 / 4
# Each intervention holds a square matrix as wide as the layer.
_VERIFIED_AT_ONCE = 24
_RANDOM_DRAWS = 3


@dataclass(frozen=True)
class Quota:
    """How many heads go: in all, and at most from each pool of `pool` neighbours in a layer."""

    total: int
    pool: int
    each: int

    def take(self, ranked: Iterable[Target], removed: Iterable[Target] = ()) -> Iterator[Target]:
        """In order, those that can go after `removed`."""
        gone = Counter(map(self._pool_of, removed))
        for head in ranked:
            gone[pool := self._pool_of(head)] += 1
            if gone[pool] <= self.each:
                yield head

    def _pool_of(self, head: Target) -> tuple[int, int]:
        return head.layer, (head.index or 0) // self.pool


class Orders:
    def __init__(
        self, runner: Runner, windows: Sequence[Tokens], compensation: Compensation, quota: Quota, seed: int
    ) -> None:
        self._runner, self._compensation, self._quota, self._seed = runner, compensation, quota, seed
        self._windows = [windows[i] for i in stream(seed, "calibration").permutation(len(windows))]
        self._batch = min(len(windows), math.ceil(_STEP_TOKENS / len(windows[0])))
        self._heads = runner.model.units(Kind.HEADS)

    def sequential(self, progress: Progress) -> dict[Target, tuple[int, float]]:
        """Remove the heads of least conditional energy, a few at a time. Each step reads other windows.

        Gives each head its step, and the exact energy of removing it after the heads of earlier steps.
        """
        removals: dict[Target, tuple[int, float]] = {}
        count, factor = self._quota.total, _SHORTLIST[self._compensation.name]
        steps = math.ceil(count / max(1, round(_STEP * len(self._heads))))
        for step in progress.track(range(steps), steps):
            removed, wanted = list(removals), count * (step + 1) // steps - len(removals)
            ranked = self._ranked(self._screen(removed, step) if step else self._one_shot)
            left = self._quota.take((head for head in ranked if head not in removals), removed)
            shortlist = list(left)[: math.ceil(factor * wanted)]
            energies = dict(zip(shortlist, self._verify(shortlist, removed, step), strict=True))
            for head in sorted(shortlist, key=energies.__getitem__)[:wanted]:
                removals[head] = step + 1, energies[head]
        return removals

    def baselines(self) -> dict[str, list[Target]]:
        """The heads that go, by scores of the dense model. Those that use text allow for compensation."""
        model, compensation = self._runner.model, self._compensation
        magnitude, wanda = [], []
        for layer in model.attention_layers:
            weight = projections.weight(model, layer)
            magnitude.append(np.linalg.norm(weight.reshape(model.n_heads, -1), axis=1))
            wanda.append(
                (np.abs(weight).sum(1) * compensation.losses(layer)).reshape(model.n_heads, -1).sum(1)
            )
        text = to_predict(self._windows[: self._batch])
        slopes = gradients.estimate_slopes(self._runner, text, compensation.ablations(()))
        scores = {
            "one-shot": self._one_shot,
            "taylor": np.abs(slopes).mean(1),
            "wanda": np.concatenate(wanda),
            "magnitude": np.concatenate(magnitude),
        }
        return {name: self._lowest(by_head) for name, by_head in scores.items()}

    def random(self) -> list[list[Target]]:
        """The control: several draws of as many heads."""
        draws = stream(self._seed, "random order").random((_RANDOM_DRAWS, len(self._heads)))
        return list(map(self._lowest, draws))

    def _lowest(self, scores: Floats) -> list[Target]:
        return list(self._quota.take(self._ranked(scores)))[: self._quota.total]

    def _ranked(self, scores: Floats) -> list[Target]:
        return [self._heads[i] for i in np.argsort(scores, kind="stable")]

    def _examples(self, step: int) -> list[Example]:
        rows = range(step * self._batch, (step + 1) * self._batch)
        return [Example(r, self._windows[r % len(self._windows)], reading=Reading("all")) for r in rows]

    def _verify(self, heads: list[Target], removed: list[Target], step: int) -> Iterator[float]:
        examples = self._examples(step)[: math.ceil(_VERIFIED_SHARE * self._batch)]
        state = self._compensation.edits(removed)
        for start in range(0, len(heads), _VERIFIED_AT_ONCE):
            some = heads[start : start + _VERIFIED_AT_ONCE]
            interventions = [Intervention(self._compensation.further(removed, head), state) for head in some]
            energies = sweep.measure(self._runner, examples, interventions).energy.mean(1)
            check_finite(energies)
            yield from energies.tolist()

    @cached_property
    def _one_shot(self) -> Floats:
        return self._screen([], 0)

    def _screen(self, removed: list[Target], step: int) -> Floats:
        """[heads] estimated energies, over all positions."""
        state, ablations = self._compensation.edits(removed), self._compensation.ablations(removed)
        found = gradients.estimate_energies(
            self._runner, self._examples(step), [state], ablations, draws=1, seed=self._seed
        )
        check_finite(found)
        energies: Floats = found[0].mean(1)
        return energies
