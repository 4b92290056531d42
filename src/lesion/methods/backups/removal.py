"""Backups of backups: search again without all that was found, until the behaviour is gone."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import Intervention
from lesion.engine.measure import sweep
from lesion.methods.backups.case import Case
from lesion.methods.backups.collateral import damage
from lesion.methods.backups.primaries import writers
from lesion.methods.backups.search import Search
from lesion.methods.common import accuracy
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.part import PartialResult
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
    case, added, by = search.case, list[Target](), "growth"
    states, direct = _States(case), list[Target]()
    rounds = [states.row(0, "primary", case.primary, [])]
    stopped = None if states.level([], intact=True) > 0 else "the intact model does not show the behaviour"
    while stopped is None and not states.gone(added):
        later, found = replace(case, primary=case.primary + added), list[Target]()
        if len(rounds) > _MOST_ROUNDS or not later.candidates:
            stopped = "that is the limit" if later.candidates else f"no {case.noun} is left"
            break
        if by == "growth":
            found = _helpers(Search(later, min_gain).run(exact=exact) if added else search)
        if not found:
            by, (found, _) = "direct effect", writers(later, "Finding what still writes the answer")
            if states.value(added + found) >= states.value(added):
                stopped = "nothing grows, and removing what still writes the answer does no harm"
                break
            direct += found
        added += found
        rounds.append(states.row(len(rounds), by, found, added))

    needed = list(added)
    for unit in reversed(added if stopped is None else []):
        if states.gone(fewer := [other for other in needed if other != unit]):
            needed = fewer
    summary = {
        "units": [str(unit) for unit in case.primary + needed],
        "unneeded": [str(unit) for unit in added if unit not in needed],
        "gone": stopped is None,
        "stopped": stopped,
        "by_direct_effect": [str(unit) for unit in needed if unit in direct],
        "n_rounds": len(rounds) - 1,
    }
    return _check(case, needed, summary, collateral) | PartialResult(tables={"rounds": pd.DataFrame(rounds)})


def _helpers(search: Search) -> list[Target]:
    """The backups whose removal, on average, does harm."""
    harm = -search.case.metric.better * search.effects[1].mean(1)
    return [search.candidates[index] for index in search.named(search.gains()) if harm[index] > 0]


def _level(case: Case, values: sweep.Swept, trial: int) -> float:
    """How much of the behaviour there is. Only a logit difference has a zero that means none of it."""
    if case.metric is Metric.LOGIT_DIFFERENCE:
        return float(values.metric[trial].mean())
    chance = 0.5 if case.searched[0].wrong_answers else 0
    return float(values.correct[trial].mean()) - chance


class _States:
    """The searched prompts without the primaries and some added units."""

    def __init__(self, case: Case) -> None:
        self._case = case
        everything = case.without([*case.primary, *(Target(*point) for point in case.ablations)])
        self._rounds = sweep.Rounds(case.runner, case.searched, [everything])
        self._known: dict[frozenset[Target], sweep.Swept] = {}

    def _values(self, removed: list[Target]) -> sweep.Swept:
        if (key := frozenset(removed)) not in self._known:
            self._known[key] = self._rounds.measure([Intervention(self._case.without(removed))])
        return self._known[key]

    def level(self, added: list[Target], *, intact: bool = False) -> float:
        return _level(self._case, self._values([] if intact else self._case.primary + added), 0)

    def value(self, added: list[Target]) -> float:
        """The metric, signed so that more is more of the behaviour."""
        return self._case.metric.better * float(self._values(self._case.primary + added).metric.mean())

    def gone(self, added: list[Target]) -> bool:
        return self.level(added) <= _LEFT * self.level([], intact=True)

    def row(self, number: int, by: str, new: list[Target], added: list[Target]) -> dict[str, Any]:
        values = self._values(self._case.primary + added)
        found = {"metric": values.metric, **self._case.shares(values)}
        return {"round": number, "by": by, "added": " ".join(map(str, new))} | {
            name: float(own.mean()) for name, own in found.items()
        }


def _check(case: Case, added: list[Target], summary: dict[str, Any], collateral: Collateral) -> PartialResult:
    """The final set beside random ones, on the held-out prompts if there are any."""
    fresh = len(case.held_out) > 1
    case = case if fresh else replace(case, held_out=case.searched)
    controls = case.controls(added, _RANDOM_SETS) if 0 < 2 * len(added) <= len(case.candidates) else None
    random = [case.primary + units for units in controls.sets] if controls else []
    removed = [[], case.primary + added, *random]
    values = case.measure([case.without(units) for units in removed], "Checking the final set")
    table = pd.DataFrame({"removed": ["nothing", "set", "primary+random"][: 2 + bool(controls)]})
    for name, own in {"metric": values.metric, **case.shares(values)}.items():
        draws = case.bootstrap.means(own)
        table[name] = [*own[:2].mean(1), *([own[2:].mean()] if controls else [])]
        pooled = np.vstack([draws[:2], controls.pooled(draws[2:])]) if controls else draws
        table[f"{name}_low"], table[f"{name}_high"] = case.bootstrap.interval(pooled)
    text = damage(case, collateral, {"nothing": [], "set": case.primary + added}, controls)
    table = table.merge(text.drop(columns="loss"), on="removed")
    summary |= {"held_out": fresh, "text": collateral.source}
    summary |= {name: float(table[name][1]) for name in ("metric", "accuracy", "rise")}
    summary["top_choice"] = accuracy.top_share(case.answer_metric, values.top_choice[1])
    if summary["gone"] and _level(case, values, 1) > 2 * _LEFT * _level(case, values, 0):
        stopped = (
            "the behaviour was gone on the searched prompts, though over a fifth is left on the held-out"
        )
        summary |= {"gone": False, "stopped": f"{stopped} ones"}
    return PartialResult({"removal": summary}, {"removal": table})
