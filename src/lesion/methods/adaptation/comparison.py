"""Measure each method's pick on text that played no part in fitting or choosing."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lesion.dictionaries import files
from lesion.dictionaries.codes import encode
from lesion.dictionaries.placing import Placed
from lesion.methods.adaptation import causal, geometry
from lesion.methods.adaptation.choice import Fits
from lesion.methods.adaptation.diagnosis import Domain
from lesion.methods.adaptation.drift import Drift
from lesion.methods.common.fidelity import Estimates, HeldOut, table_row
from lesion.methods.common.part import PartialResult
from lesion.progress import Progress
from lesion.stats.estimate import Estimate

_FIRST = ("fvu", "delta_ce", "kl", "naopc", "ncomp", "nsuff", "cosine")


def compare(
    fits: Fits, placed: Placed, test: HeldOut, rank: int, progress: Progress
) -> tuple[Domain, PartialResult]:
    """The input's fidelity, which is measured along with the others, and all that the refit adds to a result.

    `rank` is the gap's. The table `features` has only the columns that the diagnosis's lacks.
    """
    encoded = encode(placed.dictionary, *test.pair)
    distinct, chosen = list(dict.fromkeys(fits.settings.values())), fits.refitter.original
    drift, active = Drift(chosen, encoded), geometry.active_axes(encoded.targets)
    values, explanations, weighted, facts = [], [], [], []
    for setting in distinct:  # One decoder at a time, since each may take gigabytes.
        decoder = fits.refitter.fit(setting)
        chosen, cosines = decoder if setting == fits.settings["chosen"] else chosen, drift.cosines(decoder)
        values.append(encoded.reconstruct(decoder))
        explanations.append(causal.explain(test, encoded, decoder))
        weighted.append(drift.by_token(cosines))
        gap = geometry.gap(geometry.decoder_axes(decoder.directions), active, rank)
        facts.append({"cosine_p5": drift.fifth_percentile(cosines), "gap": gap} | asdict(setting))
    fidelity = test.measure(values, progress.at("Measuring on the third part of the text"))
    found = fidelity | causal.causal_metrics(test, explanations, progress.at("Removing the leading features"))
    sums = test.by_window(np.stack(weighted))
    found["cosine"] = test.ratio(sums, sums[0])
    rows = [distinct.index(setting) for setting in fits.settings.values()]
    found = {name: [found[name][row] for row in rows] for name in (*_FIRST, *found)}
    table = pd.DataFrame([table_row(found, place) | facts[row] for place, row in enumerate(rows)])
    table = table.drop(columns="method")
    table.insert(0, "method", list(fits.settings))
    fired = np.isin(np.arange(len(chosen.directions)), fits.refitter.regression.live)
    tables = {
        "features": pd.DataFrame({"cosine": drift.cosines(chosen), "fired_in_fit": fired}),
        "comparison": table,
        "candidates": fits.candidates,
        "moved": drift.most_moved(chosen, test.runner.model, test.site.point),
    }
    summary = _summarise(fits, table, found, test) | {"silent_in_fit": float(1 - fired.mean())}
    warnings = [] if fits.refitter.regression.converged else ["The solver did not converge. Raise --penalty."]
    write = partial(files.write_dictionary, chosen.put_in(placed.dictionary.to("cpu")))
    part = PartialResult(summary, tables, warnings, subfolders={files.FOLDER: write})
    return Domain(test, encoded, fidelity), part


def _summarise(fits: Fits, table: pd.DataFrame, estimates: Estimates, test: HeldOut) -> dict[str, Any]:
    kl, last = dict(zip(fits.settings, estimates["kl"], strict=True)), table.iloc[-1]
    summary: dict[str, Any] = asdict(fits.settings["chosen"]) | {
        name: None if np.isnan(last[name]) else float(last[name])
        for name in ("fvu", "delta_ce", "kl", "cosine", "cosine_p5")
    }
    summary |= dict.fromkeys(("reduction", "reduction_low", "reduction_high"))
    before, *_, after = estimates["delta_ce"]
    if before.low > 0:  # A share of a rise that may be zero means nothing.
        share = Estimate.of(1 - after.value / before.value, 1 - after.draws / before.draws, test.bootstrap)
        summary |= share.columns("reduction")
    return {
        "chosen": summary | kl["chosen"].minus(kl["fixed"], test.bootstrap).columns("kl_change"),
        "rotation": kl["gae"].minus(kl["ridge"], test.bootstrap).columns("kl_change"),
        "n_tokens": fits.refitter.regression.n_tokens,
    }
