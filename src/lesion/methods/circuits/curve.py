"""How well the top edges of a ranking do the task, size by size."""

import math
from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.data.circuits.edges import Bools
from lesion.data.tokens.examples import Example
from lesion.engine.edges import measure
from lesion.engine.edges.wiring import Wiring
from lesion.methods.common.dataset import check_finite
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.estimate import Estimate, as_columns, matched_shares, ratios

SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
"""MIB's sizes, as shares of all edges."""
# A faithful circuit is this near the whole behaviour. Prompt by prompt, it matches what an audit asks for.
NEAR, MATCHED = 0.1, 0.5
_FEWEST_PROMPTS = 8
Ranking = NDArray[np.intp]


class Scored(NamedTuple):
    """Some circuits on one set of prompts."""

    table: pd.DataFrame
    """A row for each."""
    faithfulness: list[Estimate]
    metric: Floats
    """[circuits, prompts]."""


class Tester:
    """Faithfulness is 1 for the intact model, and 0 with every edge on the counterfactual."""

    def __init__(self, wiring: Wiring, examples: Sequence[Example], seed: int) -> None:
        self.examples, self.model, self._wiring, graph = examples, wiring.runner.model, wiring, wiring.graph
        rows = [example.original for example in examples]
        self.bootstrap = Bootstrap(rows, seed, _FEWEST_PROMPTS)
        self.ends = measure.behaviour(wiring, examples, [graph.real, np.zeros_like(graph.real)])
        """The intact model, and the empty circuit."""
        check_finite(self.ends.metric)
        self._whole = self._above(self.ends.metric[0])
        self.whole = float(self._whole.mean())
        """The behaviour's size, in the metric's units."""
        self.has_scale = bool(Bootstrap(rows, seed).summarise(self._whole)[1] > 1e-4)

    @property
    def balance(self) -> float:
        """Times this, the empty circuit's squared error in the metric is half of its KL."""
        return float(self.ends.kl[1].mean() / np.square(self._whole).mean() / 2)

    def _above(self, metric: Floats) -> Floats:
        above: Floats = self.examples[0].metric.better * (metric - self.ends.metric[1])
        return above

    def measure(self, circuits: Sequence[Bools], progress: Progress = SILENT) -> Scored:
        found, bootstrap = measure.behaviour(self._wiring, self.examples, circuits, progress), self.bootstrap
        check_finite(found.metric)
        above, ones = self._above(found.metric), np.ones_like(self._whole)
        faithfulness = ratios(above, self._whole, bootstrap)
        columns = {"n_edges": [int(circuit.sum()) for circuit in circuits]}
        table = pd.DataFrame(columns | as_columns("faithfulness", faithfulness)).assign(
            **as_columns("matched", matched_shares(above, self._whole, bootstrap)),
            **as_columns("kl", ratios(found.kl.clip(0), ones, bootstrap)),
            agreement=found.agrees.mean(1),
            metric=found.metric.mean(1),
            accuracy=found.correct.mean(1),
        )
        return Scored(table, faithfulness, found.metric)

    def along(self, ranking: Ranking, sizes: Sequence[int], progress: Progress = SILENT) -> Scored:
        scored = self.measure([self._wiring.graph.circuit(ranking[:size]) for size in sizes], progress)
        scored.table.insert(0, "size", sizes)
        return scored

    def area(self, heights: Sequence[Estimate]) -> Estimate:
        """Under a curve over `SHARES`, by the trapezoid rule."""
        draws = np.trapezoid([height.draws for height in heights], SHARES, axis=0)
        return Estimate.of(np.trapezoid([height.value for height in heights], SHARES), draws, self.bootstrap)


def standard_sizes(n_edges: int) -> list[int]:
    return [int(share * n_edges) for share in SHARES]


def is_faithful(table: pd.DataFrame, near: float = NEAR) -> pd.Series:
    return ((table["faithfulness"] - 1).abs() <= near) & (table["matched"] >= MATCHED)


def smallest_faithful(tester: Tester, ranking: Ranking, progress: Progress) -> int:
    """To within a fifth. Twice the size must be faithful too, since a curve can cross 100% on its way up."""

    def passing(sizes: Sequence[int], near: float = NEAR) -> list[int]:
        return list(compress(sizes, is_faithful(tester.along(ranking, sizes).table, near)))

    sizes = [*(2**power for power in range((len(ranking) - 1).bit_length())), len(ranking)]
    # Small circuits cost little, so all of those are tried at once.
    rounds, good = [sizes[:10], *([size] for size in sizes[10:])], list[int]()
    for some in progress.track(rounds, len(rounds)):
        good += passing(some)
        if found := [size for size, double in pairwise(sizes) if size in good and double in good]:
            break
    enough = min(found, default=len(ranking))
    around = sorted({min(math.ceil(enough * 2 ** (step / 4)), len(ranking)) for step in range(-3, 5)})
    # One that only just passes here would fail on other prompts every second time.
    return min(passing(around, NEAR / 2), default=around[-1])
