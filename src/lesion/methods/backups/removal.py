"""Backups of backups: search again without all that was found, until the behaviour is gone."""

from typing import Any

import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.engine.measure import sweep
from lesion.methods.backups.knockout import damage
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.methods.common import accuracy
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import interval_columns
from lesion.methods.common.part import PartialResult
from lesion.units import Target

_MOST_ROUNDS = 12
# The behaviour is gone when this share of it is left.
_LEFT = 0.1
_RANDOM_SETS = 20
_DIRECT = "direct effect"
_Round = tuple[str, list[Target]]
"""How its units were found, and the units."""


def remove_behaviour(search: Search, collateral: Collateral) -> PartialResult:
    """The primaries and the fewest added units that were found to end the behaviour.

    Once nothing grows, the rest comes from units that never depended on the primaries, or that cover for
    each other completely. Later rounds then add whatever still writes the answer, and are labelled so.
    """
    setup, (rounds, stopped) = search.setup, _add_rounds(search)
    needed = added = [unit for _, units in rounds[1:] for unit in units]
    for unit in reversed(added if stopped is None else []):
        if _gone(setup, setup.primary + (fewer := [other for other in needed if other != unit])):
            needed = fewer
    direct = [unit for by, units in rounds if by == _DIRECT for unit in units]
    summary = {
        "units": [str(unit) for unit in setup.primary + needed],
        "unneeded": [str(unit) for unit in added if unit not in needed],
        "gone": stopped is None,
        "stopped": stopped,
        "by_direct_effect": [str(unit) for unit in needed if unit in direct],
        "n_rounds": len(rounds) - 1,
    }
    rows, removed = [], list[Target]()
    for number, (by, units) in enumerate(rounds):
        removed += units
        means = {name: float(x.mean()) for name, x in setup.quantities(_searched(setup, removed)).items()}
        rows.append({"round": number, "by": by, "added": " ".join(map(str, units))} | means)
    return _check(setup, needed, summary, collateral) | PartialResult(tables={"rounds": pd.DataFrame(rows)})


def _add_rounds(search: Search) -> tuple[list[_Round], str | None]:
    """The first round is the primaries. Also gives why they stopped, unless the behaviour is gone."""
    setup, removed, by = search.setup, search.setup.primary, "growth"
    rounds = [("primary", removed)]
    if _level(setup, _searched(setup, [])) <= 0:
        return rounds, "the intact model does not show the behaviour"
    while not _gone(setup, removed):
        later, found = setup.with_primary(removed) if len(rounds) > 1 else setup, list[Target]()
        if len(rounds) > _MOST_ROUNDS or not later.candidates:
            return rounds, "that is the limit" if later.candidates else f"no {setup.noun} is left"
        if by == "growth":
            found = _helpers(search if later is setup else search.again(later))
        if not found:
            by, (found, _) = _DIRECT, later.writers("Finding what still writes the answer")
            before, after = (_searched(setup, units).metric.mean() for units in (removed, removed + found))
            if setup.metric.better * (after - before) >= 0:
                return rounds, "nothing grows, and removing what still writes the answer does no harm"
        removed = removed + found
        rounds.append((by, found))
    return rounds, None


def _helpers(search: Search) -> list[Target]:
    """The backups whose removal, on average, does harm."""
    harm = -search.setup.metric.better * search.effects[1].mean(1)
    return [search.candidates[index] for index in search.named if harm[index] > 0]


def _level(setup: Setup, values: sweep.Swept, row: int = 0) -> float:
    """How much of the behaviour there is. Only a logit difference has a zero that means none of it."""
    if setup.metric is Metric.LOGIT_DIFFERENCE:
        return float(values.metric[row].mean())
    chance = 0.5 if setup.searched.examples[0].wrong_answers else 0
    return float(values.correct[row].mean()) - chance


def _searched(setup: Setup, removed: list[Target]) -> sweep.Swept:
    return setup.searched.measure([setup.without(removed)])


def _gone(setup: Setup, removed: list[Target]) -> bool:
    return _level(setup, _searched(setup, removed)) <= _LEFT * _level(setup, _searched(setup, []))


def _check(
    setup: Setup, added: list[Target], summary: dict[str, Any], collateral: Collateral
) -> PartialResult:
    """The final set beside random ones, on the held-out prompts if there are any."""
    controls = setup.controls(added, _RANDOM_SETS) if 0 < 2 * len(added) <= len(setup.candidates) else None
    random = [setup.primary + units for units in controls.sets] if controls else []
    removed = [[], setup.primary + added, *random]
    values = setup.measure([setup.without(units) for units in removed], "Checking the final set")
    setup.searched.release()
    text = damage(setup, collateral, {"nothing": [], "set": setup.primary + added}, controls)
    columns = interval_columns(setup.quantities(values), setup.checked.bootstrap, controls, 2)
    table = text[["removed"]].assign(**columns).join(text.drop(columns=["removed", "loss"]))
    summary |= {"held_out": setup.has_held_out, "text": collateral.source}
    summary |= {name: float(table[name][1]) for name in ("metric", "accuracy", "rise")}
    summary["top_choice"] = accuracy.top_share(setup.answer_metric, values.top_choice[1])
    if summary["gone"] and _level(setup, values, 1) > 2 * _LEFT * _level(setup, values, 0):
        stopped = (
            "the behaviour was gone on the searched prompts, though over a fifth is left on the held-out"
        )
        summary |= {"gone": False, "stopped": f"{stopped} ones"}
    return PartialResult({"removal": summary}, {"removal": table})
