"""Does anything outside take over when the circuit, or a part of it, is removed?

A set's takeover is the harm of removing it once the part is gone, less the harm of removing it from the
intact model. It is positive for units that help more, and for those that stop opposing the answer.
A unit may also carry much with nothing removed. The size of its effect then stands in for its takeover.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.scale import FEW, ScaledPrompts
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate
from lesion.units import Target

Parts = dict[str, list[Target]]

WHOLE, NOTHING = "the whole circuit", "nothing"
_BANDS, _MOST_ROLES = 5, 8
_VERIFIED, _MOST_NAMED = 20, 16
# With none to name, this many leaders are tested all the same.
_UNNAMED = 3
# A unit is named if it takes over this share of the check's threshold by itself.
NAMED = 0.1
_LINKS, _CARRIERS = 3, 6
_LEADING = (1, 2, 4, 8)


def parts_of(roles: Mapping[Target, str]) -> Parts:
    """The roles, or else bands of layers; and each together with all that are later.

    Removing everything would also silence what a backup reads, so the later parts go first.
    """
    members = sorted(roles, key=lambda unit: unit.point)
    names = dict.fromkeys(roles[unit] for unit in members)
    if 1 < len(names) <= _MOST_ROLES:
        groups = {name or "the rest": [unit for unit in members if roles[unit] == name] for name in names}
        groups = dict(sorted(groups.items(), key=lambda item: np.mean([unit.layer for unit in item[1]])))
    elif len(members) <= _BANDS:
        groups = {str(unit): [unit] for unit in members}
    else:
        layers = [list(layer) for _, layer in groupby(members, key=lambda unit: unit.layer)]
        bands = np.array_split(np.arange(len(layers)), min(_BANDS, len(layers)))
        cut = [[unit for index in band for unit in layers[index]] for band in bands]
        groups = {_layers(band): band for band in cut}
    tails = list(accumulate(reversed(groups.values()), lambda later, group: group + later))[::-1]
    parts = {WHOLE: members} | {
        f"{name} and later": tail for name, tail in list(zip(groups, tails, strict=True))[1:-1]
    }
    return parts | (groups if len(groups) > 1 else {})


def _layers(units: Units) -> str:
    first, last = units[0].layer, units[-1].layer
    return f"its members in layer {first}" if first == last else f"its members in layers {first} to {last}"


@dataclass(frozen=True)
class Substitutes:
    """Some outside units, and the part whose loss they may make up for. With no part, one that carries."""

    name: str
    part: Units
    units: Units
    gain: float = 1
    """Removing a part that opposes the answer magnifies whatever helps it, by this. That is no takeover."""
    sign: float = 1
    """−1 for a unit that carries the behaviour's opposite."""


@dataclass(frozen=True)
class Takeover:
    """What a search found on the searched prompts."""

    worst: Substitutes
    """The part that is best made up for. With nothing named, its units are only the best of a poor lot."""
    named: dict[Target, Substitutes]
    """The largest first."""
    table: pd.DataFrame

    def reaching(self, share: float) -> list[Target]:
        """The named units that clearly take over at least this much."""
        sizes = dict(zip(self.table["unit"], self.table["takeover_low"], strict=True))
        return [unit for unit in self.named if sizes[str(unit)] >= share]


def measure(
    ablator: Ablator, prompts: ScaledPrompts, groups: Sequence[Substitutes], progress: Progress = SILENT
) -> Floats:
    """[3, groups, prompts] the takeover, the harm in the intact model, and the harm once the part is gone."""
    bases = [
        (base, ablator.without(backups.units))
        for backups in groups
        for base in (INTACT, ablator.without(backups.part))
    ]
    harms = prompts.harms([(base, base | edits) for base, edits in bases], progress)
    before, after = harms[::2], harms[1::2]
    takeovers = [
        then - (backups.gain if first.mean() > 0 else 1) * first if backups.part else backups.sign * first
        for backups, first, then in zip(groups, before, after, strict=True)
    ]
    return np.stack([np.stack(takeovers), before, after])


def shares(ablator: Ablator, prompts: ScaledPrompts, groups: Sequence[Substitutes]) -> list[Estimate]:
    """Each group's takeover, as a share of the behaviour."""
    return prompts.shares(measure(ablator, prompts, groups)[0]) if groups else []


