"""Remove each member in one state of the model after another, until it has clearly mattered in one."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lesion.engine.forward.edits import Edits
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.scale import FEW, ScaledPrompts
from lesion.methods.audit.takeover import WHOLE, Parts, parts_of
from lesion.progress import SILENT
from lesion.stats.estimate import Estimate
from lesion.units import Target

ACTIVE, IDLE, UNCLEAR, UNTESTED = "active", "idle", "unclear", "untested"
_AT_ONCE = 64
"""Members are measured this many at a time, the weakest first, for as long as all of them matter."""


@dataclass(frozen=True)
class ModelState:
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


@dataclass
class MemberTrial:
    """One member in one state."""

    state: ModelState
    harm: Estimate | None = None
    status: str = UNCLEAR

    @property
    def size(self) -> Estimate:
        return size_of(self.harm) if self.harm else Estimate(0)


def size_of(share: Estimate) -> Estimate:
    """A member that works against the answer does something too."""
    size = -share if share.value < 0 else share
    return Estimate(size.value, max(size.low, 0), max(size.high, -size.low), size.draws)


def least_effect(ablator: Ablator, size: int) -> float:
    """By default a quarter of an equal share, from 1 to 5%. With over 50 members, half of an equal share."""
    default = min(max(0.25 / size, 0.01), 0.05, 0.5 / size)
    return ablator.options.bands.get("minimal", (default, math.inf))[0]


class MemberTrials:
    def __init__(self, ablator: Ablator, roles: Mapping[Target, str], prompts: ScaledPrompts, least: float):
        self._ablator, self._prompts, self._least = ablator, prompts, least
        circuit, parts = list(roles), parts_of(roles)
        wholes = [replace(unit, at=None) for unit in circuit]
        places = {unit: place for place, unit in enumerate(ablator.units)}
        bases = [ablator.without(part) for part in ([], *parts.values())]
        screened = np.abs(ablator.effects(bases, set(wholes)).mean(2)).T[[places[unit] for unit in wholes]]
        self.trials: dict[Target, list[MemberTrial]] = {}
        """The first of each member's is in the intact model."""
        order = np.argsort(screened.max(1), kind="stable")
        for first in range(0, len(order), _AT_ONCE):
            for i in sorted(order[first : first + _AT_ONCE]):
                self.trials[circuit[i]] = [
                    *map(MemberTrial, _states(circuit[i], circuit, parts, screened[i, 1:]))
                ]
            self.run()
            if any(self.status(unit) != ACTIVE for unit in self.trials):
                break

    def status(self, unit: Target) -> str:
        found = {trial.status for trial in self.trials.get(unit, ())}
        return next((status for status in (ACTIVE, UNCLEAR, IDLE) if status in found), UNTESTED)

    def best(self, unit: Target) -> MemberTrial:
        return max(self.trials[unit], key=lambda trial: (trial.status == ACTIVE, trial.size.value))

    def run(self, only: Target | None = None) -> None:
        """Go on with each member that is still unclear."""
        for look in self._prompts.looks():
            units = [unit for unit in self.trials if self.status(unit) == UNCLEAR and only in (None, unit)]
            queues = {unit: self._queue(unit, look) for unit in units}
            progress = self._ablator.progress.at("Removing each member")
            while turn := {unit: trial for unit, queue in queues.items() if (trial := next(queue, None))}:
                pairs = [trial.state.pair(self._ablator, unit) for unit, trial in turn.items()]
                harms, progress = look.harms(pairs, progress), SILENT
                for trial, harm in zip(turn.values(), look.shares(harms), strict=True):
                    self._record(trial, harm, look)

    def _record(self, trial: MemberTrial, harm: Estimate, look: ScaledPrompts) -> None:
        size, trial.harm = size_of(self._prompts.decisive(look, harm)), harm
        # A few prompts can show that a member matters, but may hold none of those on which it does.
        enough = look is self._prompts or len(look.examples) > 1.5 * FEW
        if size.low >= self._least:
            trial.status = ACTIVE
        elif size.high < self._least and enough:
            trial.status = IDLE

    def _queue(self, unit: Target, look: ScaledPrompts) -> Iterator[MemberTrial]:
        """The most promising first. One that only lacks prompts waits for the next look."""
        trials = sorted(self.trials[unit], key=lambda trial: -trial.size.value)
        # Once all have been tried, a member that may be active is followed in its best two states only.
        tried = all(trial.harm for trial in trials) and trials[0].size.value >= self._least
        for trial in trials[: 2 if tried else None]:
            if trial.status == UNCLEAR:
                yield trial
                promising = look is not self._prompts and trial.size.value >= 3 * self._least
                if trial.status == ACTIVE or promising:
                    return


def _states(unit: Target, circuit: Units, parts: Parts, screened: np.ndarray) -> Iterator[ModelState]:
    """Those most likely to show an effect come first. `screened` is [parts] the estimate without each."""
    yield ModelState("intact")
    sizes = dict(zip(parts, screened, strict=True))
    if apart := [name for name, part in parts.items() if unit not in part]:
        name = max(apart, key=sizes.__getitem__)
        yield ModelState(f"without {name}", parts[name])
    yield ModelState("circuit alone", alone=circuit)
    holding = [name for name, part in reversed(parts.items()) if unit in part and len(part) > 1]
    for name in dict.fromkeys([*holding[:2], *holding[-1:]]):
        yield ModelState(f"without the rest of {'the circuit' if name == WHOLE else name}", parts[name])
