"""What a sweep is asked for, and how its pieces add up."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lesion.engine.edits import INTACT, Edits


@dataclass(frozen=True)
class Trial:
    """Run the model under `base` and `edits` together, and compare it with `base` alone."""

    edits: Edits
    base: Edits = INTACT

    @property
    def all_edits(self) -> Edits:
        return self.base | self.edits


@dataclass(frozen=True)
class Item:
    """One trial on one block of examples. Items can be run in any order, or by different processes."""

    trial: int
    examples: tuple[int, ...]


@dataclass(frozen=True)
class Measurements:
    """Per-example values: [trials, examples] for a sweep, [examples] for an item."""

    energy: NDArray[np.float64]
    """Variance of the change in logits from the base, under the intact next-token distribution."""
    metric: NDArray[np.float64]
    """The metric under all the trial's edits."""
    correct: NDArray[np.float64]
    """1 where the answer wins under all the trial's edits, else 0."""


def merge(outcomes: Iterable[tuple[Item, Measurements]], n_trials: int, n_examples: int) -> Measurements:
    """Put items' values in their places. What no item covers is NaN."""
    merged = np.full((3, n_trials, n_examples), np.nan)
    for item, values in outcomes:
        merged[:, item.trial, list(item.examples)] = values.energy, values.metric, values.correct
    return Measurements(*merged)
