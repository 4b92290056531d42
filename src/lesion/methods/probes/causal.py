"""Is it used? Run the changes on held-out prompts, and judge each site."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import verdicts
from lesion.methods.probes.changes import Planner
from lesion.methods.probes.inputs import ProbeData
from lesion.methods.probes.options import ProbeOptions
from lesion.methods.probes.stream import Values
from lesion.stats.bootstrap import Floats, Grouped

# The 95th percentile of a normal draw's size over its mean: how far one unlucky direction may reach.
_UNLUCKY = 2.46
_ROUNDING = 1e-4
_NEAR = 0.01


def measure_use(
    held_out: Evaluator, planner: Planner, values: Values, decoded: PartialResult, options: ProbeOptions
) -> PartialResult:
    """Swap and erase the target where `decode` found it. `values` is [sites, prompts, width].

    An effect is the size of the metric's change, since a donor may push it either way. KL grows as the
    square of a change, so its root is taken.
    """
    data, sites, at, margin = planner.data, decoded.tables["sites"], options.progress.at, options.margin
    chosen, threshold = _choose(sites, data, options.all_sites), decoded.summary["shuffled_best"]
    tests = [(sites["site"][i], plan) for i in chosen for plan in planner.at_site(data.sites[i], values[i])]
    represented = {data.sites[i]: values[i] for i in np.flatnonzero(sites["represented"])}
    across = planner.across_layers(held_out.runner, represented, threshold, at("Erasing across layers"))
    names, plans = zip(*tests, (verdicts.ACROSS, across), strict=True)
    edit_sets = [INTACT, planner.swap_output(held_out.runner, values), *chain(*(plan.arms for plan in plans))]
    found = held_out.measure(edit_sets, at(f"Testing {len(chosen)} sites"))

    def by_arm(measured: Floats) -> Floats:
        """[arms, tests, held out]. Arm 0 swaps the whole site."""
        return measured[2:].reshape(len(plans), -1, len(data.held)).swapaxes(0, 1)

    power, weights = 0.5 if data.examples[0].metric is Metric.KL else 1, data.target.weights(data.held.rows)
    sizes = np.abs(found.metric - found.metric[0]) ** power
    weighted = sizes * weights
    whole = by_arm(weighted)[0].mean(-1)
    reference = float(max(weighted[1].mean(), whole.max()))
    outcomes = {
        "metric": by_arm(found.metric)[1].mean(-1),
        "accuracy": by_arm(found.correct)[1].mean(-1),
        "score_before": [plan.before for plan in plans],
        "score_after": [plan.after for plan in plans],
        "matters": whole >= max(margin * reference, _ROUNDING**power),
    }
    shares, beyond = _against_controls(by_arm(weighted), weights, planner, margin)
    table = pd.DataFrame({"site": names, "test": [plan.test for plan in plans]} | shares | outcomes | beyond)
    rows = data.distinct.rows[data.held.rows]
    return PartialResult(
        {"reference": reference},
        {"effects": verdicts.of_tests(table, margin)},
        arrays={"effects": by_arm(sizes)[1], "rows": rows, "donors": rows[data.donors]},
    )


def _choose(sites: pd.DataFrame, data: ProbeData, all_sites: bool) -> list[int]:
    """Of the represented sites: all at the last token, and at each other position the most decodable.

    Among near ties that is the earliest, which has most of the model still ahead of it.
    """
    chosen, last = list[int](), [position.name for position in data.positions if position.is_last]
    for position, rows in sites[sites["represented"]].groupby("position", sort=False):
        best = rows.index[rows["score"] >= rows["score"].max() - _NEAR][:1]
        chosen += list(rows.index if all_sites or position in last else best)
    return sorted(chosen)


def _against_controls(
    weighted: Floats, weights: Floats, planner: Planner, margin: float
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Columns for the effects' sizes, and for whether they beat the margin and the controls.

    `weighted` is [arms, tests, held out] effects, times the [held out] `weights`.
    """
    bootstrap = Grouped(planner.data.held.groups, planner.data.held.seed)
    means, draws = weighted.mean(-1), bootstrap.means(weighted) / bootstrap.means(weights)

    def exceeds(arms: list[int], unlucky: float) -> NDArray[np.bool_]:
        """`arms` index the whole swap, the change, the random one and the chance one."""
        contrasts = np.array([[-margin, 1, 0, 0], [0, 1, -1, 0], [0, 1, 0, -unlucky]])
        gaps = contrasts @ means[arms], np.tensordot(contrasts, draws[arms], 1)
        return np.asarray(bootstrap.lower_bound(*gaps, means.shape[1]).min(0) > 0)

    shares = means / np.maximum(means[0], 1e-12)
    low, high = bootstrap.interval(draws / np.maximum(draws[0], 1e-12))
    apart: dict[str, Any] = dict.fromkeys(verdicts.APART, np.nan)
    separate: Any = not planner.ties.tied
    if separation := planner.ties.separation:
        apart = dict(zip(apart, (shares[4], low[4], high[4], shares[6]), strict=True))
        # This direction may rest on few prompts, and then holds their quirks: so Student's 99%.
        separate = exceeds([0, 4, 5, 6], stdtrit(separation.count - 1, 0.995) * np.sqrt(np.pi / 2))
    sizes = {"share": shares[1], "share_low": low[1], "share_high": high[1]}
    sizes |= {"random": shares[2], "chance": shares[3]}
    sizes |= {"effect": means[1], "effect_high": bootstrap.interval(draws[1])[1], "whole": means[0]}
    return sizes, {"exceeds": exceeds([0, 1, 2, 3], _UNLUCKY), **apart, "separate": separate}
