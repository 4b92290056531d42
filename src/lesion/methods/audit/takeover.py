"""Does anything outside take over when the circuit, or a part of it, is removed?

A set's takeover is the harm of removing it once the part is gone, less the harm of removing it from the
intact model. It is positive for units that help more, and for those that stop opposing the answer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.engine.forward.edits import INTACT
from lesion.methods.audit.ablator import Ablator, ScaledPrompts, Units
from lesion.methods.audit.options import Band
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, judge
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
from lesion.methods.common.screening import Screen
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate
from lesion.units import Target, join

Parts = dict[str, list[Target]]

WHOLE = "the whole circuit"
_BANDS, _MOST_ROLES = 5, 8
_VERIFIED, _MOST_NAMED = 24, 16
# With none to name, this many leaders are tested all the same.
_UNNAMED = 3
# A unit is named if it takes over this share of the check's threshold by itself.
_NAMED = 0.1
_LINKS, _SHOWN = 3, 6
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
    named: dict[Target, Substitutes]
    table: pd.DataFrame

    def values(self, prompts: ScaledPrompts, controls: Controls, progress: Progress = SILENT) -> Floats:
        """[1 + random sets, prompts] for the worst part."""
        groups = [self.worst, *(replace(self.worst, units=units) for units in controls.sets)]
        takeovers: Floats = _measure(self.ablator, prompts, groups, progress)[0]
        return takeovers


def _gain(ablator: Ablator, part: Units) -> float:
    """Removing a part that opposes the answer magnifies whatever helps it. That is no takeover."""
    return max(
        1.0, float(ablator.searched.left([ablator.without(part)]).mean()) / ablator.searched.whole.value
    )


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


def search(ablator: Ablator, circuit: Units, parts: Parts, threshold: float) -> Takeover | None:
    """None if nothing is outside."""
    prompts, outside = ablator.searched, ablator.outside(circuit)
    if not outside:
        return None
    seen = _Growth(ablator, parts, outside).verified(_VERIFIED, "Measuring the leaders exactly")
    named = first = _clear(seen, threshold)
    if named and (left := outside - set(named)):
        # Those that take over also mask each other, so look once more without them.
        worst = _worst(ablator, _joined(parts, [seen[unit].backups for unit in named]))
        growth = _Growth(ablator, {worst.name: [*worst.part, *worst.units]}, left)
        later = growth.verified(_VERIFIED // 2, "Measuring the next ones")
        seen |= {unit: later[unit] for unit in _clear(later, threshold)}
        named = [*named, *_clear(later, threshold)][:_MOST_NAMED]
    if (chain := _covered(ablator, circuit, named, outside, threshold)).units:
        (share,) = prompts.shares(_measure(ablator, prompts, [chain])[0])
        seen |= dict.fromkeys(chain.units, _Measured(chain, share, math.nan, math.nan))
        named = [*named, *chain.units]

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
    fewer = [
        replace(backups, units=backups.units[:n])
        for backups in joint
        for n in _LEADING
        if n < len(backups.units)
    ]
    return Takeover(ablator, _worst(ablator, [*joint, *fewer]), groups, pd.DataFrame(rows))


class _Measured(NamedTuple):
    """One unit's exact values on the searched prompts, as shares of the behaviour."""

    backups: Substitutes
    share: Estimate
    before: float
    after: float


class _Growth(Screen):
    """The outside units, each with the part under whose loss its estimated effect grows most."""

    def __init__(self, ablator: Ablator, parts: Parts, outside: set[Target]) -> None:
        super().__init__(len(ablator.units))
        self._ablator, self._parts, self._n_outside = ablator, list(parts.items()), len(outside)
        before, progress = (
            ablator.effects(INTACT, outside).mean(1),
            ablator.progress.at("Looking for what takes over"),
        )
        growths = [
            ablator.effects(ablator.without(part), outside).mean(1)
            - np.maximum(before, _gain(ablator, part) * before)
            for part in progress.track(parts.values(), len(parts))
        ]
        self._growths = np.where([unit in outside for unit in ablator.units], growths, -np.inf)

    def order(self) -> NDArray[np.intp]:
        return np.argsort(-self._growths.max(0), kind="stable")[: self._n_outside]

    def verified(self, count: int, doing: str) -> dict[Target, _Measured]:
        self._progress, self._seen = self._ablator.progress.at(doing), dict[Target, _Measured]()
        self.verify_leaders(count, self._ablator.seed)
        return self._seen

    def _measure(self, units: list[int]) -> None:
        ablator, prompts = self._ablator, self._ablator.searched
        groups = [
            Substitutes(*self._parts[self._growths[:, unit].argmax()], [ablator.units[unit]])
            for unit in units
        ]
        values = _measure(ablator, prompts, groups, self._progress)
        found = zip(
            groups, prompts.shares(values[0]), *values[1:].mean(-1) / prompts.whole.value, strict=True
        )
        self._seen |= {backups.units[0]: _Measured(backups, *measured) for backups, *measured in found}


