"""Every check of the audit, and the order in which they run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from lesion.dictionaries.placing import Placed
from lesion.methods.audit import behaviour, members, other_methods, robustness, takeover
from lesion.methods.audit.ablator import Ablator
from lesion.methods.audit.circuit import AuditedCircuit
from lesion.methods.audit.options import THRESHOLDS, AuditOptions, Band
from lesion.methods.audit.prompts import AuditPrompts
from lesion.methods.audit.verdicts import ASKED, FAIL, PASS, Check, skipped
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.part import PartialResult

_RANDOM_SETS_AGAIN = 3
_NO_SCALE = (
    "The intact model does not clearly beat one with everything ablated, so there is no behaviour to explain."
)


@dataclass(frozen=True)
class Audit:
    """All that a check may use."""

    circuit: AuditedCircuit
    prompts: AuditPrompts
    options: AuditOptions
    collateral: Collateral
    dictionary: Placed | None
    done: dict[str, Check] = field(default_factory=dict)
    """The checks that have run so far."""

    @property
    def ablator(self) -> Ablator:
        return self.circuit.ablator

    @property
    def bands(self) -> dict[str, Band]:
        return self.options.bands


def _competent(audit: Audit) -> Check:
    return behaviour.competent(audit.ablator, audit.bands.get("competent"))


def _complete(audit: Audit) -> Check:
    if not audit.circuit.can_search:
        return skipped("One side of the split does not show the behaviour, so no search was made.", owed=True)
    if audit.circuit.backups is None:
        return skipped("The circuit holds every unit of its kinds, so nothing is outside it.")
    return takeover.judged(*audit.circuit.backups, audit.bands["complete"])


def _necessary(audit: Audit) -> Check:
    missing = audit.done["complete"].part.summary.get("missing", [])
    return behaviour.necessary(audit.circuit, audit.bands["necessary"], missing)


def _sufficient(audit: Audit) -> Check:
    return behaviour.sufficient(audit.circuit, audit.bands["sufficient"])


def _minimal(audit: Audit) -> Check:
    return members.minimal(
        audit.ablator, audit.circuit.roles, audit.circuit.parts, audit.bands.get("minimal")
    )


def _specific(audit: Audit) -> Check:
    return behaviour.specific(audit.circuit, audit.collateral, audit.bands["specific"])


def _robust(audit: Audit) -> Check:
    circuit, groups = audit.circuit, audit.prompts.groups
    names = [
        name for name in ("necessary", "sufficient", "complete") if audit.done[name].verdict in (PASS, FAIL)
    ]
    by_group = robustness.by_group(robustness.measures(circuit, names), *groups) if groups else []
    audit.ablator.release()
    given = circuit.units if audit.options.circuit else []
    second = Ablator(audit.ablator.runner, audit.prompts.second, audit.options, given)
    again = robustness.measures(replace(circuit, ablator=second, n_sets=_RANDOM_SETS_AGAIN), names)
    variants = robustness.by_ablation(again, second.ablation) + by_group
    covered = robustness.tried(second.ablation, groups[0] if groups else None, by_group)
    return robustness.robust(audit.done, variants, audit.bands["robust"], covered)


def _retrieval(audit: Audit) -> Check | None:
    needled = audit.prompts.needled
    return other_methods.retrieval(audit.circuit, needled, audit.bands["retrieval"]) if needled else None


def _dictionary(audit: Audit) -> Check | None:
    if audit.dictionary is None:
        return None
    if not audit.ablator.tested.has_scale:
        return skipped(_NO_SCALE, owed=True)
    return other_methods.dictionary(audit.ablator, audit.dictionary, audit.bands["dictionary"])


CHECKS: dict[str, Callable[[Audit], Check | None]] = {
    "competent": _competent,
    "complete": _complete,
    "necessary": _necessary,
    "sufficient": _sufficient,
    "minimal": _minimal,
    "specific": _specific,
    "robust": _robust,
    "retrieval": _retrieval,
    "dictionary": _dictionary,
}
"""In the order that lets them share their passes. One that gives None does not apply, and is not reported.

`probe` is not here, since it runs the model by itself, after these.
"""
_IN_SHARES = ("complete", "necessary", "sufficient", "minimal", "robust")
"""These read their effects as shares of the behaviour, so there must be some."""


def run_checks(audit: Audit) -> dict[str, Check]:
    for name, run in CHECKS.items():
        if not audit.options.wants(name):
            audit.done[name] = ASKED
        elif name in _IN_SHARES and not audit.ablator.tested.has_scale:
            audit.done[name] = skipped(_NO_SCALE, owed=True)
        elif check := run(audit):
            audit.done[name] = check
    return {name: audit.done[name] for name in THRESHOLDS if name in audit.done}


def random_sets(circuit: AuditedCircuit, checks: Mapping[str, Check]) -> PartialResult:
    """Each random set's shares, and how well the sets match the circuit."""
    prompts = circuit.ablator.tested
    controls, size = circuit.controls, len(circuit.units)
    table = pd.DataFrame({"units": [" ".join(map(str, units)) for units in controls.sets]})
    for name, column, values in (
        ("necessary", "lost", circuit.lost),
        ("sufficient", "kept", circuit.kept),
    ):
        if len(checks[name].control.draws):
            table[column] = values(prompts)[1:].mean(1) / prompts.whole.value
    warnings = []
    if controls.short == size:
        warnings.append("No units like the circuit's are left outside it, so there are no random sets.")
    elif controls.short:
        warnings.append(
            f"The circuit has {size} members, and only {size - controls.short} like them are left outside "
            "it. The random sets are that much smaller, and so easier to beat."
        )
    elif controls.mismatched:
        warnings.append(
            f"The circuit's layers have too few other units, so {controls.mismatched} of the {size} in each "
            "random set came from the nearest layers instead."
        )
    return PartialResult(tables={"controls": table} if len(table.columns) > 1 else {}, warnings=warnings)
