"""How do the backups take over? Three checks on held-out prompts, each beside the random sets."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import CLEAN, INTACT, Edits, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import activity, attribution
from lesion.methods.backups.setup import Setup
from lesion.methods.common.controls import Controls, beside_controls
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, as_columns
from lesion.units import Target

_MOST_STEPS = 6
# Keeps the ratio finite for units that are exactly silent in the intact model.
_SILENCE = 1e-9
_LABELS = ("backups", "random")
_Measure = Callable[[Runner, Sequence[Example], list[Target], Edits], Floats]
"""→ [units, prompts]."""


def wake_up(setup: Setup, backups: list[Target], controls: Controls) -> PartialResult:
    """The size of the set's outputs at the last token, over its intact size, as more primaries go."""
    counts = np.unique(np.linspace(0, len(setup.primary), _MOST_STEPS + 1).round().astype(int)).tolist()
    bootstrap = setup.held_out.bootstrap

    def sizes(count: int) -> list[Estimate]:
        norms = _by_set(setup, activity.last_norms, setup.primary[:count], [backups, *controls.sets])
        return beside_controls(norms + _SILENCE, bootstrap, controls)

    rows, intact = [], sizes(0)
    for count in counts:
        pairs = zip(sizes(count) if count else intact, intact, strict=True)
        ratios = [now.over(before, bootstrap) for now, before in pairs]
        rows.append(pd.DataFrame({"units": _LABELS, "n_removed": count, **as_columns("ratio", ratios)}))
    return PartialResult(
        {"wake_up": _excess(setup, *ratios)}, {"wake_up": pd.concat(rows, ignore_index=True)}
    )


def hand_off(setup: Setup, backups: list[Target], controls: Controls) -> PartialResult:
    """What each set writes, a unit, straight to the answer's logit, with and without the primaries."""
    if obstacle := attribution.obstacle(setup.runner.model):
        return PartialResult(
            warnings=[f"The hand-off of direct attribution was skipped, because {obstacle}."]
        )
    bootstrap, sets = setup.held_out.bootstrap, [setup.primary, backups, *controls.sets]
    intact, after = (_by_set(setup, attribution.attribute_units, gone, sets) for gone in ([], setup.primary))
    found = beside_controls(intact, bootstrap, controls, 2) + beside_controls(after[1:], bootstrap, controls)
    labels = {"units": ["primary", *_LABELS, *_LABELS], "removed": ["nothing"] * 3 + ["primary"] * 2}
    summary = {
        "primary": found[0].value,
        "backups_intact": found[1].value,
        "backups_without_primary": found[3].value,
    }
    summary |= _excess(setup, *beside_controls((after - intact)[1:], bootstrap, controls))
    table = pd.DataFrame({**labels, **as_columns("attribution", found)})
    return PartialResult({"hand_off": summary}, {"hand_off": table})


def freeze(setup: Setup, backups: list[Target], controls: Controls) -> PartialResult:
    """The further loss of metric, with the primaries gone, when a set is pinned to its intact outputs."""
    pinned = [INTACT, *(ablate(units, CLEAN) for units in (backups, *controls.sets))]
    metric = setup.measure([setup.base | edits for edits in pinned], "Freezing the backups").metric
    losses = beside_controls(
        setup.metric.better * (metric[0] - metric[1:]), setup.held_out.bootstrap, controls
    )
    table = pd.DataFrame({"units": _LABELS, **as_columns("loss", losses)})
    return PartialResult({"freezing": _excess(setup, *losses)}, {"freezing": table})


def _by_set(setup: Setup, measure: _Measure, removed: list[Target], sets: Sequence[list[Target]]) -> Floats:
    """[sets, held-out prompts] means over each set's units, from one measurement of them all."""
    units = list(dict.fromkeys(unit for members in sets for unit in members))
    found = measure(setup.runner, setup.held_out.examples, units, setup.without(removed))
    values = dict(zip(units, found, strict=True))
    return np.array([np.mean([values[unit] for unit in members], axis=0) for members in sets])


def _excess(setup: Setup, backups: Estimate, random: Estimate) -> dict[str, float]:
    excess = backups.minus(random, setup.held_out.bootstrap)
    return {
        "backups": backups.value,
        "random": random.value,
        "excess_low": excess.low,
        "excess_high": excess.high,
    }
