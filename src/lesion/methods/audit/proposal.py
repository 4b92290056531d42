"""Choose a circuit on the searched prompts: propose one, or repair a given one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from lesion.errors import LesionError
from lesion.methods.audit import takeover
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.scale import FEW
from lesion.methods.audit.trials import ACTIVE, UNTESTED, MemberTrials, least_effect
from lesion.methods.audit.verdicts import outside
from lesion.units import Target

CORE, BACKUP = "core", "backup"
_ROUNDS = 3
# The share of the allowed size that the core leaves free for backups.
_ROOM = 0.25
# Fresh prompts will do worse, so what takes over must stay under this share of its threshold.
_MARGIN = 0.7
_ADDED = (1, 2, 4, 8, 16, 24, 32)


class SizeCurve:
    """The circuits that were tried, and how much of the behaviour each keeps alone."""

    def __init__(self, ablator: Ablator) -> None:
        self._ablator, self._prompts = ablator, ablator.searched.first(2 * FEW)
        self.points: list[tuple[str, list[Target]]] = []

    def add(self, step: str, units: Units) -> None:
        self.points.append((step, list(units)))

    def _measure(self, units: Units) -> tuple[float, float]:
        alone = self._ablator.alone(units)
        return self._prompts.share_left(alone), self._prompts.matches([alone])[0].value

    def shortfall(self, units: Units, slack: float = 1 / 3) -> float:
        """How far it is from `sufficient` and `faithful`, when only this much of their slack is allowed."""
        bands = (self._ablator.options.bands[name] for name in ("sufficient", "faithful"))
        misses = []
        for value, (least, most), used in zip(self._measure(units), bands, (slack, 2 * slack), strict=True):
            aim = min(max(1.0, least), most)
            misses.append(outside(value, (aim + used * (least - aim), aim + used * (most - aim))))
        return max(misses)

    def best(self, most: float = math.inf) -> list[Target]:
        """The last point of at most this size that does well enough, or else the one that comes nearest."""
        allowed = [units for _, units in reversed(self.points) if len(units) <= most]
        return min(allowed, key=lambda units: self.shortfall(units, 1 / 2))

    def table(self, chosen: Units) -> pd.DataFrame:
        rows = [(step, len(units), *self._measure(units), units is chosen) for step, units in self.points]
        return pd.DataFrame(rows, columns=["step", "n_units", "kept", "matched", "chosen"])


def propose(ablator: Ablator, most: int) -> tuple[dict[Target, str], pd.DataFrame]:
    """Each member with how it was found, and the size curve."""
    if not ablator.searched.has_scale:
        raise LesionError(
            "The intact model does no better on these prompts than with everything ablated, so there is no "
            "behaviour to find a circuit for. Check the answers, or add counterfactuals."
        )
    curve, threshold = SizeCurve(ablator), ablator.options.bands["complete"][1]
    found = core = _prune(ablator, curve, most)
    for _ in range(_ROUNDS):
        others = takeover.search(ablator, dict.fromkeys(found, "")) if len(found) < most else None
        if not others:
            break
        if takeover.shares(ablator, ablator.searched, [others.worst])[0].high < _MARGIN * threshold:
            break
        if not (added := _worth_adding(ablator, found, others)):
            break
        curve.add("completed", found := [*found, *added][:most])
    trials = _trials(ablator, dict.fromkeys(found, ""))
    found = [unit for unit in found if trials.status(unit) in (ACTIVE, UNTESTED)] or found
    curve.add("trimmed", found)
    chosen = curve.best(most)
    members = sorted(chosen, key=lambda unit: (unit.point, unit.index or 0))
    backups = set(found) - set(core)
    return {unit: BACKUP if unit in backups else CORE for unit in members}, curve.table(chosen)


def _prune(ablator: Ablator, curve: SizeCurve, most: int) -> list[Target]:
    """Ablate the units that matter least, in rounds: to the core's size, and on while the behaviour stays."""
    kept, core = list(ablator.live), math.ceil(most * (1 - _ROOM))
    sizes = [len(kept)]
    while sizes[-1] > 1:
        sizes.append(_next_size(sizes[-1], most))
    ranked = kept
    with ablator.progress.at("Pruning to a circuit").meter(len(sizes)) as advance:
        while len(kept) > 1:
            ranked, size = _ranked(ablator, kept, most), _next_size(len(kept), most)
            advance(1)
            while len(kept) <= core and size < len(kept) and curve.shortfall(ranked[:size]):
                size = (size + len(kept) + 1) // 2
            if size == len(kept):
                break
            # A round that ends early has found the edge, and another would gain little.
            early, kept = size > _next_size(len(kept), most), ranked[:size]
            curve.add("pruned", kept)
            if early:
                break
    # The curve goes on, to show what a smaller circuit would keep.
    for size in (size for size in sizes[1::2] if size < len(kept)):
        curve.add("smaller", ranked[:size])
    return kept


