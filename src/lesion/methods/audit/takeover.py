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

from lesion.engine.forward.edits import INTACT
from lesion.methods.audit.bench import Bench, Sample, Units
from lesion.methods.audit.request import Band
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, judge, skipped
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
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
        layers = [list(own) for _, own in groupby(members, key=lambda unit: unit.layer)]
        bands = np.array_split(np.arange(len(layers)), min(_BANDS, len(layers)))
        cut = [[unit for index in band for unit in layers[index]] for band in bands]
        groups = {_layers(own): own for own in cut}
    tails = list(accumulate(reversed(groups.values()), lambda later, own: own + later))[::-1]
    parts = {WHOLE: members} | {
        f"{name} and later": tail for name, tail in list(zip(groups, tails, strict=True))[1:-1]
    }
    return parts | (groups if len(groups) > 1 else {})


def _layers(units: Units) -> str:
    first, last = units[0].layer, units[-1].layer
    return f"its members in layer {first}" if first == last else f"its members in layers {first} to {last}"


@dataclass(frozen=True)
class Case:
    """Some outside units, and the part whose loss they may make up for."""

    name: str
    part: Units
    units: Units


@dataclass(frozen=True)
class Takeover:
    """What a search found on the searched prompts."""

    bench: Bench
    worst: Case
    """The part that is best made up for. With nothing named, its units are only the best of a poor lot."""
    named: dict[Target, Case]
    table: pd.DataFrame

    def values(self, sample: Sample, controls: Controls, progress: Progress = SILENT) -> Floats:
        """[1 + random sets, prompts] for the worst part."""
        cases = [self.worst, *(replace(self.worst, units=units) for units in controls.sets)]
        takeovers: Floats = _measure(self.bench, sample, cases, progress)[0]
        return takeovers


def _gain(bench: Bench, part: Units) -> float:
    """Removing a part that opposes the answer magnifies whatever helps it. That is no takeover."""
    return max(1.0, float(bench.searched.left([bench.without(part)]).mean()) / bench.searched.whole.value)


def _measure(bench: Bench, sample: Sample, cases: Sequence[Case], progress: Progress = SILENT) -> Floats:
    """[3, cases, prompts] the takeover, the harm in the intact model, and the harm once the part is gone."""
    bases = [(own, bench.without(case.units)) for case in cases for own in (INTACT, bench.without(case.part))]
    harms = sample.harms([(base, base | edits) for base, edits in bases], progress)
    before, after = harms[::2], harms[1::2]
    gains = np.where(before.mean(1) > 0, [_gain(bench, case.part) for case in cases], 1)
    found: Floats = np.stack([after - gains[:, None] * before, before, after])
    return found


