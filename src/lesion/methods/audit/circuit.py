"""The circuit under audit, and the measurements that several checks share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from lesion.data.circuits.edge_names import nodes_of
from lesion.dictionaries.placing import Placed
from lesion.methods.audit import takeover
from lesion.methods.audit.ablator import Ablator
from lesion.methods.audit.options import AuditOptions
from lesion.methods.audit.prompts import AuditPrompts
from lesion.methods.audit.scale import ScaledPrompts
from lesion.methods.audit.verdicts import Check
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import Controls
from lesion.units import Target


@dataclass(frozen=True)
class Audit:
    """One circuit under one kind of ablation, with all that a check may use."""

    options: AuditOptions
    prompts: AuditPrompts
    ablator: Ablator
    roles: Mapping[Target, str]
    tested: ScaledPrompts
    """The prompts that did not choose the circuit."""
    collateral: Collateral
    dictionary: Placed | None
    done: dict[str, Check] = field(default_factory=dict)
    """The checks that have run so far."""

    @cached_property
    def units(self) -> list[Target]:
        return list(self.roles)

    @cached_property
    def controls(self) -> Controls:
        return self.ablator.controls(self.units, self.units)

    @cached_property
    def nodes(self) -> list[Target]:
        """The members, or the heads and MLPs that they join if they are edges."""
        return nodes_of(self.units)

    @cached_property
    def node_controls(self) -> Controls:
        if self.nodes == self.units:
            return self.controls
        model = self.ablator.runner.model
        return self.ablator.matched(
            self.nodes, [unit for kind in self.ablator.kinds for unit in model.units(kind)]
        )

    @property
    def can_search(self) -> bool:
        return self.ablator.searched.has_scale and self.ablator.fresh.has_scale

    @cached_property
    def backups(self) -> takeover.Takeover | None:
        """None if no search can be made, or if no unit is outside."""
        return takeover.search(self.ablator, self.roles) if self.can_search else None
