"""How do the backups take over? Three checks on held-out prompts, each beside the random sets."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import CLEAN, INTACT, ablate
from lesion.engine.measure import activity, attribution
from lesion.methods.backups.case import Case
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Floats
from lesion.units import Target

_MOST_STEPS = 6
# Keeps the ratio finite for units that are exactly silent in the intact model.
_SILENCE = 1e-9


def wake_up(case: Case, backups: list[Target], controls: Controls) -> PartialResult:
    """The size of the set's outputs at the last token, over its intact size, as more primaries go."""
    counts = np.unique(np.linspace(0, len(case.primary), _MOST_STEPS + 1).round().astype(int)).tolist()

    def sizes(count: int) -> Floats:
        edits = case.without(case.primary[:count])
        return _by_set(
            lambda units: activity.last_norms(case.runner, case.held_out, units, edits),
            [backups, *controls.sets],
        )

    rows, intact = [], sizes(0) + _SILENCE
    for count in counts:
        own = sizes(count) + _SILENCE if count else intact
        (now, now_draws), (before, before_draws) = (_beside(case, controls, x) for x in (own, intact))
        ratios, draws = now / before, now_draws / before_draws
        rows.append(_rows(case, "ratio", ratios, draws).assign(n_removed=count))
    table = pd.concat(rows, ignore_index=True)[["units", "n_removed", "ratio", "ratio_low", "ratio_high"]]
    return PartialResult({"wake_up": _excess(case, ratios, draws)}, {"wake_up": table})


def hand_off(case: Case, backups: list[Target], controls: Controls) -> PartialResult:
    """What each set writes, a unit, straight to the answer's logit, with and without the primaries."""
    if obstacle := attribution.obstacle(case.runner.model):
        return PartialResult(
            warnings=[f"The hand-off of direct attribution was skipped, because {obstacle}."]
        )

    def written(removed: list[Target]) -> Floats:
        edits = case.without(removed)
        return _by_set(
            lambda units: attribution.attribute_units(case.runner, case.held_out, units, edits),
            [case.primary, backups, *controls.sets],
        )

    intact, after = written([]), written(case.primary)
    means, draws = intact[0].mean(keepdims=True), case.bootstrap.means(intact[:1])
    rows = [_rows(case, "attribution", means, draws, ["primary"]).assign(removed="nothing")]
    summary = {"primary": float(means[0])}
    for removed, key, values in (("nothing", "intact", intact), ("primary", "without_primary", after)):
        means, draws = _beside(case, controls, values[1:])
        rows.append(_rows(case, "attribution", means, draws).assign(removed=removed))
        summary[f"backups_{key}"] = float(means[0])
    summary |= _excess(case, *_beside(case, controls, (after - intact)[1:]))
    columns = ["units", "removed", "attribution", "attribution_low", "attribution_high"]
    return PartialResult({"hand_off": summary}, {"hand_off": pd.concat(rows, ignore_index=True)[columns]})


def freeze(case: Case, backups: list[Target], controls: Controls) -> PartialResult:
    """The further loss of metric, with the primaries gone, when a set is pinned to its intact outputs."""
    base = case.without(case.primary)
    pinned = [INTACT, *(ablate(units, CLEAN) for units in (backups, *controls.sets))]
    metric = case.measure([base | edits for edits in pinned], "Freezing the backups").metric
    means, draws = _beside(case, controls, case.metric.better * (metric[0] - metric[1:]))
    return PartialResult(
        {"freezing": _excess(case, means, draws)}, {"freezing": _rows(case, "loss", means, draws)}
    )


def _by_set(measure: Callable[[list[Target]], Floats], sets: Sequence[list[Target]]) -> Floats:
    """[sets, prompts] means over each set's units, from one measurement of them all."""
    units = list(dict.fromkeys(unit for own in sets for unit in own))
    values = dict(zip(units, measure(units), strict=True))
    return np.array([np.mean([values[unit] for unit in own], axis=0) for own in sets])


def _beside(case: Case, controls: Controls, values: Floats) -> tuple[Floats, Floats]:
    """[1 + sets, prompts] → [2] the backups' mean and the random sets', and their [2, DRAWS] draws."""
    draws = case.bootstrap.means(values)
    return np.array([values[0].mean(), values[1:].mean()]), np.stack([draws[0], controls.pooled(draws[1:])])


def _rows(
    case: Case, name: str, means: Floats, draws: Floats, labels: Sequence[str] = ("backups", "random")
) -> pd.DataFrame:
    low, high = case.bootstrap.interval(draws)
    return pd.DataFrame({"units": labels, name: means, f"{name}_low": low, f"{name}_high": high})


def _excess(case: Case, means: Floats, draws: Floats) -> dict[str, float]:
    low, high = case.bootstrap.interval(draws[0] - draws[1])
    values = {"backups": means[0], "random": means[1], "excess_low": low, "excess_high": high}
    return {name: float(value) for name, value in values.items()}
