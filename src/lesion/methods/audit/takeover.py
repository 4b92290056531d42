"""Does anything outside take over when the circuit, or a part of it, is removed?

A set's takeover is the harm of removing it once the part is gone, less the harm of removing it from the
intact model. It is positive for units that help more, and for those that stop opposing the answer.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT
from lesion.methods.audit.ablator import Ablator, ScaledPrompts, Units
from lesion.methods.common.controls import Controls
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate
from lesion.units import Target

Parts = dict[str, list[Target]]

WHOLE = "the whole circuit"
_BANDS, _MOST_ROLES = 5, 8
_VERIFIED, _MOST_NAMED = 24, 16
# With none to name, this many leaders are tested all the same.
_UNNAMED = 3
# A unit is named if it takes over this share of the check's threshold by itself.
_NAMED = 0.1
_LINKS, _RANDOM_SETS = 3, 6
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
    """Some outside units, and the part whose loss they may make up for."""

    name: str
    part: Units
    units: Units


@dataclass(frozen=True)
class Takeover:
    """What a search found on the searched prompts."""

    ablator: Ablator
    worst: Substitutes
    """The part that is best made up for. With nothing named, its units are only the best of a poor lot."""
    controls: Controls
    """Random sets like its units."""
    named: dict[Target, Substitutes]
    table: pd.DataFrame

    def values(self, prompts: ScaledPrompts, progress: Progress = SILENT) -> Floats:
        """[1 + random sets, prompts] for the worst part."""
        groups = [self.worst, *(replace(self.worst, units=units) for units in self.controls.sets)]
        takeovers: Floats = _measure(self.ablator, prompts, groups, progress)[0]
        return takeovers


def _gain(ablator: Ablator, part: Units) -> float:
    """Removing a part that opposes the answer magnifies whatever helps it. That is no takeover."""
    return max(1.0, ablator.searched.share_left(ablator.without(part)))


def _measure(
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
    gains = np.where(before.mean(1) > 0, [_gain(ablator, backups.part) for backups in groups], 1)
    found: Floats = np.stack([after - gains[:, None] * before, before, after])
    return found


def shares(ablator: Ablator, prompts: ScaledPrompts, groups: Sequence[Substitutes]) -> list[Estimate]:
    """Each group's takeover, as a share of the behaviour."""
    return prompts.shares(_measure(ablator, prompts, groups)[0]) if groups else []


