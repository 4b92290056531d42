"""Run the seven checks, in the order that lets them share their passes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from lesion.methods.audit import behaviour, members, robustness, takeover
from lesion.methods.audit.behaviour import Knockouts
from lesion.methods.audit.bench import Bench
from lesion.methods.audit.request import CHECKS, Request
from lesion.methods.audit.robustness import Measure
from lesion.methods.audit.specificity import specific
from lesion.methods.audit.verdicts import FAIL, PASS, Check, skipped
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
from lesion.units import Target

_RANDOM_SETS, _RANDOM_SETS_AGAIN = 12, 3
_RANDOM_BACKUPS = 6
NO_SCALE = (
    "The intact model does not clearly beat one with everything ablated, so there is no behaviour to explain."
)
ASKED = "It was skipped on request."


@dataclass(frozen=True)
class Hearing:
    """One circuit under one kind of ablation."""

    bench: Bench
    roles: Mapping[Target, str]
    threshold: float
    """That of `complete`."""
    n_sets: int = _RANDOM_SETS

    @cached_property
    def parts(self) -> takeover.Parts:
        return takeover.parts_of(self.roles)

    @cached_property
    def knockouts(self) -> Knockouts:
        circuit = list(self.roles)
        return Knockouts(self.bench, circuit, self.bench.controls(circuit, circuit, self.n_sets))

    @property
    def can_search(self) -> bool:
        return self.bench.searched.has_scale and self.bench.fresh.has_scale

    @cached_property
    def takeover(self) -> tuple[takeover.Takeover, Controls] | tuple[None, None]:
        circuit = list(self.roles)
        if (found := takeover.search(self.bench, circuit, self.parts, self.threshold)) is None:
            return None, None
        return found, self.bench.controls(found.worst.units, circuit, min(self.n_sets, _RANDOM_BACKUPS))

    def measures(self, names: Sequence[str]) -> dict[str, Measure]:
        knockouts, tested = self.knockouts, self.bench.tested
        found = {
            "necessary": Measure(tested, knockouts.lost, knockouts.controls),
            "sufficient": Measure(tested, knockouts.kept, knockouts.controls),
        }
        if "complete" in names and self.can_search:
            others, controls = self.takeover
            if others and controls:
                found["complete"] = Measure(
                    self.bench.fresh, lambda own: others.values(own, controls), controls
                )
        return {name: measure for name, measure in found.items() if name in names}


def run_checks(
    hearing: Hearing,
    request: Request,
    collateral: Collateral,
    other: Callable[[], Bench],
    groups: tuple[str, Sequence[str]] | None,
) -> dict[str, Check]:
    """`other` makes the second ablation's bench. `groups` is a column's name, and its value in each row."""
    bench, bands, checks = hearing.bench, request.bands, dict[str, Check]()

    def complete() -> Check:
        if not hearing.can_search:
            return skipped(
                "One side of the split does not show the behaviour, so no search was made.",
                owed=True,
            )
        return takeover.complete(hearing.takeover[0], hearing.takeover[1], bands["complete"])

    def robust() -> Check:
        names = [
            name for name in ("necessary", "sufficient", "complete") if checks[name].verdict in (PASS, FAIL)
        ]
        variants = robustness.by_group(hearing.measures(names), *groups) if groups else []
        bench.release()
        again = Hearing(other(), hearing.roles, hearing.threshold, _RANDOM_SETS_AGAIN)
        covered = robustness.tried(again.bench.ablation, groups[0] if groups else None, variants)
        variants[:0] = robustness.by_ablation(again.measures(names), again.bench.ablation)
        return robustness.robust(checks, variants, bands["robust"], covered)

    runs: dict[str, Callable[[], Check]] = {
        "competent": lambda: behaviour.competent(bench, bands.get("competent")),
        "complete": complete,
        "necessary": lambda: behaviour.necessary(
            hearing.knockouts, bands["necessary"], checks["complete"].part.summary.get("missing", [])
        ),
        "sufficient": lambda: behaviour.sufficient(hearing.knockouts, bands["sufficient"]),
        "minimal": lambda: members.minimal(
            bench,
            hearing.roles,
            hearing.parts,
            bands.get("minimal") or members.default_band(len(hearing.roles)),
        ),
        "specific": lambda: specific(hearing.knockouts, collateral, bands["specific"]),
        "robust": robust,
    }
    for name, run in runs.items():
        if name in request.skipped:
            checks[name] = skipped(ASKED)
        elif name in ("competent", "specific") or bench.tested.has_scale:
            checks[name] = run()
        else:
            checks[name] = skipped(NO_SCALE, owed=True)
    return {name: checks[name] for name in CHECKS}


def random_sets(hearing: Hearing, checks: Mapping[str, Check]) -> PartialResult:
    """Each random set's own shares, and how well the sets match the circuit."""
    knockouts, sample = hearing.knockouts, hearing.bench.tested
    controls, size = knockouts.controls, len(knockouts.circuit)
    table = pd.DataFrame({"units": [" ".join(map(str, units)) for units in controls.sets]})
    for name, column, values in (
        ("necessary", "lost", knockouts.lost),
        ("sufficient", "kept", knockouts.kept),
    ):
        if len(checks[name].control.draws):
            table[column] = values(sample)[1:].mean(1) / sample.whole.value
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
