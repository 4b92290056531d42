"""Held-out perplexity against sparsity, for each order of removal."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from lesion.data.corpus.windows import resampling
from lesion.data.tokens.examples import Tokens
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.likelihood import losses
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.pruning.compensation import Compensation
from lesion.methods.pruning.options import PruneOptions
from lesion.stats.bootstrap import Floats
from lesion.units import Target

OURS = "sequential"
RANDOM = "random"
# Our curve is measured at this many sparsities, and the others at the last of them.
_STEPS = 3


def measure_curves(
    runner: Runner,
    windows: Sequence[Tokens],
    orders: Mapping[tuple[str, Compensation], Sequence[Sequence[Target]]],
    options: PruneOptions,
) -> PartialResult:
    """The table `curve`, and the losses by window behind its rows, in nats a token.

    `orders` holds the heads that each method removes, in each of its draws. Losses are averaged over the
    draws. Ratios are of perplexities, paired by window.
    """
    dense = losses(runner, windows, [INTACT], options.progress.at("Measuring the dense model"))[0]
    found: dict[tuple[str, str, int], Floats] = {}
    summary = {}
    for (method, compensation), draws in orders.items():
        steps = _STEPS if (method, compensation.name) == (OURS, options.compensation) else 1
        counts = sorted({max(1, round(len(draws[0]) * step / steps)) for step in range(1, steps + 1)})
        progress = options.progress.at(f"Measuring {method} pruning, compensation {compensation.name}")
        edit_sets = [compensation.edits(order[:n]) for n in counts for order in draws]
        rows = losses(runner, windows, edit_sets, progress).reshape(len(counts), len(draws), -1)
        check_finite(rows - dense)
        found |= {(method, compensation.name, n): row for n, row in zip(counts, rows.mean(1), strict=True)}
        if method == RANDOM:
            summary["random_draws"] = np.exp((rows[-1] - dense).mean(1)).tolist()
    table = pd.DataFrame(list(found), columns=["method", "compensation", "n_removed"])
    values = np.array(list(found.values()))
    ours = np.array([found[OURS, name, n] for _, name, n in found])
    table["sparsity"] = table["n_removed"] / len(runner.model.heads)
    table["perplexity"] = np.exp(values.mean(1))
    bootstrap, _ = resampling(windows, options.seed)
    for name, reference in (("ratio", dense), ("over_sequential", ours)):
        ends = np.exp(bootstrap.summarise(values - reference))
        table[name], table[f"{name}_low"], table[f"{name}_high"] = ends
    return PartialResult(summary, {"curve": table}, arrays={"dense": dense, "losses": values})
