"""Fit decoders on one part of the text, and choose among them on a second."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Decoder, Encoded, encode
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import read_sites
from lesion.engine.forward.runner import Runner
from lesion.methods.adaptation.choice import Chooser
from lesion.methods.adaptation.refit import BIAS, FIXED, Refitter, Setting
from lesion.methods.adaptation.request import Request
from lesion.methods.adaptation.sample import Sample, summarise
from lesion.methods.common.fidelity import HeldOut
from lesion.progress import Progress
from lesion.stats.seeds import stream

# Settings are searched on at most this many tokens. A penalty stands for a prior, so it carries over to more.
SEARCHED = 2048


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
        if picks:
            picks["chosen"] = chooser.choose([FIXED, BIAS, *picks.values()], request.method)
        else:
            picks = chooser.search(request)
        tables.append(chooser.table(picks["chosen"]).assign(**({} if count == tokens else {"chosen": False})))
    settings = {"fixed": FIXED, "bias": BIAS, "ridge": picks["ridge"]}
    settings |= {
        "rotation": Setting("rotation", picks["gae"].rank),
        "gae": picks["gae"],
        "chosen": picks["chosen"],
    }
    return Fits(refitter, settings, pd.concat(tables, ignore_index=True))
