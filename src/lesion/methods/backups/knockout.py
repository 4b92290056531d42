"""The causal check: on fresh prompts, do the backups matter more than other units of their layers?"""

import numpy as np
import pandas as pd

from lesion.methods.backups.case import Case
from lesion.methods.common import accuracy
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
from lesion.units import Target

_AS_DAMAGING = 1
# The share of the backups' damage that must depend on the primaries being gone.
_INTERACTION = 0.1


def obstacle(case: Case, backups: list[Target]) -> str | None:
    """Why no causal check can be made, if none can."""
    reasons = (
        (not backups, "there are no backups to test"),
        (not case.held_out, "no prompts were held out"),
        (len(case.held_out) < 2, "only one prompt was held out"),
        (len(case.candidates) < 2 * len(backups), f"too few other {case.noun}s are left to compare with"),
    )
    return next((reason for impossible, reason in reasons if impossible), None)


def knock_out(
    case: Case, backups: list[Target], first_order: list[Target], controls: Controls
) -> PartialResult:
    """`first_order` are as many units as the backups, chosen by their effect in the intact model."""
    primary, bootstrap, better = case.primary, case.bootstrap, case.metric.better
    conditions = {"nothing": [], "backups": backups, "primary": primary, "primary+backups": primary + backups}
    removed = [*conditions.values(), *(primary + units for units in controls.sets), primary + first_order]
    values = case.measure([case.without(units) for units in removed], "Checking on held-out prompts")

    n, draws = len(conditions), {}
    table = pd.DataFrame({"removed": [*conditions, "primary+random", "primary+first_order"]})
    drops = better * (values.metric[0] - values.metric)
    shares = case.shares(values)
    for name, own in {"metric": values.metric, **shares, "drop": drops}.items():
        means = bootstrap.means(own)
        draws[name] = np.vstack([means[:n], controls.pooled(means[n:-1]), means[-1]])
        table[name] = [*own[:n].mean(1), own[n:-1].mean(), own[-1].mean()]
        table[f"{name}_low"], table[f"{name}_high"] = bootstrap.interval(draws[name])

    with_backups, with_random = values.metric[n - 1].mean(), values.metric[n:-1].mean(1)
    low, high = bootstrap.interval(better * (draws["metric"][n] - draws["metric"][n - 1]))
    # A unit that always helps is no backup: the damage must be larger once the primaries are gone.
    (beyond,) = case.interactions([backups], values.metric[n - 1 : n])
    interaction, interaction_low, interaction_high = bootstrap.summarise(beyond)
    as_damaging = int((better * with_random <= better * with_backups).sum())
    needed = _INTERACTION * abs(with_backups - values.metric[n - 2].mean())
    if low > 0 and interaction_low > needed and as_damaging <= _AS_DAMAGING:
        verdict = "confirmed"
    else:
        verdict = "contradicted" if high < 0 or interaction_high < 0 else "inconclusive"
    mismatched, distinct = controls.mismatched, len(set(map(tuple, controls.sets)))
    summary = {
        "verdict": verdict,
        "metric_without_primary": float(values.metric[n - 2].mean()),
        "metric_without_backups_too": float(with_backups),
        "metric_without_random_too": float(with_random.mean()),
        "extra_damage": float(better * (with_random.mean() - with_backups)),
        "extra_damage_low": float(low),
        "extra_damage_high": float(high),
        "interaction": float(interaction),
        "interaction_low": float(interaction_low),
        "interaction_high": float(interaction_high),
        "accuracy_without_backups_too": float(values.correct[n - 1].mean()),
        "top_choice_without_backups_too": accuracy.top_share(case.answer_metric, values.top_choice[n - 1]),
        "n_controls": len(controls.sets),
        "n_distinct_controls": distinct,
        "n_controls_as_damaging": as_damaging,
        "n_mismatched": mismatched,
        "first_order": [str(unit) for unit in first_order],
        "metric_without_first_order_too": float(values.metric[-1].mean()),
        "accuracy_without_first_order_too": float(values.correct[-1].mean()),
        "top_choice_without_first_order_too": accuracy.top_share(case.answer_metric, values.top_choice[-1]),
    }
    random_sets = pd.DataFrame(
        {
            "units": [" ".join(map(str, units)) for units in controls.sets],
            "metric": with_random,
            **{name: own[n:-1].mean(1) for name, own in shares.items()},
        }
    )
    warnings = []
    if mismatched:
        warnings.append(
            f"The backups' layers have too few other {case.noun}s, so {mismatched} of the {len(backups)} "
            f"{case.noun}s in each random set came from the nearest layers instead."
        )
    if distinct < len(controls.sets) / 2:
        warnings.append(
            f"The backups' layers gave only {distinct} different random set{'s' * (distinct > 1)}, "
            "so beating them is weaker evidence than usual."
        )
    by_name = table.set_index("removed")["drop"]
    recovered = {
        "primary": float(by_name["primary"]),
        "with_backups": float(by_name["primary+backups"]),
        "with_random": float(by_name["primary+random"]),
    }
    tables = {"knockout": table, "controls": random_sets}
    return PartialResult({"knockout": summary, "recovered": recovered}, tables, warnings)
