"""Measure each method's pick on text that played no part in fitting or choosing."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries.codes import Decoder, Encoded
from lesion.methods.adaptation import causal, geometry
from lesion.methods.adaptation.drift import Drift
from lesion.methods.adaptation.mending import Fits
from lesion.methods.common.fidelity import Estimate, HeldOut
from lesion.methods.common.part import PartialResult
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats


@dataclass(frozen=True)
class Comparison:
    part: PartialResult
    estimates: dict[str, Estimate]
    """In the order of the table's rows."""
    chosen: Decoder
    by_feature: dict[str, Any]
    """Columns for the table of features."""


def compare(
    fits: Fits, test: HeldOut, encoded: Encoded, rank: int, encoder: Encoder, progress: Progress
) -> Comparison:
    """`rank` is the gap's."""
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
        facts.append({"cosine_p5": drift.fifth_percentile(cosines), "gap": gap})
    found = test.measure(values, progress.at("Measuring on the third part of the text"))
    found |= causal.causal_metrics(test, explanations, progress.at("Removing the leading features"))
    sums = test.by_window(np.stack(weighted))
    found["cosine"] = test.ratio(sums, sums[0])
    rows = [distinct.index(setting) for setting in fits.settings.values()]
    found = {name: Estimate(own.value[rows], own.draws[rows]) for name, own in found.items()}
    order = ["fvu", "delta_ce", "kl", "naopc", "ncomp", "nsuff", "cosine"]
    about = pd.DataFrame([facts[row] | asdict(distinct[row]) for row in rows]).drop(columns="method")
    columns = test.columns({name: found[name] for name in order} | found)
    table = pd.concat([pd.DataFrame({"method": list(fits.settings)}), columns, about], axis=1)
    moved = drift.most_moved(chosen, test.runner.model, test.site.point, encoder)
    fired = np.isin(np.arange(len(chosen.directions)), fits.refitter.sample.live)
    part = PartialResult(
        _summarise(fits, table, found, test) | {"silent_in_fit": float(1 - fired.mean())},
        {"comparison": table, "candidates": fits.candidates, "moved": moved},
        [] if fits.refitter.solver.converged else ["The solver did not converge. Raise --penalty."],
    )
    return Comparison(part, found, chosen, {"cosine": drift.cosines(chosen), "fired_in_fit": fired})


def _summarise(
    fits: Fits, table: pd.DataFrame, estimates: dict[str, Estimate], test: HeldOut
) -> dict[str, Any]:
    names, (rise, kl) = list(fits.settings), (estimates[name] for name in ("delta_ce", "kl"))
    chosen, last = fits.settings["chosen"], table.iloc[-1]

    def interval(name: str, value: float, draws: Floats) -> dict[str, float]:
        low, high = test.bootstrap.interval(draws)
        return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}

    def kl_change(name: str, base: str) -> dict[str, float]:
        a, b = names.index(name), names.index(base)
        return interval("kl_change", kl.value[a] - kl.value[b], kl.draws[a] - kl.draws[b])

    summary: dict[str, Any] = asdict(chosen)
    summary |= {
        name: None if np.isnan(last[name]) else float(last[name])
        for name in ("fvu", "delta_ce", "kl", "cosine", "cosine_p5")
    }
    # A share of a rise that may be zero means nothing.
    if test.bootstrap.interval(rise.draws[0])[0] > 0:
        summary |= interval(
            "reduction", 1 - rise.value[-1] / rise.value[0], 1 - rise.draws[-1] / rise.draws[0]
        )
    else:
        summary |= dict.fromkeys(("reduction", "reduction_low", "reduction_high"))
    return {
        "chosen": summary | kl_change("chosen", "fixed"),
        "rotation": kl_change("gae", "ridge"),
        "n_tokens": fits.refitter.sample.codes.shape[0],
    }
