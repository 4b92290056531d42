"""Fit decoders on one part of the text, choose on a second, and compare them on a third."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.examples import Tokens
from lesion.dictionaries.codes import Decoder, Encoded, encode
from lesion.dictionaries.placing import Placed
from lesion.engine.runner import Runner
from lesion.engine.site_values import read_sites
from lesion.methods.adaptation import causal, geometry
from lesion.methods.adaptation.choice import Chooser
from lesion.methods.adaptation.drift import Drift
from lesion.methods.adaptation.refit import FIXED, Refitter, Setting
from lesion.methods.adaptation.request import Request
from lesion.methods.adaptation.sample import Sample, summarise
from lesion.methods.fidelity import Estimate, HeldOut
from lesion.progress import Progress
from lesion.stats.seeds import stream

# Settings are searched on at most this many tokens. A penalty stands for a prior, so it carries over to more.
SEARCHED = 4096


@dataclass(frozen=True)
class Fits:
    refitter: Refitter
    settings: dict[str, Setting]
    """By the comparison's rows."""
    candidates: pd.DataFrame


def gather(
    runner: Runner, placed: Placed, windows: Sequence[Tokens], tokens: int, progress: Progress
) -> Sample:
    """From the first `tokens` of the windows."""

    def pieces() -> Iterator[Encoded]:
        left, needed = tokens, windows[: -(-tokens // (len(windows[0]) - 1))]
        for (pair,) in read_sites(runner, [placed.site], needed, progress):
            yield encode(placed.dictionary, *pair)[:left]
            left -= len(pair[0])

    return summarise(pieces())


def fit(
    placed: Placed, windows: Sequence[Tokens], choosing: HeldOut, request: Request, progress: Progress
) -> Fits:
    original, encoded = Decoder.of(placed.dictionary), encode(placed.dictionary, *choosing.pair)
    windows = [windows[i] for i in stream(request.seed, "fitting order").permutation(len(windows))]
    tokens, tables = min(request.tokens, len(windows) * (len(windows[0]) - 1)), []
    picks: dict[str, Setting] = {}
    for count in sorted({min(tokens, SEARCHED), tokens}):
        stage = progress.at(f"Encoding {count:,} tokens")
        refitter = Refitter(original, gather(choosing.runner, placed, windows, count, stage))
        chooser = Chooser(refitter, choosing, encoded, progress)
        picks = chooser.choose([FIXED, *picks.values()], request.method) if picks else chooser.search(request)
        tables.append(chooser.table(picks["chosen"]).assign(**({} if count == tokens else {"chosen": False})))
    settings = {"fixed": FIXED, "bias": picks["bias"], "ridge": picks["ridge"]}
    settings |= {
        "rotation": Setting("rotation", picks["gae"].rank),
        "gae": picks["gae"],
        "chosen": picks["chosen"],
    }
    return Fits(refitter, settings, pd.concat(tables, ignore_index=True))


@dataclass(frozen=True)
class Comparison:
    table: pd.DataFrame
    estimates: dict[str, Estimate]
    """In the order of the table's rows."""
    chosen: Decoder


def compare(fits: Fits, test: HeldOut, encoded: Encoded, rank: int, progress: Progress) -> Comparison:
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
    return Comparison(
        pd.concat([pd.DataFrame({"method": list(fits.settings)}), columns, about], axis=1), found, chosen
    )


def summarise_choice(fits: Fits, comparison: Comparison, test: HeldOut) -> dict[str, Any]:
    names, (rise, kl) = list(fits.settings), (comparison.estimates[name] for name in ("delta_ce", "kl"))
    chosen, last = fits.settings["chosen"], comparison.table.iloc[-1]

    def interval(name: str, value: float, draws: "np.ndarray[Any, Any]") -> dict[str, float]:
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
    sample = fits.refitter.sample
    return {
        "chosen": summary | kl_change("chosen", "fixed"),
        "rotation": kl_change("gae", "ridge"),
        "n_tokens": sample.codes.shape[0],
        "silent_in_fit": 1 - len(sample.live) / len(comparison.chosen.directions),
    }
