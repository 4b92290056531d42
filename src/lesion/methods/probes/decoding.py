"""Is it represented? Linear probes at each site, beside shuffled labels and two other controls."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.jobs.records import Arrays
from lesion.methods.common.part import PartialResult
from lesion.methods.probes.inputs import Position, ProbeData
from lesion.methods.probes.split import Subset
from lesion.methods.probes.stream import Values
from lesion.methods.probes.variables import Variable
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.ridge import Indices, Ridge

SHUFFLES = 99
PENALTIES = np.logspace(-4, 3, 8)
"""For each row, on standardised features."""
_TOKEN_FEATURES, _TOKEN_OFFSETS, _COLUMNS = 1024, 16, 1024


class Probe:
    """A ridge probe on a subset's rows of [prompts, width] values, with the penalty that scores best."""

    def __init__(self, values: Values, target: Variable, subset: Subset, *, standardise: bool = True) -> None:
        self._codes, self._folds = target.codes[subset.rows], subset.folds
        features = values[subset.rows].astype(np.float64)
        spread = features.std(0)
        # Standardising must not make a feature of rounding errors.
        varies = spread > 4e-6 * np.sqrt((features**2).mean())
        self._scale: Floats = varies / np.where(varies & standardise, spread, 1)
        self._ridge, self._penalties = Ridge(features * self._scale), PENALTIES * len(subset)
        errors = list(self._ridge.errors(self._codes, self._folds, self._penalties))
        self._best = int(np.argmin([(error**2).sum() for error in errors]))
        self.losses: Floats = (errors[self._best] ** 2).sum(1) / _variance(self._codes)
        """[rows] squared errors out of fold, as shares of the target's variance."""
        self.score = 1 - float(self.losses.mean())
        self.accuracy = target.accuracy(self._codes - errors[self._best], subset.rows)

    @property
    def weights(self) -> Floats:
        """[width, r]."""
        return self._scale[:, None] * self._ridge.weights(self._codes, self._penalties[self._best])

    def score_on(self, values: Values, codes: Floats) -> float:
        """R² on other rows."""
        weights = self._ridge.weights(self._codes, self._penalties[self._best])
        errors = codes - ((values * self._scale - self._ridge.mean) @ weights + self._codes.mean(0))
        return 1 - float((errors**2).sum(1).mean()) / _variance(codes)

    def shuffled(self, orders: Sequence[Indices]) -> Floats:
        """[orders] the score with the labels in each order, again at the best penalty."""
        (n, rank), scores = self._codes.shape, []
        for start in range(0, len(orders), step := max(_COLUMNS // rank, 1)):
            codes = np.concatenate([self._codes[order] for order in orders[start : start + step]], axis=1)
            errors = self._ridge.errors(codes, self._folds, self._penalties)
            scores.append(np.min([(e**2).sum(0).reshape(-1, rank).sum(1) for e in errors], axis=0))
        found: Floats = 1 - np.concatenate(scores) / [n * _variance(self._codes[order]) for order in orders]
        return found


def _variance(codes: Floats) -> float:
    return max(float(codes.var(0).sum()), 1e-12)


def decode(values: Values, blank: Values | None, data: ProbeData, progress: Progress) -> PartialResult:
    """`values` is [sites, prompts, width], and `blank` the same from an untrained model.

    A site is represented if it beats the best site of every shuffle, which allows for having tried many.
    """
    target, fitted, held = data.target, data.fitted, data.held
    orders = [fitted.shuffle(target.levels, draw) for draw in range(SHUFFLES)]
    tokens = [
        Probe(_tokens(data.examples, at), target, fitted, standardise=False).losses for at in data.positions
    ]

    def fit(site: int) -> Arrays:
        probe = Probe(values[site], target, fitted)
        untrained = np.nan * probe.losses if blank is None else Probe(blank[site], target, fitted).losses
        score = probe.score_on(values[site, held.rows], target.codes[held.rows]) if held else np.nan
        return probe.losses, untrained, probe.shuffled(orders), np.array([probe.accuracy, score])

    fits = dict(loop.each(None, ("probes", values, blank, target, fitted, held), len(values), fit, progress))
    trained, untrained, shuffled, others = map(np.array, zip(*(fits[i] for i in sorted(fits)), strict=True))
    losses = np.stack([trained, untrained, np.tile(tokens, (len(data.layers), 1))], axis=1)
    bootstrap, best = Grouped(fitted.groups, fitted.seed), shuffled.max(0)
    scores, draws = 1 - losses.mean(-1), 1 - bootstrap.means(losses)
    low, high = bootstrap.interval(draws[:, 0])
    ahead = bootstrap.interval(draws[:, :1] - draws[:, 1:])[0] > 0
    threshold = max(float(best.max()), 0)
    represented = scores[:, 0] > threshold
    names = [(f"{layer}.resid_post@{at.name}", layer, at.name) for layer, at in data.sites]
    table = pd.DataFrame(names, columns=["site", "layer", "position"]).assign(
        score=scores[:, 0],
        low=low,
        high=high,
        accuracy=others[:, 0],
        held_out_score=others[:, 1],
        shuffled=shuffled.mean(1),
        untrained=scores[:, 1],
        tokens=scores[:, 2],
        p=(1 + (best >= scores[:, :1]).sum(1)) / (1 + SHUFFLES),
        represented=represented,
        learned=represented & (ahead | np.isnan(scores[:, 1:])).all(1),
    )
    return PartialResult({"shuffled_best": threshold}, {"sites": table}, arrays={"shuffled": best})


def _tokens(examples: Sequence[Example], position: Position) -> Values:
    """[prompts, features] which tokens occur up to the position, and which stand at each distance from it."""
    features = []
    for example in examples:
        seen = example.context[example.positions(position.token)[0] :: -1]
        features.append([*((None, token) for token in seen), *enumerate(seen[:_TOKEN_OFFSETS])])
    counts = Counter(feature for present in features for feature in dict.fromkeys(present))
    columns = {feature: column for column, (feature, _) in enumerate(counts.most_common(_TOKEN_FEATURES))}
    found = np.zeros((len(examples), len(columns)), np.float32)
    for row, present in zip(found, features, strict=True):
        row[[columns[feature] for feature in present if feature in columns]] = 1
    return found
