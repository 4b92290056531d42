"""All the causal checks of a set of backups."""

import numpy as np

from lesion.methods.backups import knockout, mechanism
from lesion.methods.backups.collateral import damage
from lesion.methods.backups.search import Search
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.part import PartialResult
from lesion.units import Target

_NOT_RUN = PartialResult(dict.fromkeys(("recovered", "wake_up", "hand_off", "freezing", "collateral")))


def check_backups(search: Search, backups: list[Target], collateral: Collateral) -> PartialResult:
    case = search.case
    if reason := knockout.obstacle(case, backups):
        return PartialResult({"knockout": {"verdict": "skipped", "reason": reason}}) | _NOT_RUN
    by_single = np.argsort(-search.energies[0].mean(1), kind="stable")
    first_order = [case.candidates[index] for index in by_single[: len(backups)]]
    controls = case.controls(backups)
    part = _NOT_RUN | knockout.knock_out(case, backups, first_order, controls)
    for check in (mechanism.wake_up, mechanism.hand_off, mechanism.freeze):
        part |= check(case, backups, controls)

    added = {"primary": [], "primary+backups": backups, "primary+first_order": first_order}
    table = damage(case, collateral, {name: case.primary + units for name, units in added.items()}, controls)
    names = ("primary", "with_backups", "with_first_order", "with_random")
    summary = {"text": collateral.source} | dict(zip(names, table["rise"].tolist(), strict=True))
    return part | PartialResult({"collateral": summary}, {"collateral": table})
