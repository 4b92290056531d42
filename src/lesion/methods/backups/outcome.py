"""What the search itself adds to the result."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.engine.forward.edits import INTACT, Intervention
from lesion.methods.backups.options import BackupOptions
from lesion.methods.backups.scoring import Gains, score_columns
from lesion.methods.backups.search import Search, summarise_agreement
from lesion.methods.common import accuracy
from lesion.methods.common.dataset import Dataset, check_finite
from lesion.methods.common.part import PartialResult
from lesion.units import SCALARS

# The per-prompt energies of this many leading neurons or features are kept.
_KEPT = 2048


def summarise(search: Search, gains: Gains, dataset: Dataset, options: BackupOptions) -> PartialResult:
    setup, named = search.setup, search.named(gains)
    states = setup.held_out.run([Intervention(INTACT), Intervention(setup.without(setup.primary))])
    by_row = np.argsort([example.row for example in dataset.search + dataset.held_out])
    values = np.hstack([search.states.metric, states.metric])[:, by_row]
    correct = np.hstack([search.states.correct, states.correct]).mean(1)
    top_choice = np.hstack([search.states.top_choice, states.top_choice])
    check_finite(values)
    agreement = search.agreement()
    summary = {
        "backups": [str(search.candidates[index]) for index in named],
        "opposing": [str(search.candidates[index]) for index in search.opposing(named)],
        "uncertain": [str(search.candidates[index]) for index in search.uncertain(gains)],
        "n_passing": int(gains.clears.sum()),
        "primary": [str(unit) for unit in setup.primary],
        "primary_proposed": options.primary is None,
        "metric": dataset.metric.value,
        "metric_clean": float(values[0].mean()),
        "metric_without_primary": float(values[1].mean()),
        "answer_metric": setup.answer_metric.value,
        "accuracy_clean": float(correct[0]),
        "accuracy_without_primary": float(correct[1]),
        "top_choice_clean": accuracy.top_share(setup.answer_metric, top_choice[0]),
        "top_choice_without_primary": accuracy.top_share(setup.answer_metric, top_choice[1]),
        "n_prompts": len(dataset.examples),
        "n_held_out": len(dataset.held_out),
        "primary_energy": search.primary_energy,
        "energy_floor": gains.floor,
        "typical_ratio": gains.typical,
        "gain_threshold": gains.threshold,
        "outlier_gain": gains.ordinary,
        "screen": None if agreement is None else summarise_agreement(agreement),
    }
    prompts = dataset.table(keep_text=options.keep_text).assign(
        metric_clean=values[0], metric_without_primary=values[1]
    )
    tables = {"scores": _scores(search, gains), "prompts": prompts}
    tables |= {} if agreement is None else {"screen": agreement}
    return PartialResult(summary, tables, arrays=_arrays(search, gains, options.units))


def _arrays(search: Search, gains: Gains, units: str) -> dict[str, NDArray[Any]]:
    order = gains.order[:_KEPT] if search.setup.kind in SCALARS else gains.order
    return {
        "single": search.energies[0, order],
        "conditional": search.energies[1, order],
        units: np.array([(unit.layer, unit.index or 0) for unit in search.candidates])[order],
        "rows": np.array([example.row for example in search.setup.searched.examples], dtype=np.int64),
    }


def _scores(search: Search, gains: Gains) -> pd.DataFrame:
    """One row a candidate, best first."""
    table = score_columns(search.energies[0], search.energies[1], gains, search.bootstrap).assign(
        unit=[str(unit) for unit in search.candidates],
        rank=np.argsort(gains.order) + 1,
        exact=search.exact,
        backup=np.isin(np.arange(len(search.candidates)), search.named(gains)),
        effect_single=search.effects[0].mean(1),
        effect_conditional=search.effects[1].mean(1),
    )
    first = ["unit", "rank", "single", "conditional", "growth", "ratio", "exact", "gain", "backup"]
    return table[first + [name for name in table if name not in first]].sort_values("rank", ignore_index=True)
