"""The causal check: on fresh prompts, do the backups matter more than other units of their layers?"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lesion.methods.backups.setup import Setup
from lesion.methods.common import accuracy
from lesion.methods.common.collateral import RANDOM_SETS, Collateral
from lesion.methods.common.controls import Controls, beside_controls, interval_columns
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Floats
from lesion.units import Target

_AS_DAMAGING = 1
# The share of the backups' damage that must depend on the primaries being gone.
_INTERACTION = 0.1


def obstacle(setup: Setup, backups: list[Target]) -> str | None:
    """Why no causal check can be made, if none can."""
    reasons = (
        (not backups, "there are no backups to test"),
        (not setup.held_out.examples, "no prompts were held out"),
        (not setup.has_held_out, "only one prompt was held out"),
        (len(setup.candidates) < 2 * len(backups), f"too few other {setup.noun}s are left to compare with"),
    )
    return next((reason for impossible, reason in reasons if impossible), None)


def knock_out(
    setup: Setup, backups: list[Target], first_order: list[Target], controls: Controls
) -> PartialResult:
    """`first_order` are as many units as the backups, chosen by their effect in the intact model."""
    primary, bootstrap = setup.primary, setup.held_out.bootstrap
    removed = {"nothing": [], "backups": backups, "primary": primary, "primary+backups": primary + backups}
    removed["primary+first_order"] = primary + first_order
    sets, n = [*removed.values(), *(primary + units for units in controls.sets)], len(removed)
    values = setup.measure([setup.without(units) for units in sets], "Checking on held-out prompts")

    quantities, drops = setup.quantities(values), setup.metric.better * (values.metric[0] - values.metric)
    columns = interval_columns(quantities | {"drop": drops}, bootstrap, controls, n)
    table = pd.DataFrame({"removed": [*removed, "primary+random"], **columns})
    table = table.iloc[[*range(n - 1), n, n - 1]].reset_index(drop=True)
    random_sets = pd.DataFrame({"units": [" ".join(map(str, units)) for units in controls.sets]}).assign(
        **{name: by_prompt[n:].mean(1) for name, by_prompt in quantities.items()}
    )
    summary = _verdict(setup, backups, controls, values.metric[2], values.metric[3], values.metric[n:])
    for name, row in (("backups", 3), ("first_order", 4)):
        summary |= {
            f"metric_without_{name}_too": float(values.metric[row].mean()),
            f"accuracy_without_{name}_too": float(values.correct[row].mean()),
            f"top_choice_without_{name}_too": accuracy.top_share(setup.answer_metric, values.top_choice[row]),
        }
    summary["first_order"] = [str(unit) for unit in first_order]
    drop = columns["drop"]
    recovered = {"primary": drop[2], "with_backups": drop[3], "with_random": drop[n]}
    warnings = list(_cautions(summary, len(backups), setup.noun))
    tables = {"knockout": table, "controls": random_sets}
    return PartialResult({"knockout": summary, "recovered": recovered}, tables, warnings)


def _verdict(
    setup: Setup, backups: list[Target], controls: Controls, before: Floats, after: Floats, random: Floats
) -> dict[str, Any]:
    """From the metric without the primaries, without the backups too, and without each random set too."""
    bootstrap, better = setup.held_out.bootstrap, setup.metric.better
    with_backups, with_random = beside_controls(np.vstack([after, random]), bootstrap, controls)
    higher, lower = (with_random, with_backups) if better > 0 else (with_backups, with_random)
    extra = higher.minus(lower, bootstrap)
    # A unit that always helps is no backup: the damage must be larger once the primaries are gone.
    (interaction,) = beside_controls(setup.interactions([backups], after[None]), bootstrap, None)
    as_damaging = int((better * random.mean(1) <= better * after.mean()).sum())
    needed = _INTERACTION * abs(after.mean() - before.mean())
    if extra.low > 0 and interaction.low > needed and as_damaging <= _AS_DAMAGING:
        verdict = "confirmed"
    else:
        verdict = "contradicted" if extra.high < 0 or interaction.high < 0 else "inconclusive"
    return {
        "verdict": verdict,
        "metric_without_primary": float(before.mean()),
        "metric_without_random_too": with_random.value,
        **extra.columns("extra_damage"),
        **interaction.columns("interaction"),
        "n_controls": len(controls.sets),
        "n_distinct_controls": len(set(map(tuple, controls.sets))),
        "n_controls_as_damaging": as_damaging,
        "n_mismatched": controls.mismatched,
    }


def damage(
    setup: Setup, collateral: Collateral, removed: Mapping[str, list[Target]], controls: Controls | None
) -> pd.DataFrame:
    """The rise in loss on ordinary text, in nats a token: for each set, and for the random ones."""
    random = [setup.primary + units for units in controls.sets[:RANDOM_SETS]] if controls else []
    loss, values = collateral.rises([*removed.values(), *random], setup.searched.replacement)
    rises = interval_columns({"rise": values}, collateral.bootstrap, controls, len(removed))
    names = [*removed, *["primary+random"] * bool(controls)]
    return pd.DataFrame({"removed": names, "loss": loss + np.array(rises["rise"]), **rises})


def _cautions(summary: dict[str, Any], n_backups: int, noun: str) -> Iterator[str]:
    if mismatched := summary["n_mismatched"]:
        yield (
            f"The backups' layers have too few other {noun}s, so {mismatched} of the {n_backups} "
            f"{noun}s in each random set came from the nearest layers instead."
        )
    if (distinct := summary["n_distinct_controls"]) < summary["n_controls"] / 2:
        yield (
            f"The backups' layers gave only {distinct} different random set{'s' * (distinct > 1)}, "
            "so beating them is weaker evidence than usual."
        )