def _clear(seen: Mapping[Target, _Measured], threshold: float) -> list[Target]:
    clear = [u for u in seen if seen[u].share.low > 0 and seen[u].share.value >= _NAMED * threshold]
    return sorted(clear, key=lambda unit: -seen[unit].share.value)[:_MOST_NAMED]


def _joined(parts: Parts, groups: Sequence[Substitutes]) -> list[Substitutes]:
    """One group for each part, with its units in their order."""
    return [
        Substitutes(
            name,
            parts[name],
            list(dict.fromkeys(u for backups in groups if backups.name == name for u in backups.units)),
        )
        for name in dict.fromkeys(backups.name for backups in groups)
    ]


def _worst(ablator: Ablator, groups: Sequence[Substitutes]) -> Substitutes:
    """The one whose units take over most together."""
    return groups[int(_measure(ablator, ablator.searched, groups)[0].mean(1).argmax())]


def _covered(
    ablator: Ablator, circuit: Units, named: Units, outside: set[Target], threshold: float
) -> Substitutes:
    """Backups that have backups. Removing one changes nothing, but its direct effect gives it away.

    They count only if removing the whole chain does harm.
    """
    prompts, chain = ablator.searched, list[Target]()
    for _ in range(_LINKS if ablator.has_gradients else 0):
        known = [*named, *chain]
        left, bases = outside - set(known), (ablator.without([*circuit, *known]), INTACT)
        after, before = (ablator.effects(base, (), direct=True).mean(1) for base in bases)
        growth = (after - before) * [unit in left for unit in ablator.units] / prompts.whole.value
        if not (
            found := [
                ablator.units[i] for i in np.argsort(-growth)[:_MOST_NAMED] if growth[i] > 2 * threshold
            ]
        ):
            break
        chain += found
    backups = Substitutes(WHOLE, [*circuit, *named], chain)
    if chain and prompts.shares(_measure(ablator, prompts, [backups])[0])[0].low > threshold:
        return backups
    return replace(backups, units=[])


def judged(found: Takeover, controls: Controls, band: Band) -> Check:
    """The check `complete`: measure again, on fresh prompts, what the search found."""
    ablator, worst = found.ablator, found.worst
    prompts, progress = ablator.fresh, ablator.progress.at("Checking them on held-out prompts")
    effect, control = prompts.compared(found.values(prompts, controls, progress), controls)
    again = prompts.shares(_measure(ablator, prompts, list(found.named.values()))[0]) if found.named else []
    confirmed = {str(unit): share for unit, share in zip(found.named, again, strict=True)}
    verdict, advice, missing = judge(effect, band), "", [u for u, share in confirmed.items() if share.low > 0]
    if verdict == PASS:
        missing = []
    elif verdict == FAIL and (rest := [unit for unit in worst.units if str(unit) not in missing]):
        clear = replace(worst, units=[unit for unit in worst.units if unit not in rest])
        if (
            not clear.units
            or prompts.shares(_measure(ablator, prompts, [clear])[0])[0].value < effect.value / 2
        ):
            missing += map(str, rest)  # They are clear only together.
    # The sentence names only what the advice names.
    shown = [unit for unit in worst.units if str(unit) in missing or not missing][:_SHOWN] or worst.units
    more = len(worst.units) - len(shown)
    reading = (
        f"{join([*shown, f'{more} more'] if more else shown)} take{'s' * (len(worst.units) == 1)} over "
        f"{effect} of the behaviour on the loss of {worst.name}."
    )
    if verdict == PASS:
        made_up = effect if effect.value > 0 else "none"
        reading = (
            f"Nothing was found to take over much: the likeliest units make up {made_up} of the behaviour."
        )
    elif verdict == FAIL and len(control.draws) and effect.minus(control, prompts.bootstrap).low <= 0:
        verdict, reading = INCONCLUSIVE, f"{reading} Random units take over as much."
        advice = "Everything matters more once that part is gone. Try the logit difference, or resampling."
    fresh = [confirmed.get(unit, Estimate()).columns("held_out") for unit in found.table["unit"]]
    table = found.table.join(pd.DataFrame(fresh)).assign(missing=found.table["unit"].isin(missing))
    blind = "The metric has no gradient, so backups that other backups cover completely were not looked for."
    part = PartialResult(
        {"missing": missing}, {"takeover": table}, warnings=[] if ablator.has_gradients else [blind]
    )
    return Check(verdict, reading, advice, effect, control, band, part).advised(
        f"Add {join(missing or worst.units)} to the circuit, and audit again."
    )
