"""The random sets that every causal check compares with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lesion.stats.bootstrap import DRAWS, Bootstrap, Floats
from lesion.stats.controls import matched_units
from lesion.stats.estimate import Estimate, as_columns
from lesion.stats.seeds import stream
from lesion.units import Kind, Target


class Controls:
    """Sets of other units, matched to `units` by size, kind, layer and place."""

    def __init__(
        self, units: Sequence[Target], pools: Mapping[Kind, Sequence[Target]], count: int, seed: int
    ) -> None:
        """`pools` holds the whole units to draw from. Those of `units` are left out."""
        taken, self._seed = {replace(unit, at=None) for unit in units}, seed
        left = {kind: [unit for unit in pool if unit not in taken] for kind, pool in pools.items()}
        drawn = [_draw(units, left, stream(seed, "controls", draw)) for draw in range(count)]
        self.sets = [units for units, _ in drawn]
        self.mismatched = drawn[0][1]
        """How many of a set's units come from another layer."""
        self.short = len(units) - len(self.sets[0])
        """By how many units a set is too small, for want of others."""

    def pooled(self, draws: Floats) -> Floats:
        """[sets, DRAWS] → [DRAWS]. The sets are a sample too, so they are resampled with the prompts."""
        mixture = stream(self._seed, "control weights").dirichlet(np.ones(len(draws)), size=DRAWS).T
        pooled: Floats = (draws * mixture).sum(0)
        return pooled


def beside_controls(
    values: Floats, bootstrap: Bootstrap, controls: Controls | None, n: int = 1
) -> list[Estimate]:
    """[n + random sets, prompts] → the mean of each of the first `n` rows, then that of the random sets."""
    draws = bootstrap.means(values)
    estimates = [Estimate.of(values[row].mean(), draws[row], bootstrap) for row in range(n)]
    if controls and len(values) > n:
        estimates.append(Estimate.of(values[n:].mean(), controls.pooled(draws[n:]), bootstrap))
    return estimates


def interval_columns(
    quantities: Mapping[str, Floats], bootstrap: Bootstrap, controls: Controls | None, n: int
) -> dict[str, list[float]]:
    """`beside_controls` for each quantity, as a table's columns `NAME`, `NAME_low` and `NAME_high`."""
    each = (as_columns(name, beside_controls(x, bootstrap, controls, n)) for name, x in quantities.items())
    return {name: column for columns in each for name, column in columns.items()}


def _draw(
    units: Sequence[Target], pools: Mapping[Kind, Sequence[Target]], rng: np.random.Generator
) -> tuple[list[Target], int]:
    chosen, mismatched = list[Target](), 0
    for kind in dict.fromkeys(unit.kind for unit in units):
        originals = sorted((unit for unit in units if unit.kind is kind), key=lambda unit: unit.layer)
        found, inexact = matched_units(originals[: len(pools[kind])], pools[kind], rng)
        # Both are in order of layer, so each takes the place of the unit that it stands for.
        chosen += [replace(unit, at=original.at) for unit, original in zip(found, originals, strict=False)]
        mismatched += inexact
    return chosen, mismatched