def search(ablator: Ablator, roles: Mapping[Target, str]) -> Takeover | None:
    """None if nothing is outside."""
    circuit, threshold = list(roles), ablator.options.bands["complete"][1]
    if not (outside := ablator.outside(circuit)):
        return None
    losses = _losses(ablator, parts_of(roles))
    seen = _verified(ablator, _leaders(ablator, losses, outside, _VERIFIED), NAMED * threshold)
    first, later = _clear(seen, NAMED * threshold), {}
    room = min(2 * (_MOST_NAMED - len(first)), _VERIFIED // 2)
    if first and room and (left := {whole: unit for whole, unit in outside.items() if unit not in first}):
        # Those that take over also mask each other, so look once more without them.
        worst = _worst(ablator, _joined([measured.backups for measured in first.values()]))
        masking = _losses(ablator, {worst.name: [*worst.part, *worst.units]})
        again = _verified(ablator, _leaders(ablator, masking, left, room), NAMED * threshold)
        later = _clear(again, NAMED * threshold)
    named = [*first, *later][:_MOST_NAMED]
    chain = _covered(ablator, circuit, named, outside, threshold)
    seen, named = seen | later | chain, [*named, *chain]

    by_name = {loss.name: loss for loss in losses}
    leaders = sorted(named or seen, key=lambda unit: -seen[unit].share.value)[: None if named else _UNNAMED]
    joint = _joined([replace(by_name[seen[unit].backups.name], units=[unit]) for unit in leaders])
    # Takeovers do not add up: removing an early unit can undo a later one's. So the leaders also go alone.
    fewer = [
        replace(each, units=each.units[:n]) for each in joint[:2] for n in _LEADING if n < len(each.units)
    ]
    carriers = _verified(ablator, _carriers(ablator, outside), threshold)
    strongest = max(carriers.values(), key=lambda measured: measured.share.value).backups
    for unit, measured in _clear(carriers, threshold).items():
        if unit not in named or measured.share.value > seen[unit].share.value:
            seen[unit], named = measured, [*named, unit]
    ranked = sorted(seen, key=lambda unit: -seen[unit].share.value)
    rows = [
        {"unit": str(unit), "part": seen[unit].backups.name, "covered": unit in later or unit in chain}
        | seen[unit].share.columns("takeover")
        | {"harm_intact": seen[unit].before, "harm_after": seen[unit].after}
        for unit in ranked
    ]
    groups = {unit: seen[unit].backups for unit in ranked if unit in named}
    return Takeover(_worst(ablator, [*joint, *fewer, strongest]), groups, pd.DataFrame(rows))


class _Measured(NamedTuple):
    """One unit's exact values on the searched prompts, as shares of the behaviour."""

    backups: Substitutes
    share: Estimate
    before: float
    after: float


def _losses(ablator: Ablator, parts: Parts) -> list[Substitutes]:
    """Each part, with no units yet."""
    prompts = ablator.searched.first(FEW)
    left = prompts.left([ablator.without(part) for part in parts.values()]).mean(1) / prompts.whole.value
    return [Substitutes(*part, (), max(1.0, gain)) for part, gain in zip(parts.items(), left, strict=True)]


def _leaders(
    ablator: Ablator, losses: Sequence[Substitutes], outside: Mapping[Target, Target], count: int
) -> list[Substitutes]:
    """The outside units whose estimated effects grow most, each under the part that makes it grow most."""
    before, *afters = ablator.effects([INTACT, *(ablator.without(x.part) for x in losses)], outside).mean(2)
    # The intact effect of a member at a span is mostly the span's, and says nothing of its other positions.
    before *= [outside.get(unit) == unit for unit in ablator.units]
    growths = [after - np.maximum(before, x.gain * before) for after, x in zip(afters, losses, strict=True)]
    growth = np.where([unit in outside for unit in ablator.units], growths, -np.inf)
    order = np.argsort(-growth.max(0), kind="stable")[: min(count, len(outside))]
    return [replace(losses[int(growth[:, i].argmax())], units=[outside[ablator.units[i]]]) for i in order]


def _carriers(ablator: Ablator, outside: Mapping[Target, Target]) -> list[Substitutes]:
    """The outside units with the largest effects in the intact model, and the rests of members at spans."""
    ranked = [outside[unit] for unit in by_size(ablator, outside)]
    wholes, rests = ([u for u in ranked if bool(u.spared) == rest] for rest in (False, True))
    units = [*wholes[:_CARRIERS], *rests[:_VERIFIED]]
    harms = ablator.searched.first(FEW).harms([(INTACT, ablator.without([unit])) for unit in units])
    signs = np.where(harms.mean(1) < 0, -1, 1)
    return [Substitutes(NOTHING, (), [unit], sign=sign) for unit, sign in zip(units, signs, strict=True)]


def by_size(ablator: Ablator, units: Collection[Target]) -> list[Target]:
    """These whole units by their estimated effect in the intact model, either way, largest first."""
    order = largest_first(ablator.carried(units))
    return [unit for index in order if (unit := ablator.units[index]) in units]


def largest_first(harms: Floats) -> list[int]:
    """Of [units, prompts]. A unit counts for its mean effect, and also for effects that cancel in that."""
    return list(np.argsort(-np.abs(harms.mean(1)) - np.abs(harms).mean(1), kind="stable").tolist())


def _verified(ablator: Ablator, groups: Sequence[Substitutes], bar: float) -> dict[Target, _Measured]:
    """Each group's one unit, measured on more prompts for as long as it reaches the bar but may be noise."""
    seen = dict[Target, _Measured]()
    for look in ablator.searched.looks():
        values = measure(ablator, look, groups, ablator.progress.at("Measuring the leaders exactly"))
        found = zip(groups, look.shares(values[0]), *values[1:].mean(-1) / look.whole.value, strict=True)
        seen |= {backups.units[0]: _Measured(backups, *measured) for backups, *measured in found}
        doubts = ((each, seen[each.units[0]].share) for each in groups)
        if not (groups := [each for each, share in doubts if share.low <= 0 and share.value >= bar]):
            break
    return seen


def _clear(seen: Mapping[Target, _Measured], bar: float) -> dict[Target, _Measured]:
    clear = [unit for unit in seen if seen[unit].share.low > 0 and seen[unit].share.value >= bar]
    return {unit: seen[unit] for unit in sorted(clear, key=lambda u: -seen[u].share.value)[:_MOST_NAMED]}


def _joined(groups: Sequence[Substitutes]) -> list[Substitutes]:
    """One group for each part, with its units in their order."""
    joined = dict[str, Substitutes]()
    for backups in groups:
        before = joined[backups.name].units if backups.name in joined else ()
        joined[backups.name] = replace(backups, units=[*before, *backups.units])
    return list(joined.values())


def _worst(ablator: Ablator, groups: Sequence[Substitutes]) -> Substitutes:
    """The one whose units take over most together. The leading few are measured on more prompts."""
    for n, kept in ((FEW, _UNNAMED), (2 * FEW, 1)):
        if len(groups) > kept:
            takeovers = measure(ablator, ablator.searched.first(n), groups)[0].mean(1)
            groups = [groups[index] for index in np.argsort(-takeovers, kind="stable")[:kept]]
    return groups[0]


def _covered(
    ablator: Ablator, circuit: Units, named: Units, outside: Mapping[Target, Target], threshold: float
) -> dict[Target, _Measured]:
    """Backups that have backups. Removing one changes nothing, but its direct effect gives it away.

    They count only if removing the whole chain does harm.
    """
    prompts, chain = ablator.searched.first(FEW), list[Target]()
    for _ in range(_LINKS if ablator.has_gradients else 0):
        known = {*named, *chain}
        bases = [ablator.without([*circuit, *known]), INTACT]
        after, before = ablator.effects(bases, (), direct=True).mean(2)
        left = [unit in outside and outside[unit] not in known for unit in ablator.units]
        growth = (after - before) * left / prompts.whole.value
        order = np.argsort(-growth)[:_MOST_NAMED]
        if not (found := [outside[ablator.units[i]] for i in order if growth[i] > 2 * threshold]):
            break
        chain += found
    if not chain:
        return {}
    backups = replace(_losses(ablator, {WHOLE: [*circuit, *named]})[0], units=chain)
    (share,) = shares(ablator, ablator.searched, [backups])
    return dict.fromkeys(
        chain if share.low > threshold else (), _Measured(backups, share, math.nan, math.nan)
    )
