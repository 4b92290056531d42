"""What the search itself adds to the result."""

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT, Intervention
from lesion.methods.backups.options import BackupOptions
from lesion.methods.backups.scoring import score_columns
from lesion.methods.backups.search import Search
from lesion.methods.common import accuracy
from lesion.methods.common.dataset import Dataset
from lesion.methods.common.part import PartialResult
from lesion.units import SCALARS

# The per-prompt energies of this many leading neurons or features are kept.
_KEPT = 2048


def summarise(search: Search, dataset: Dataset, options: BackupOptions) -> PartialResult:
    setup, gains = search.setup, search.gains
    states = setup.held_out.run([Intervention(INTACT), Intervention(setup.base)])
    by_row = np.argsort([example.row for example in dataset.search + dataset.held_out])
    values = np.hstack([search.states.metric, states.metric])[:, by_row]
    correct = np.hstack([search.states.correct, states.correct]).mean(1)
    top_choice = np.hstack([search.states.top_choice, states.top_choice])
    summary = {
        "backups": [str(search.candidates[index]) for index in search.named],
        "opposing": [str(search.candidates[index]) for index in search.opposing()],
        "uncertain": [str(search.candidates[index]) for index in search.uncertain()],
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
    }
    prompts = dataset.table(keep_text=options.keep_text).assign(
        metric_clean=values[0], metric_without_primary=values[1]
    )
    order = gains.order[:_KEPT] if setup.kind in SCALARS else gains.order
    arrays = {
        "single": search.energies[0, order],
        "conditional": search.energies[1, order],
        options.units: np.array([(unit.layer, unit.index or 0) for unit in search.candidates])[order],
        "rows": np.array([example.row for example in dataset.search], dtype=np.int64),
    }
    tables = {"scores": _scores(search), "prompts": prompts}
    return PartialResult(summary, tables, arrays=arrays) | search.of_screen()


def _scores(search: Search) -> pd.DataFrame:
    """One row a candidate, best first."""
    table = score_columns(search.energies[0], search.energies[1], search.gains, search.bootstrap).assign(
        unit=[str(unit) for unit in search.candidates],
        rank=np.argsort(search.gains.order) + 1,
        exact=search.exact,
        backup=np.isin(np.arange(len(search.candidates)), search.named),
        effect_single=search.effects[0].mean(1),
        effect_conditional=search.effects[1].mean(1),
    )
    first = ["unit", "rank", "single", "conditional", "growth", "ratio", "exact", "gain", "backup"]
    return table[first + [name for name in table if name not in first]].sort_values("rank", ignore_index=True)
