"""Is it used? Run the changes on held-out prompts, and judge each site."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from lesion.data.tokens.examples import Example, Metric
from lesion.engine.forward.edits import INTACT, Edits, Intervention
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import verdicts
from lesion.methods.probes.changes import Plan, Planner
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped

# The 95th percentile of a normal draw's size over its mean: how far one unlucky direction may reach.
_UNLUCKY = 2.46
_ROUNDING = 1e-4
_NEAR = 0.01


def choose(sites: pd.DataFrame, last: str | None, all_sites: bool) -> list[int]:
    """Of the represented sites: all at the last token, and at each other position the most decodable.

    Among near ties that is the earliest, which has most of the model still ahead of it.
    """
    chosen: list[int] = []
    for position, rows in sites[sites["represented"]].groupby("position", sort=False):
        best = rows.index[rows["score"] >= rows["score"].max() - _NEAR][:1]
        chosen += list(rows.index if all_sites or position == last else best)
    return sorted(chosen)


def run_plans(
    runner: Runner,
    examples: Sequence[Example],
    plans: Mapping[str, Plan],
    output: Edits,
    planner: Planner,
    margin: float,
    progress: Progress,
) -> tuple[PartialResult, Floats]:
    """`output` swaps the model's whole output for the donor's. Also gives each effect, [tests, held out].

    An effect is the size of the metric's change, since a donor may push it either way. KL grows as the
    square of a change, so its root is taken.
    """
    tests = [(site, name) for site, plan in plans.items() for name in plan.tests]
    cases = [[plans[site].whole, *plans[site].tests[name]] for site, name in tests]
    distinct = {edits: i for i, edits in enumerate(dict.fromkeys(chain([INTACT, output], *cases)))}
    found = sweep.measure(runner, examples, [Intervention(edits) for edits in distinct], progress)
    check_finite(found.metric)
    sizes = np.abs(found.metric - found.metric[0]) ** (0.5 if examples[0].metric is Metric.KL else 1)
    index = np.array([[distinct[edits] for edits in own] for own in cases])

    held, separation = planner.held, planner.separation
    bootstrap, weights = Grouped(held.groups, held.seed), planner.target.weights(held.rows)
    weighted = sizes * weights
    means, draws = weighted.mean(-1)[index.T], (bootstrap.means(weighted) / bootstrap.means(weights))[index.T]

    def exceeds(arms: list[int], unlucky: float) -> NDArray[np.bool_]:
        """`arms` index the whole swap, the change, the random one and the chance one."""
        contrasts = np.array([[-margin, 1, 0, 0], [0, 1, -1, 0], [0, 1, 0, -unlucky]])
        gaps = contrasts @ means[arms], np.tensordot(contrasts, draws[arms], 1)
        return np.asarray(bootstrap.lower_bound(*gaps, len(tests)).min(0) > 0)

    shares = means[1:] / np.maximum(means[0], 1e-12)
    low, high = bootstrap.interval(draws[1:] / np.maximum(draws[0], 1e-12))
    apart: dict[str, Any] = dict.fromkeys(("apart", "apart_low", "apart_high", "apart_chance"), np.nan)
    separate: Any = not planner.ties.tied
    if separation:
        apart = dict(zip(apart, (shares[3], low[3], high[3], shares[5]), strict=True))
        # This direction may rest on few prompts, whose own quirks it then holds: so Student's 99%.
        separate = exceeds([0, 4, 5, 6], stdtrit(separation.count - 1, 0.995) * np.sqrt(np.pi / 2))
    reference = max(weighted[distinct[output]].mean(), means[0].max())
    floor = _ROUNDING ** (0.5 if examples[0].metric is Metric.KL else 1)
    table = pd.DataFrame(tests, columns=["site", "test"]).assign(
        share=shares[0],
        share_low=low[0],
        share_high=high[0],
        random=shares[1],
        chance=shares[2],
        effect=means[1],
        effect_high=bootstrap.interval(draws[1])[1],
        whole=means[0],
        metric=found.metric[index[:, 1]].mean(-1),
        accuracy=found.correct[index[:, 1]].mean(-1),
        score_before=[plans[site].before for site, _ in tests],
        score_after=[plans[site].after for site, _ in tests],
        matters=means[0] >= max(margin * reference, floor),
        exceeds=exceeds([0, 1, 2, 3], _UNLUCKY),
        **apart,
        separate=separate,
    )
    judged = {site: verdicts.of_site(rows, margin) for site, rows in table.groupby("site", sort=False)}
    table[["verdict", "reason"]] = [judged[site] for site, _ in tests]
    summary: dict[str, Any] = {"reference": float(reference)}
    return PartialResult(summary, {"effects": table}), sizes[index[:, 1]]
