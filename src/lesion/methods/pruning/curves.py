"""Held-out perplexity against sparsity, for each order of removal."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.data.corpus.windows import resampling
from lesion.data.tokens.examples import Tokens
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.likelihood import losses
from lesion.methods.common.dataset import check_finite
from lesion.methods.pruning.compensation import Compensation
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.units import Target

OURS = "sequential"
# The curves are measured at this many sparsities.
_STEPS = 3


class Curves:
    def __init__(self, runner: Runner, windows: Sequence[Tokens], count: int, progress: Progress) -> None:
        """`count` is the most heads that are removed."""
        self._runner, self._windows, self._progress = runner, windows, progress
        self._counts = sorted({max(1, round(count * step / _STEPS)) for step in range(1, _STEPS + 1)})
        self.dense = losses(runner, windows, [INTACT], progress.at("Measuring the dense model"))[0]
        """[windows] in nats a token."""
        check_finite(self.dense)
        self.losses: dict[tuple[str, str, int], Floats] = {}
        """[windows] by method, compensation and number of heads removed."""

    def add(self, method: str, compensation: Compensation, order: Sequence[Target]) -> None:
        progress = self._progress.at(f"Measuring {method} pruning, compensation {compensation.name}")
        edit_sets = [compensation.edits(order[:count]) for count in self._counts]
        found = losses(self._runner, self._windows, edit_sets, progress)
        check_finite(found)
        self.losses |= {
            (method, compensation.name, n): row for n, row in zip(self._counts, found, strict=True)
        }

    def table(self, seed: int) -> pd.DataFrame:
        """A row for each of `losses`. Ratios are of perplexities, with intervals paired by window."""
        table = pd.DataFrame(list(self.losses), columns=["method", "compensation", "n_removed"])
        values = np.array(list(self.losses.values()))
        ours = np.array([self.losses[OURS, compensation, count] for _, compensation, count in self.losses])
        table["sparsity"] = table["n_removed"] / len(self._runner.model.heads)
        table["perplexity"] = np.exp(values.mean(1))
        bootstrap, _ = resampling(self._windows, seed)
        for name, reference in (("ratio", self.dense), ("over_sequential", ours)):
            ends = np.exp(bootstrap.summarise(values - reference))
            table[name], table[f"{name}_low"], table[f"{name}_high"] = ends
        return table
