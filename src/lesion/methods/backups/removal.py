"""Backups of backups: search again without all that was found, until the behaviour is gone."""

from dataclasses import replace
from typing import Any

import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.engine.measure import sweep
from lesion.methods.backups.checks import damage
from lesion.methods.backups.primaries import writers
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.methods.common import accuracy
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import as_columns
from lesion.units import Target

_MOST_ROUNDS = 12
# The behaviour is gone when this share of it is left.
_LEFT = 0.1
_RANDOM_SETS = 20


def remove_behaviour(
    search: Search, collateral: Collateral, *, exact: bool, min_gain: float
) -> PartialResult:
    """The primaries and the fewest added units that were found to end the behaviour.

    Once nothing grows, the rest comes from units that never depended on the primaries, or that cover for
    each other completely. Later rounds then add whatever still writes the answer, and are labelled so.
    """
    setup, added, by = search.setup, list[Target](), "growth"
    remaining, direct = _Remaining(setup), list[Target]()
    rounds = [remaining.row(0, "primary", setup.primary, [])]
    stopped = None if remaining.level([], intact=True) > 0 else "the intact model does not show the behaviour"
    while stopped is None and not remaining.gone(added):
        later, found = replace(setup, primary=setup.primary + added), list[Target]()
        if len(rounds) > _MOST_ROUNDS or not later.candidates:
            stopped = "that is the limit" if later.candidates else f"no {setup.noun} is left"
            break
        if by == "growth":
            found = _helpers(Search(later, min_gain).run(exact=exact) if added else search)
        if not found:
            by, (found, _) = "direct effect", writers(later, "Finding what still writes the answer")
            if remaining.value(added + found) >= remaining.value(added):
                stopped = "nothing grows, and removing what still writes the answer does no harm"
                break
            direct += found
        added += found
        rounds.append(remaining.row(len(rounds), by, found, added))

    needed = list(added)
    for unit in reversed(added if stopped is None else []):
        if remaining.gone(fewer := [other for other in needed if other != unit]):
            needed = fewer
    summary = {
        "units": [str(unit) for unit in setup.primary + needed],
        "unneeded": [str(unit) for unit in added if unit not in needed],
        "gone": stopped is None,
        "stopped": stopped,
        "by_direct_effect": [str(unit) for unit in needed if unit in direct],
        "n_rounds": len(rounds) - 1,
    }
    return _check(setup, needed, summary, collateral) | PartialResult(tables={"rounds": pd.DataFrame(rounds)})


def _helpers(search: Search) -> list[Target]:
    """The backups whose removal, on average, does harm."""
    harm = -search.setup.metric.better * search.effects[1].mean(1)
    return [search.candidates[index] for index in search.named(search.gains()) if harm[index] > 0]


def _level(setup: Setup, values: sweep.Swept, row: int) -> float:
    """How much of the behaviour there is. Only a logit difference has a zero that means none of it."""
    if setup.metric is Metric.LOGIT_DIFFERENCE:
        return float(values.metric[row].mean())
    chance = 0.5 if setup.searched.examples[0].wrong_answers else 0
    return float(values.correct[row].mean()) - chance


class _Remaining:
    """How much of the behaviour remains on the searched prompts, without the primaries and added units."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def _values(self, removed: list[Target]) -> sweep.Swept:
        return self._setup.searched.measure([self._setup.without(removed)])

    def level(self, added: list[Target], *, intact: bool = False) -> float:
        return _level(self._setup, self._values([] if intact else self._setup.primary + added), 0)

    def value(self, added: list[Target]) -> float:
        """The metric, signed so that more is more of the behaviour."""
        return self._setup.metric.better * float(self._values(self._setup.primary + added).metric.mean())

    def gone(self, added: list[Target]) -> bool:
        return self.level(added) <= _LEFT * self.level([], intact=True)

    def row(self, number: int, by: str, new: list[Target], added: list[Target]) -> dict[str, Any]:
        values = self._values(self._setup.primary + added)
        found = {"metric": values.metric, **self._setup.shares(values)}
        return {"round": number, "by": by, "added": " ".join(map(str, new))} | {
            name: float(by_prompt.mean()) for name, by_prompt in found.items()
        }


def _check(
    setup: Setup, added: list[Target], summary: dict[str, Any], collateral: Collateral
) -> PartialResult:
    """The final set beside random ones, on the held-out prompts if there are any."""
    fresh, setup = setup.has_held_out, setup.checkable()
    controls = setup.controls(added, _RANDOM_SETS) if 0 < 2 * len(added) <= len(setup.candidates) else None
    random = [setup.primary + units for units in controls.sets] if controls else []
    removed = [[], setup.primary + added, *random]
    values = setup.measure([setup.without(units) for units in removed], "Checking the final set")
    table = pd.DataFrame({"removed": ["nothing", "set", "primary+random"][: 2 + bool(controls)]})
    setup.searched.release()
    for name, by_prompt in {"metric": values.metric, **setup.shares(values)}.items():
        table = table.assign(
            **as_columns(name, beside_controls(by_prompt, setup.held_out.bootstrap, controls, 2))
        )
    text = damage(setup, collateral, {"nothing": [], "set": setup.primary + added}, controls)
    table = table.merge(text.drop(columns="loss"), on="removed")
    summary |= {"held_out": fresh, "text": collateral.source}
    summary |= {name: float(table[name][1]) for name in ("metric", "accuracy", "rise")}
    summary["top_choice"] = accuracy.top_share(setup.answer_metric, values.top_choice[1])
    if summary["gone"] and _level(setup, values, 1) > 2 * _LEFT * _level(setup, values, 0):
        stopped = (
            "the behaviour was gone on the searched prompts, though over a fifth is left on the held-out"
        )
        summary |= {"gone": False, "stopped": f"{stopped} ones"}
    return PartialResult({"removal": summary}, {"removal": table})
