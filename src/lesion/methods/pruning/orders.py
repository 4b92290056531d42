"""The order in which each method removes heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lesion.data.examples import Example, Reading, Tokens
from lesion.data.windows import to_predict
from lesion.engine import gradients, projections
from lesion.engine.runner import Runner
from lesion.methods.pruning.compensation import Compensation
from lesion.methods.study import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.targets import Kind, Target

# A step removes at most this share of all heads, and measures on this many tokens.
_STEP = 1 / 18
_STEP_TOKENS = 1536


@dataclass(frozen=True)
class Removal:
    head: Target
    step: int
    energy: float
    """The estimated energy of removing it, given the heads of earlier steps."""


class Orders:
    def __init__(
        self, runner: Runner, windows: Sequence[Tokens], compensation: Compensation, seed: int
    ) -> None:
        self._runner, self._compensation, self._seed = runner, compensation, seed
        self._windows = [windows[i] for i in stream(seed, "calibration").permutation(len(windows))]
        self._batch = min(len(windows), math.ceil(_STEP_TOKENS / len(windows[0])))
        self._heads = runner.model.units(Kind.HEADS)
        self._first: Floats | None = None

    def sequential(self, count: int, progress: Progress) -> list[Removal]:
        """Remove the heads of least conditional energy, a few at a time. Steps take turns with the text."""
        removals: list[Removal] = []
        steps = math.ceil(count / max(1, round(_STEP * len(self._heads))))
        for step in progress.track(range(steps), steps):
            removed = [removal.head for removal in removals]
            energies = self._energies(removed, step)
            left = [i for i in np.argsort(energies, kind="stable") if self._heads[i] not in removed]
            wanted = count * (step + 1) // steps - len(removed)
            removals += [Removal(self._heads[i], step + 1, float(energies[i])) for i in left[:wanted]]
        return removals

    def baselines(self) -> dict[str, list[Target]]:
        """Orders of all heads, from scores of the dense model. Those that use text allow for compensation."""
        model, compensation = self._runner.model, self._compensation
        magnitude, wanda = [], []
        for layer in range(model.n_layers):
            weight = projections.weight(model, layer)
            magnitude.append(np.linalg.norm(weight.reshape(model.n_heads, -1), axis=1))
            wanda.append(
                (np.abs(weight).sum(1) * compensation.losses(layer)).reshape(model.n_heads, -1).sum(1)
            )
        text = to_predict(self._windows[: self._batch])
        scores = {
            "one-shot": self._energies([], 0),
            "taylor": np.abs(gradients.estimate_slopes(self._runner, text, compensation.ablations(()))).mean(
                1
            ),
            "wanda": np.concatenate(wanda),
            "magnitude": np.concatenate(magnitude),
            "random": stream(self._seed, "random order").random(len(self._heads)),
        }
        return {
            name: [self._heads[i] for i in np.argsort(own, kind="stable")] for name, own in scores.items()
        }

    def _energies(self, removed: list[Target], step: int) -> Floats:
        """[heads] over all positions."""
        if not removed and self._first is not None:
            return self._first
        rows = range(step * self._batch, (step + 1) * self._batch)
        examples = [Example(r, self._windows[r % len(self._windows)], reading=Reading("all")) for r in rows]
        state, ablations = self._compensation.edits(removed), self._compensation.ablations(removed)
        found = gradients.estimate_energies(
            self._runner, examples, [state], ablations, draws=1, seed=self._seed
        )
        check_finite(found)
        energies: Floats = found[0].mean(1)
        self._first = energies if self._first is None else self._first
        return energies
