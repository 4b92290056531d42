"""The circuit under audit, and the measurements that several checks share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from lesion.engine.forward.edits import INTACT
from lesion.methods.audit import takeover
from lesion.methods.audit.ablator import Ablator, ScaledPrompts
from lesion.methods.common.controls import Controls
from lesion.stats.bootstrap import Floats
from lesion.units import Target

_RANDOM_BACKUPS = 6


@dataclass(frozen=True)
class AuditedCircuit:
    """One circuit under one kind of ablation."""

    ablator: Ablator
    roles: Mapping[Target, str]
    threshold: float
    """That of `complete`."""
    n_sets: int = 12
    """Of random units, as controls."""

    @cached_property
    def units(self) -> list[Target]:
        return list(self.roles)

    @cached_property
    def parts(self) -> takeover.Parts:
        return takeover.parts_of(self.roles)

    @cached_property
    def controls(self) -> Controls:
        return self.ablator.controls(self.units, self.units, self.n_sets)

    def lost(self, prompts: ScaledPrompts) -> Floats:
        """[1 + random sets, prompts] the harm of removing the circuit, and of removing each random set."""
        pairs = [(INTACT, self.ablator.without(units)) for units in (self.units, *self.controls.sets)]
        return prompts.harms(pairs, self.ablator.progress.at("Removing the circuit, and random sets"))

    def kept(self, prompts: ScaledPrompts) -> Floats:
        """[1 + random sets, prompts] what is left with the circuit alone, and with each random set alone."""
        edit_sets = [self.ablator.alone(units) for units in (self.units, *self.controls.sets)]
        return prompts.left(edit_sets, self.ablator.progress.at("Running the circuit alone, and random sets"))

    @property
    def can_search(self) -> bool:
        return self.ablator.searched.has_scale and self.ablator.fresh.has_scale

    @cached_property
    def backups(self) -> tuple[takeover.Takeover, Controls] | None:
        """What takes over, and random sets like it. None if no unit is outside."""
        if (found := takeover.search(self.ablator, self.units, self.parts, self.threshold)) is None:
            return None
        return found, self.ablator.controls(found.worst.units, self.units, min(self.n_sets, _RANDOM_BACKUPS))