def search(ablator: Ablator, roles: Mapping[Target, str], n_sets: int = 1) -> Takeover | None:
    """None if nothing is outside."""
    circuit, parts, threshold = list(roles), parts_of(roles), ablator.options.bands["complete"][1]
    if not (outside := ablator.outside(circuit)):
        return None
    seen = _leaders(ablator, parts, outside, _VERIFIED, "Measuring the leaders exactly")
    first, later = _clear(seen, threshold), {}
    if first and (left := outside - set(first)):
        # Those that take over also mask each other, so look once more without them.
        worst = _worst(ablator, _joined(parts, [measured.backups for measured in first.values()]))
        masking = {worst.name: [*worst.part, *worst.units]}
        later = _clear(_leaders(ablator, masking, left, _VERIFIED // 2, "Measuring the next ones"), threshold)
    named = [*first, *later][:_MOST_NAMED]
    chain = _covered(ablator, circuit, named, outside, threshold)
    seen, named = seen | later | chain, [*named, *chain]

    ranked = sorted(seen, key=lambda unit: -seen[unit].share.value)
    rows = [
        {"unit": str(unit), "part": seen[unit].backups.name, "covered": unit in named and unit not in first}
        | seen[unit].share.columns("takeover")
        | {"harm_intact": seen[unit].before, "harm_after": seen[unit].after}
        for unit in ranked
    ]
    groups = {unit: seen[unit].backups for unit in ranked if unit in named}
    joint = _joined(parts, list(groups.values()) or [seen[unit].backups for unit in ranked[:_UNNAMED]])
    # Takeovers do not add up: removing an early unit can undo a later one's. So the leaders also go alone.
    fewer = [replace(each, units=each.units[:n]) for each in joint for n in _LEADING if n < len(each.units)]
    worst = _worst(ablator, [*joint, *fewer])
    controls = ablator.controls(worst.units, circuit, min(n_sets, _RANDOM_SETS))
    return Takeover(ablator, worst, controls, groups, pd.DataFrame(rows))


class _Measured(NamedTuple):
    """One unit's exact values on the searched prompts, as shares of the behaviour."""

    backups: Substitutes
    share: Estimate
    before: float
    after: float


def _leaders(
    ablator: Ablator, parts: Parts, outside: set[Target], count: int, doing: str
) -> dict[Target, _Measured]:
    """The outside units whose estimated effects grow most, each under the part that makes it grow most."""
    prompts, progress = ablator.searched, ablator.progress.at("Looking for what takes over")
    before = ablator.effects(INTACT, outside).mean(1)
    growths = [
        ablator.effects(ablator.without(part), outside).mean(1)
        - np.maximum(before, _gain(ablator, part) * before)
        for part in progress.track(parts.values(), len(parts))
    ]
    growth, named = np.where([u in outside for u in ablator.units], growths, -np.inf), list(parts.items())
    order = np.argsort(-growth.max(0), kind="stable")[: min(count, len(outside))]
    groups = [Substitutes(*named[growth[:, index].argmax()], [ablator.units[index]]) for index in order]
    values = _measure(ablator, prompts, groups, ablator.progress.at(doing))
    found = zip(groups, prompts.shares(values[0]), *values[1:].mean(-1) / prompts.whole.value, strict=True)
    return {backups.units[0]: _Measured(backups, *measured) for backups, *measured in found}


def _clear(seen: Mapping[Target, _Measured], threshold: float) -> dict[Target, _Measured]:
    clear = [u for u in seen if seen[u].share.low > 0 and seen[u].share.value >= _NAMED * threshold]
    return {unit: seen[unit] for unit in sorted(clear, key=lambda u: -seen[u].share.value)[:_MOST_NAMED]}


def _joined(parts: Parts, groups: Sequence[Substitutes]) -> list[Substitutes]:
    """One group for each part, with its units in their order."""
    units = defaultdict[str, list[Target]](list)
    for backups in groups:
        units[backups.name] += backups.units
    return [Substitutes(name, parts[name], list(dict.fromkeys(found))) for name, found in units.items()]


def _worst(ablator: Ablator, groups: Sequence[Substitutes]) -> Substitutes:
    """The one whose units take over most together."""
    return groups[int(_measure(ablator, ablator.searched, groups)[0].mean(1).argmax())]


def _covered(
    ablator: Ablator, circuit: Units, named: Units, outside: set[Target], threshold: float
) -> dict[Target, _Measured]:
    """Backups that have backups. Removing one changes nothing, but its direct effect gives it away.

    They count only if removing the whole chain does harm.
    """
    prompts, chain = ablator.searched, list[Target]()
    for _ in range(_LINKS if ablator.has_gradients else 0):
        known = [*named, *chain]
        left, bases = outside - set(known), (ablator.without([*circuit, *known]), INTACT)
        after, before = (ablator.effects(base, (), direct=True).mean(1) for base in bases)
        growth = (after - before) * [unit in left for unit in ablator.units] / prompts.whole.value
        found = [ablator.units[i] for i in np.argsort(-growth)[:_MOST_NAMED] if growth[i] > 2 * threshold]
        if not found:
            break
        chain += found
    if not chain:
        return {}
    backups = Substitutes(WHOLE, [*circuit, *named], chain)
    (share,) = shares(ablator, prompts, [backups])
    return dict.fromkeys(
        chain if share.low > threshold else (), _Measured(backups, share, math.nan, math.nan)
    )
