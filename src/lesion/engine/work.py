"""What a sweep is asked for, and what it gives."""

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
class Measurements:
    """Each is [trials, examples]."""

    energy: NDArray[np.float64]
    """Variance of the change in logits from the base, under the intact next-token distribution."""
    metric: NDArray[np.float64]
    """The metric under all the trial's edits."""
    correct: NDArray[np.float64]
    """1 where the answer wins under all the trial's edits, else 0."""