def _next_size(size: int, most: int) -> int:
    if size > most:
        return max(most, size // 4 if size > 1024 else size * 3 // 4)
    return min(size * 3 // 4, size - 1)


def _ranked(ablator: Ablator, kept: list[Target], most: int) -> list[Target]:
    """By the size of each one's effect when these units run alone, largest first.

    Gradients miss what saturates, so exact passes rank the last few dozen.
    """
    whole, prompts = ablator.alone(kept), ablator.searched.first(2 * FEW)
    if len(kept) > max(most, 2 * FEW):
        places = {unit: place for place, unit in enumerate(ablator.units)}
        harms = ablator.effects([whole], set(kept), prompts=prompts)[0][[places[unit] for unit in kept]]
    else:
        pairs = [(whole, ablator.alone([other for other in kept if other != unit])) for unit in kept]
        harms = prompts.harms(pairs)
    return [kept[index] for index in takeover.largest_first(harms)]


def _worth_adding(ablator: Ablator, units: Units, others: takeover.Takeover) -> list[Target]:
    """Those that would also pass `minimal`."""
    return others.reaching(least_effect(ablator, len(units) + len(others.named)))


def _trials(ablator: Ablator, roles: Mapping[Target, str]) -> MemberTrials:
    return MemberTrials(ablator, roles, ablator.searched.first(2 * FEW), least_effect(ablator, len(roles)))


def repair(
    ablator: Ablator, roles: Mapping[Target, str], others: takeover.Takeover | None, *, trim: bool
) -> tuple[list[Target], pd.DataFrame]:
    """Drop what does nothing, add what takes over, then what matters most until the behaviour is back."""
    curve = SizeCurve(ablator)
    curve.add("claimed", units := list(roles))
    if trim:
        trials, least = _trials(ablator, roles), least_effect(ablator, len(roles))
        if weak := [unit for unit in trials.trials if trials.best(unit).size.value < least]:
            units = [unit for unit in units if unit not in weak]
            if units:
                curve.add("trimmed", units)
    if others and others.named and (missing := _worth_adding(ablator, units, others)):
        curve.add("completed", units := _widened(units, missing))
    ranked = takeover.by_size(ablator, ablator.outside(units)) if curve.shortfall(units) else []
    counts: Sequence[int] = _ADDED
    many = len(ranked) > _ADDED[3] and curve.shortfall(units) > 0.5
    if many and curve.shortfall(_widened(units, ranked[: _ADDED[3]])) > 0.25:
        # A few units will not do, so it is worth ranking them better.
        ranked, counts = _by_pruning(ablator, units, ranked), _ADDED[3:]
    for count in (count for count in counts if count < 2 * len(ranked)):
        curve.add("added", _widened(units, ranked[:count]))
        if not curve.shortfall(curve.points[-1][1]):
            break
    chosen = curve.best()
    return chosen, curve.table(chosen)


def _by_pruning(ablator: Ablator, units: Units, ranked: list[Target]) -> list[Target]:
    """Rank the leading outside units again with the rest gone, which unmasks some."""
    places = {unit: place for place, unit in enumerate(ablator.units)}
    for size in (3 * _ADDED[-1], 2 * _ADDED[-1], 3 * _ADDED[-1] // 2):
        if len(ranked) > size:
            harms = ablator.effects([ablator.alone(_widened(units, ranked[:size]))], set(ranked[:size]))[0]
            ranked = [ranked[i] for i in takeover.largest_first(harms[[places[u] for u in ranked[:size]]])]
    return ranked


def _widened(units: Units, added: Units) -> list[Target]:
    """A member at a span gives way to the whole unit."""
    wholes = dict.fromkeys(replace(unit, spared=frozenset()) for unit in added)
    return [*(unit for unit in units if replace(unit, at=None) not in wholes), *wholes]
