"""The paper's baselines beside our ranking."""

from itertools import combinations

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.measure import activity, gradients
from lesion.methods.backups.scoring import ROUNDING
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.methods.common.controls import interval_columns
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.seeds import stream
from lesion.units import Target

_HITS = 20
# With no backups named, each method's top set has this size.
_TOP = 8


def baseline_scores(search: Search) -> dict[str, Floats]:
    """[candidates] by method. Higher means more like a backup."""
    setup, (single, conditional) = search.setup, search.energies.mean(-1)
    intact, ablated = (_attributions(setup, base) for base in (INTACT, setup.base))
    together = activity.correlations(setup.runner, setup.searched.examples, setup.kind, setup.primary)
    return {
        "gain": np.exp(search.gains.logs.mean(1)),
        "growth": conditional - single,
        "ratio": (conditional + ROUNDING) / (single + ROUNDING),
        "single": single,
        **intact,
        **{f"{name}_growth": ablated[name] - intact[name] for name in intact},
        "co_activation": np.abs(together[setup.is_candidate]).mean(1),
        "depth": np.array([float(unit.layer) for unit in setup.candidates]),
    }


def _attributions(setup: Setup, base: Edits) -> dict[str, Floats]:
    progress = setup.progress.at("Scoring the baselines" + " without the primaries" * bool(base))
    examples, ablations = setup.searched.examples, setup.searched.ablations(setup.kind)
    found = gradients.attribution_scores(setup.runner, examples, base, ablations, progress)
    check_finite(found)
    patching, integrated, dropped = found[:, setup.is_candidate]
    return {
        "atp": np.abs(patching).mean(1),
        "eap_ig": np.abs(integrated.mean(1)),
        "grad_drop": dropped.mean(1),
    }


def compare_methods(search: Search, backups: list[Target], known: list[Target]) -> PartialResult:
    setup, scores = search.setup, baseline_scores(search)
    size, ties = len(backups) or _TOP, stream(setup.seed, "ties").random(len(setup.candidates))
    tops = [[setup.candidates[i] for i in np.lexsort((ties, -score))[:size]] for score in scores.values()]
    table = pd.DataFrame({"method": list(scores)}).assign(
        top=[" ".join(map(str, top)) for top in tops], overlap=[len(set(top) & set(backups)) for top in tops]
    )
    if setup.has_held_out:
        table = table.assign(**_knock_outs(setup, tops))
    by_unit = pd.DataFrame({"unit": list(map(str, setup.candidates))} | scores | {"exact": search.exact})
    tables = {"baselines": by_unit.sort_values("gain", ascending=False, kind="stable", ignore_index=True)}
    aucs = None
    if known:
        columns, tables["paired_tests"] = _against(setup, scores, known)
        table, aucs = table.assign(**columns), dict(zip(scores, columns["auc"].tolist(), strict=True))
    return PartialResult({"comparison": {"n_top": len(tops[0]), "auc": aucs}}, {"comparison": table} | tables)


def _knock_outs(setup: Setup, tops: list[list[Target]]) -> dict[str, list[float]]:
    """Each top set's damage without the primaries, and how much of that it does not do with them."""
    removed = [setup.without(setup.primary + top) for top in ([], *tops)]
    metric = setup.measure(removed, "Knocking out each method's leaders").metric
    damage, beyond = setup.metric.better * (metric[:1] - metric[1:]), setup.interactions(tops, metric[1:])
    quantities = {"damage": damage, "interaction": beyond}
    return interval_columns(quantities, setup.held_out.bootstrap, None, len(tops))


def _against(
    setup: Setup, scores: dict[str, Floats], known: list[Target]
) -> tuple[dict[str, Floats], pd.DataFrame]:
    """Each method's accuracy, and a test of each pair. The known units are the sample."""
    from lesion.stats import ranking  # scikit-learn takes a second to import.

    chosen = set(known)
    truth = np.array([unit in chosen for unit in setup.candidates])
    placed = {name: ranking.placements(score, truth) for name, score in scores.items()}
    auc, low, high = Bootstrap(range(len(known)), setup.seed).summarise(np.array(list(placed.values())))
    columns = {
        "auc": auc,
        "auc_low": low,
        "auc_high": high,
        "average_precision": np.array([ranking.average_precision(score, truth) for score in scores.values()]),
        "hits_at_20": np.array([ranking.hits(score, truth, _HITS) for score in scores.values()]),
    }
    tests = [
        (a, b, float(np.mean(placed[a] - placed[b])), ranking.paired_p(placed[a] - placed[b], setup.seed))
        for a, b in combinations(scores, 2)
    ]
    return columns, pd.DataFrame(tests, columns=["method", "other", "auc_difference", "p"])
