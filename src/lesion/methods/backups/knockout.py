"""The causal check: on fresh prompts, do the backups matter more than other heads of their layers?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.examples import Example
from lesion.engine import sweep
from lesion.engine.edits import Replacement, ablate
from lesion.engine.runner import Runner
from lesion.engine.work import Trial
from lesion.methods.study import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import DRAWS, Bootstrap
from lesion.stats.controls import matched_heads
from lesion.stats.seeds import stream
from lesion.units import Head

_CONTROLS = 40
_AS_DAMAGING = 1
# The share of the backups' damage that must depend on the primaries being gone.
_INTERACTION = 0.1


@dataclass(frozen=True)
class Knockout:
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def knock_out(
    runner: Runner,
    examples: Sequence[Example],
    primary: list[Head],
    backups: list[Head],
    replacement: Replacement,
    seed: int,
    progress: Progress,
) -> Knockout:
    pool = [head for head in runner.model.heads if head not in primary + backups]
    for impossible, reason in (
        (not backups, "there are no backups to test"),
        (not examples, "no prompts were held out"),
        (len(examples) < 2, "only one prompt was held out"),
        (len(pool) < len(backups), "too few other heads are left to compare with"),
    ):
        if impossible:
            return Knockout({"verdict": "skipped", "reason": reason})

    conditions = {"nothing": [], "backups": backups, "primary": primary, "primary+backups": primary + backups}
    controls = [matched_heads(backups, pool, stream(seed, "controls", draw)) for draw in range(_CONTROLS)]
    removed = [*conditions.values(), *(primary + heads for heads, _ in controls)]
    trials = [Trial(ablate(heads, replacement)) for heads in removed]
    values = sweep.measure(runner, examples, trials, progress.at("Checking on held-out prompts"))
    check_finite(values.metric)

    bootstrap, n = Bootstrap([example.row for example in examples], seed), len(conditions)
    # The random sets are a sample too, so the intervals resample them along with the prompts.
    mixture = stream(seed, "control weights").dirichlet(np.ones(_CONTROLS), size=DRAWS).T
    table = pd.DataFrame({"removed": [*conditions, "primary+random"]})
    draws = {}
    for name, per_prompt in (("metric", values.metric), ("accuracy", values.correct)):
        means = bootstrap.means(per_prompt)
        draws[name] = np.vstack([means[:n], (means[n:] * mixture).sum(0)])
        table[name] = [*per_prompt[:n].mean(1), per_prompt[n:].mean()]
        table[f"{name}_low"], table[f"{name}_high"] = bootstrap.interval(draws[name])

    better = examples[0].metric.better
    with_backups, with_random = values.metric[n - 1].mean(), values.metric[n:].mean(1)
    low, high = bootstrap.interval(better * (draws["metric"][n] - draws["metric"][n - 1]))
    # A head that always helps is no backup: the damage must be larger once the primaries are gone.
    contrast = better * np.array([-1.0, 1.0, 1.0, -1.0])
    interaction, interaction_low, interaction_high = bootstrap.summarise(contrast @ values.metric[:n])
    as_damaging = int((better * with_random <= better * with_backups).sum())
    needed = _INTERACTION * abs(with_backups - values.metric[n - 2].mean())
    if low > 0 and interaction_low > needed and as_damaging <= _AS_DAMAGING:
        verdict = "confirmed"
    else:
        verdict = "contradicted" if high < 0 or interaction_high < 0 else "inconclusive"
    mismatched, distinct = controls[0][1], len({tuple(heads) for heads, _ in controls})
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
        "n_controls": _CONTROLS,
        "n_distinct_controls": distinct,
        "n_controls_as_damaging": as_damaging,
        "n_mismatched": mismatched,
    }
    random_sets = pd.DataFrame(
        {
            "units": [" ".join(map(str, heads)) for heads, _ in controls],
            "metric": with_random,
            "accuracy": values.correct[n:].mean(1),
        }
    )
    warnings = []
    if mismatched:
        warnings.append(
            f"The backups' layers have too few other heads, so {mismatched} of the {len(backups)} heads in "
            "each random set came from the nearest layers instead."
        )
    if distinct < _CONTROLS / 2:
        warnings.append(
            f"The backups' layers gave only {distinct} different random set{'s' * (distinct > 1)}, "
            "so beating them is weaker evidence than usual."
        )
    return Knockout(summary, {"knockout": table, "controls": random_sets}, tuple(warnings))