def search(bench: Bench, circuit: Units, parts: Parts, threshold: float) -> Takeover | None:
    """None if nothing is outside."""
    sample, outside = bench.searched, set(bench.outside(circuit))
    if not outside:
        return None
    seen = _verify(bench, _leaders(bench, parts, outside, _VERIFIED), "Measuring the leaders exactly")
    named = first = _clear(seen, threshold)
    if named and (left := outside - set(named)):
        # Those that take over also mask each other, so look once more without them.
        worst = _worst(bench, _joined(parts, [seen[unit].case for unit in named]))
        leaders = _leaders(bench, {worst.name: [*worst.part, *worst.units]}, left, _VERIFIED // 2)
        later = _verify(bench, leaders, "Measuring the next ones")
        seen |= {unit: later[unit] for unit in _clear(later, threshold)}
        named = [*named, *_clear(later, threshold)][:_MOST_NAMED]
    if (chain := _covered(bench, circuit, named, outside, threshold)).units:
        (share,) = sample.shares(_measure(bench, sample, [chain])[0])
        seen |= dict.fromkeys(chain.units, _Seen(chain, share, math.nan, math.nan))
        named = [*named, *chain.units]

    ranked = sorted(seen, key=lambda unit: -seen[unit].share.value)
    rows = [
        {"unit": str(unit), "part": own.case.name, "covered": unit in named and unit not in first}
        | own.share.columns("takeover")
        | {"harm_intact": own.before, "harm_after": own.after}
        for unit, own in ((unit, seen[unit]) for unit in ranked)
    ]
    cases = {unit: seen[unit].case for unit in ranked if unit in named}
    joint = _joined(parts, list(cases.values()) or [seen[unit].case for unit in ranked[:_UNNAMED]])
    # Takeovers do not add up: removing an early unit can undo a later one's. So the leaders also go alone.
    fewer = [replace(case, units=case.units[:n]) for case in joint for n in _LEADING if n < len(case.units)]
    return Takeover(bench, _worst(bench, [*joint, *fewer]), cases, pd.DataFrame(rows))


class _Seen(NamedTuple):
    """One unit's exact values on the searched prompts, as shares of the behaviour."""

    case: Case
    share: Estimate
    before: float
    after: float


def _verify(bench: Bench, cases: Sequence[Case], stage: str) -> dict[Target, _Seen]:
    sample = bench.searched
    values = _measure(bench, sample, cases, bench.progress.at(stage))
    found = zip(cases, sample.shares(values[0]), *values[1:].mean(-1) / sample.whole.value, strict=True)
    return {case.units[0]: _Seen(case, *own) for case, *own in found}


def _clear(seen: Mapping[Target, _Seen], threshold: float) -> list[Target]:
    clear = [u for u, own in seen.items() if own.share.low > 0 and own.share.value >= _NAMED * threshold]
    return sorted(clear, key=lambda unit: -seen[unit].share.value)[:_MOST_NAMED]


def _joined(parts: Parts, cases: Sequence[Case]) -> list[Case]:
    """One case for each part, with its units in their order."""
    return [
        Case(
            name,
            parts[name],
            list(dict.fromkeys(u for case in cases if case.name == name for u in case.units)),
        )
        for name in dict.fromkeys(case.name for case in cases)
    ]


def _worst(bench: Bench, cases: Sequence[Case]) -> Case:
    """The one whose units take over most together."""
    return cases[int(_measure(bench, bench.searched, cases)[0].mean(1).argmax())]


def _leaders(bench: Bench, parts: Parts, outside: set[Target], count: int) -> list[Case]:
    """The units that the screen puts first, each with the part under which it grows most."""
    gains = {name: _gain(bench, part) for name, part in parts.items()}
    before, stage = bench.effects(INTACT, outside).mean(1), bench.progress.at("Looking for what takes over")
    growths = [
        bench.effects(bench.without(part), outside).mean(1) - np.maximum(before, gains[name] * before)
        for name, part in stage.track(parts.items(), len(parts))
    ]
    growth, cases = np.where([unit in outside for unit in bench.units], growths, -np.inf), list(parts.items())
    order = np.argsort(-growth.max(0), kind="stable")[: min(count, len(outside))]
    return [Case(*cases[growth[:, index].argmax()], [bench.units[index]]) for index in order]


def _covered(bench: Bench, circuit: Units, named: Units, outside: set[Target], threshold: float) -> Case:
    """Backups that have backups. Removing one changes nothing, but its direct effect gives it away.

    They count only if removing the whole chain does harm.
    """
    sample, chain = bench.searched, list[Target]()
    for _ in range(_LINKS if bench.has_gradients else 0):
        known = [*named, *chain]
        left, bases = outside - set(known), (bench.without([*circuit, *known]), INTACT)
        after, before = (bench.effects(base, (), direct=True).mean(1) for base in bases)
        growth = (after - before) * [unit in left for unit in bench.units] / sample.whole.value
        if not (
            found := [bench.units[i] for i in np.argsort(-growth)[:_MOST_NAMED] if growth[i] > 2 * threshold]
        ):
            break
        chain += found
    case = Case(WHOLE, [*circuit, *named], chain)
    if chain and sample.shares(_measure(bench, sample, [case])[0])[0].low > threshold:
        return case
    return replace(case, units=[])


def complete(found: Takeover | None, controls: Controls | None, band: Band) -> Check:
    if found is None or controls is None:
        return skipped("The circuit holds every unit of its kinds, so nothing is outside it.")
    bench, worst = found.bench, found.worst
    sample, stage = bench.fresh, bench.progress.at("Checking them on held-out prompts")
    effect, control = sample.compared(found.values(sample, controls, stage), controls)
    again = sample.shares(_measure(bench, sample, list(found.named.values()))[0]) if found.named else []
    confirmed = {str(unit): share for unit, share in zip(found.named, again, strict=True)}
    verdict, advice, missing = judge(effect, band), "", [u for u, share in confirmed.items() if share.low > 0]
    if verdict == PASS:
        missing = []
    elif verdict == FAIL and (rest := [unit for unit in worst.units if str(unit) not in missing]):
        clear = replace(worst, units=[unit for unit in worst.units if unit not in rest])
        if not clear.units or sample.shares(_measure(bench, sample, [clear])[0])[0].value < effect.value / 2:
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
    elif (
        verdict == FAIL
        and len(control.draws)
        and sample.bootstrap.interval(effect.draws - control.draws)[0] <= 0
    ):
        verdict, reading = INCONCLUSIVE, f"{reading} Random units take over as much."
        advice = "Everything matters more once that part is gone. Try the logit difference, or resampling."
    fresh = [confirmed.get(unit, Estimate()).columns("held_out") for unit in found.table["unit"]]
    table = found.table.join(pd.DataFrame(fresh)).assign(missing=found.table["unit"].isin(missing))
    blind = "The metric has no gradient, so backups that other backups cover completely were not looked for."
    part = PartialResult(
        {"missing": missing}, {"takeover": table}, warnings=[] if bench.has_gradients else [blind]
    )
    return Check(verdict, reading, advice, effect, control, band, part).advised(
        f"Add {join(missing or worst.units)} to the circuit, and audit again."
    )
