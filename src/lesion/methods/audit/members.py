"""Which members do nothing, even once their partners are gone?"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import Edits
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.takeover import WHOLE, Parts, parts_of
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check
from lesion.methods.common.part import PartialResult
from lesion.progress import SILENT
from lesion.stats.estimate import Estimate, percent
from lesion.units import Target, join

ACTIVE, IDLE, UNCLEAR, UNTESTED = "active", "idle", "unclear", "untested"
# Of a larger circuit, only this many of the weakest members are measured exactly.
_MEASURED = 64
_RANDOM_UNITS = 6


@dataclass(frozen=True)
class _State:
    """The model in which a member is removed: with some other members gone, or with only the circuit left."""

    name: str
    gone: Units = ()
    alone: Units | None = None

    def pair(self, ablator: Ablator, unit: Target) -> tuple[Edits, Edits]:
        """With the unit, and without it."""
        if self.alone is not None:
            others = [other for other in self.alone if other != unit]
            return ablator.alone([*others, unit]), ablator.alone(others)
        others = [other for other in self.gone if other != unit]
        return ablator.without(others), ablator.without([*others, unit])


def minimal(audit: Audit) -> Check:
    """By default a member must move 1% of the behaviour, or in a large circuit half of an equal share."""
    band = audit.options.bands.get("minimal", (min(0.01, 0.5 / len(audit.units)), math.inf))
    ablator, circuit, least = audit.ablator, audit.units, band[0]
    seen = _remove_each(ablator, circuit, parts_of(audit.roles), least)
    status, best, rows = dict.fromkeys(circuit, UNTESTED), {}, {}
    for unit, tries in seen.items():
        sizes = [_size(share) for _, share in tries]
        small = all(size.high < least for size in sizes)
        status[unit] = ACTIVE if sizes[-1].low >= least else IDLE if small else UNCLEAR
        state, share = best[unit] = max(tries, key=lambda x: (_size(x[1]).low >= least, abs(x[1].value)))
        rows[unit] = tries[0][1].columns("harm_intact") | {"state": state.name} | share.columns("effect")
    details = [rows.get(unit, {"state": ""}) for unit in circuit]
    idle, unclear, untested = ([u for u in circuit if status[u] == x] for x in (IDLE, UNCLEAR, UNTESTED))
    weakest = min(idle or unclear or best, key=lambda unit: abs(best[unit][1].value))
    effect, control = _size(best[weakest][1]), _control(ablator, circuit, weakest, best[weakest][0])
    table = members_table(audit.roles).assign(status=list(status.values())).join(pd.DataFrame(details))
    part = PartialResult({"idle": [str(unit) for unit in idle]}, {"members": table})
    verdict, advice = PASS, ""
    reading = f"Every member matters. The weakest, {weakest}, moves the behaviour by {effect}."
    reading += " Random units in its place do as much." * (control.value >= effect.value)
    if idle:
        verdict, reading = FAIL, f"{_some(idle)} nothing, even with other members gone."
        advice = _dropping(ablator, circuit, idle)
    elif unclear:
        verdict = INCONCLUSIVE
        reading = f"{_some(unclear)} little, but may reach {percent(least)} of the behaviour."
    elif untested:
        verdict = INCONCLUSIVE
        reading = f"The {len(seen)} weakest members matter. {len(untested)} more were not measured."
        advice = f"Audit at most {_MEASURED} members to have each measured."
    return Check(verdict, reading, advice, effect, control, band, part).advised(advice)


def _remove_each(
    ablator: Ablator, circuit: Units, parts: Parts, least: float
) -> dict[Target, list[tuple[_State, Estimate]]]:
    """Each member's harm in one state after another, until it has clearly mattered in one."""
    screened, prompts = _screened(ablator, circuit, parts), ablator.tested
    measured = set(sorted(circuit, key=lambda unit: abs(screened[unit]).max())[:_MEASURED])
    queues = {unit: _states(unit, circuit, parts, screened[unit]) for unit in circuit if unit in measured}
    seen: dict[Target, list[tuple[_State, Estimate]]] = {unit: [] for unit in queues}
    progress = ablator.progress.at("Removing each member")
    while turn := {unit: state for unit, queue in queues.items() if (state := next(queue, None))}:
        harms = prompts.harms([state.pair(ablator, unit) for unit, state in turn.items()], progress)
        for (unit, state), share in zip(turn.items(), prompts.shares(harms), strict=True):
            seen[unit].append((state, share))
            if _size(share).low >= least:
                del queues[unit]
        progress = SILENT
    return seen


def members_table(roles: Mapping[Target, str]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "unit": [str(unit) for unit in roles],
            "layer": [unit.layer for unit in roles],
            "role": list(roles.values()),
        }
    )


def _screened(ablator: Ablator, circuit: Units, parts: Parts) -> dict[Target, np.ndarray]:
    """[1 + parts] each member's harm in the intact model and without each part, on the searched prompts."""
    wholes = [replace(unit, at=None) for unit in circuit]
    places = {unit: place for place, unit in enumerate(ablator.units)}
    harms = [ablator.effects(ablator.without(part), set(wholes)).mean(1) for part in ([], *parts.values())]
    return dict(zip(circuit, np.stack(harms, 1)[[places[unit] for unit in wholes]], strict=True))


def _states(unit: Target, circuit: Units, parts: Parts, screened: np.ndarray) -> Iterator[_State]:
    """Those most likely to show an effect come first."""
    yield _State("intact")
    apart = {
        name: abs(harm)
        for (name, part), harm in zip(parts.items(), screened[1:], strict=True)
        if unit not in part
    }
    if apart:
        name = max(apart, key=apart.__getitem__)
        yield _State(f"without {name}", parts[name])
    yield _State("circuit alone", alone=circuit)
    for name, part in reversed(parts.items()):
        if unit in part and len(part) > 1:
            yield _State(f"without the rest of {'the circuit' if name == WHOLE else name}", part)


def _size(share: Estimate) -> Estimate:
    """A member that works against the answer does something too."""
    size = -share if share.value < 0 else share
    return Estimate(size.value, max(size.low, 0), max(size.high, -size.low))


def _control(ablator: Ablator, circuit: Units, unit: Target, state: _State) -> Estimate:
    """The size of the effect of outside units like it, in the same state."""
    controls, prompts = ablator.controls([unit], circuit, _RANDOM_UNITS), ablator.tested
    if controls.short:
        return Estimate()
    harms = prompts.harms([state.pair(ablator, other) for (other,) in controls.sets])
    sizes = harms * np.sign(harms.mean(1, keepdims=True))
    return prompts.compared(np.vstack([sizes[:1], sizes]), controls)[1]


def _some(units: Units) -> str:
    """A list that fits in a sentence, and its verb."""
    shown = [*units[:6], f"{len(units) - 6} more"] if len(units) > 7 else units
    return f"{join(shown)} do{'es' * (len(units) == 1)}"


def _dropping(ablator: Ablator, circuit: Units, idle: Units) -> str:
    prompts, rest = ablator.tested, [unit for unit in circuit if unit not in set(idle)]
    if not rest:
        remedy = "Leave out --circuit to have one proposed" if ablator.claimed else "Try other --units"
        return f"No member was shown to matter. {remedy}."
    before, after = prompts.shares(prompts.left([ablator.alone(circuit), ablator.alone(rest)]))
    them = "it" if len(idle) == 1 else "them"
    return (
        f"Drop {them}. The rest alone keep {after} of the behaviour, where the whole circuit keeps {before}."
    )
