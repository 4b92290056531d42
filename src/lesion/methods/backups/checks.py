"""All the causal checks of a set of backups."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lesion.methods.backups import knockout, mechanism
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.methods.common.collateral import RANDOM_SETS, Collateral
from lesion.methods.common.controls import Controls, beside_controls
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import as_columns
from lesion.units import Target

_NOT_RUN = PartialResult(dict.fromkeys(("recovered", "wake_up", "hand_off", "freezing", "collateral")))


def check_backups(search: Search, backups: list[Target], collateral: Collateral) -> PartialResult:
    setup = search.setup
    if reason := knockout.obstacle(setup, backups):
        return PartialResult({"knockout": {"verdict": "skipped", "reason": reason}}) | _NOT_RUN
    by_single = np.argsort(-search.energies[0].mean(1), kind="stable")
    first_order = [setup.candidates[index] for index in by_single[: len(backups)]]
    controls = setup.controls(backups)
    part = _NOT_RUN | knockout.knock_out(setup, backups, first_order, controls)
    for check in (mechanism.wake_up, mechanism.hand_off, mechanism.freeze):
        part |= check(setup, backups, controls)

    added = {"primary": [], "primary+backups": backups, "primary+first_order": first_order}
    table = damage(
        setup, collateral, {name: setup.primary + units for name, units in added.items()}, controls
    )
    names = ("primary", "with_backups", "with_first_order", "with_random")
    summary = {"text": collateral.source} | dict(zip(names, table["rise"].tolist(), strict=True))
    return part | PartialResult({"collateral": summary}, {"collateral": table})


def damage(
    setup: Setup, collateral: Collateral, removed: Mapping[str, list[Target]], controls: Controls | None
) -> pd.DataFrame:
    """The rise in loss on ordinary text, in nats a token: for each set, and for the random ones."""
    random = [setup.primary + units for units in controls.sets[:RANDOM_SETS]] if controls else []
    loss, values = collateral.rises([*removed.values(), *random], setup.searched.replacement)
    rises = as_columns("rise", beside_controls(values, collateral.bootstrap, controls, len(removed)))
    names = [*removed, *["primary+random"] * bool(controls)]
    return pd.DataFrame({"removed": names, "loss": loss + np.array(rises["rise"]), **rises})
