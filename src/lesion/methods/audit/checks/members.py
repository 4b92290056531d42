"""Which members do nothing, even once their partners are gone?"""

import math
from collections.abc import Mapping

import pandas as pd

from lesion.methods.audit.ablator import Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.finding import some
from lesion.methods.audit.scale import FEW
from lesion.methods.audit.trials import (
    ACTIVE,
    IDLE,
    UNCLEAR,
    UNTESTED,
    MemberTrial,
    MemberTrials,
    least_effect,
    size_of,
)
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, Contest, interval
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.units import Target


def minimal(audit: Audit) -> Check:
    """The effect is the weakest member's largest, and the control is outside units in its place."""
    least = least_effect(audit.ablator, len(audit.units))
    found = MemberTrials(audit.ablator, audit.roles, audit.tested, least)
    weakest, (won, control, drawn) = _weakest(audit, found)
    idle, unclear, untested = (
        [u for u in audit.units if found.status(u) == x] for x in (IDLE, UNCLEAR, UNTESTED)
    )
    effect, verdict, advice = found.best(weakest).size, INCONCLUSIVE, ""
    moves = f"{weakest} moves the behaviour by {effect}"
    if idle:
        verdict, advice = FAIL, _dropping(audit, idle)
        moved = f"move{'s' * (len(idle) == 1)} under {percent(least)} of the behaviour"
        reading = f"{some(idle)} {moved}, even with other members gone."
    elif unclear and effect.low >= least and not won:
        reading = f"{moves}, but outside {audit.ablator.noun}s in its place do as much."
        advice = f"Drop {weakest}, or add those that do as much."
    elif unclear:
        reading = (
            f"It is not clear whether {some(unclear)} can move the behaviour by the {percent(least)} that a "
            f"member must. The weakest one's largest effect is {effect}{interval(effect)}."
        )
    else:
        verdict, reading = PASS, f"Every member matters. Even {moves}."
    reading += f" The {len(untested):,} that seem strongest were not measured." * bool(untested)
    part = PartialResult({"idle": [str(unit) for unit in idle]}, {"members": _table(audit, found)})
    check = Check(verdict, reading, advice, effect, control, (least, math.inf), part, drawn=drawn)
    return check.saying(f"Random {audit.ablator.noun}s get {control}.") if drawn else check


def _weakest(audit: Audit, found: MemberTrials) -> tuple[Target, tuple[bool, Estimate, list[float]]]:
    """With its contest. A state in which outside units do as much shows nothing, so the search goes on."""
    rank, lost = {IDLE: 0, UNCLEAR: 1, ACTIVE: 2}, list[MemberTrial]()
    while True:
        unit = min(found.trials, key=lambda u: (rank[found.status(u)], found.best(u).size.value))
        trial = found.best(unit)
        decides = trial.status == ACTIVE
        won, control, drawn = outcome = _contest(audit, unit, trial, decides)
        if not (decides and drawn) or (won and control.value < trial.size.value):
            return unit, outcome
        lost.append(trial)
        for each in lost:
            each.status = UNTESTED
        found.run(unit)
        for each in lost:
            each.status = UNCLEAR


def _contest(
    audit: Audit, unit: Target, trial: MemberTrial, decides: bool
) -> tuple[bool, Estimate, list[float]]:
    ablator, few = audit.ablator, audit.tested.first(FEW)

    def measure(units: Units) -> Estimate:
        return size_of(few.shares(few.harms([trial.state.pair(ablator, units[0])]))[0])

    contest = Contest(ablator.controls([unit], audit.units), measure, few.bootstrap)
    return contest.run((lambda value: value < trial.size.value) if decides else None)


def members_table(roles: Mapping[Target, str]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "unit": [str(unit) for unit in roles],
            "layer": [unit.layer for unit in roles],
            "role": list(roles.values()),
        }
    )


def _table(audit: Audit, found: MemberTrials) -> pd.DataFrame:
    def details(unit: Target) -> dict[str, object]:
        if unit not in found.trials:
            return {"status": UNTESTED, "state": ""}
        intact, best = found.trials[unit][0].harm or Estimate(), found.best(unit)
        row = {"status": found.status(unit), **intact.columns("harm_intact"), "state": best.state.name}
        return row | (best.harm or Estimate()).columns("effect")

    return members_table(audit.roles).join(pd.DataFrame([details(unit) for unit in audit.units]))


def _dropping(audit: Audit, idle: Units) -> str:
    ablator, prompts, rest = audit.ablator, audit.tested, [unit for unit in audit.units if unit not in idle]
    if not rest:
        remedy = "Leave out --circuit to have one proposed" if ablator.claimed else "Try other --units"
        return f"No member was shown to matter. {remedy}."
    before, after = prompts.shares(prompts.left([ablator.alone(audit.units), ablator.alone(rest)]))
    them = "it" if len(idle) == 1 else "them"
    return (
        f"Drop {them}. The rest alone keep {after} of the behaviour, where the whole circuit keeps {before}."
    )
