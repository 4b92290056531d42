"""Fit decoders on one part of the text, and choose a method, a rank and penalties on a second."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Decoder, Encoded, Values, encode, squares
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import read_sites
from lesion.engine.forward.runner import Runner
from lesion.methods.adaptation.drift import Drift
from lesion.methods.adaptation.options import RefitOptions
from lesion.methods.adaptation.refit import BIAS, FIXED, Refitter, Setting
from lesion.methods.common.fidelity import HeldOut
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream

# Settings are searched on at most this many tokens. A penalty stands for a prior, so it carries over to more.
SEARCHED = 2048
# Penalties are the codes' `unit` times 2 to these powers.
_POWERS, _FIRST_POWER = range(-8, 17), 2
# A candidate is about as good as the best within one standard error, or this share of the input's KL.
_SLACK = 0.01


@dataclass(frozen=True)
class Fits:
    refitter: Refitter
    settings: dict[str, Setting]
    """By the comparison's rows."""
    candidates: pd.DataFrame


def fit_and_choose(
    placed: Placed, windows: Sequence[Tokens], choosing: HeldOut, options: RefitOptions
) -> Fits:
    original, encoded = Decoder.of(placed.dictionary), encode(placed.dictionary, *choosing.pair)
    windows = [windows[i] for i in stream(options.seed, "fitting order").permutation(len(windows))]
    tokens, tables = min(options.tokens, len(windows) * (len(windows[0]) - 1)), []
    picks: dict[str, Setting] = {}
    for count in sorted({min(tokens, SEARCHED), tokens}):
        progress = options.progress.at(f"Encoding {count:,} tokens")
        refitter = Refitter(original, _encoded(choosing.runner, placed, windows, count, progress))
        chooser = Chooser(refitter, choosing, encoded, options)
        if picks:
            picks["chosen"] = chooser.choose([FIXED, BIAS, *picks.values()])
        else:
            picks = chooser.search()
        tables.append(chooser.table(picks["chosen"] if count == tokens else None))
    rotation = Setting("rotation", picks["gae"].rank)
    settings = {"fixed": FIXED, "bias": BIAS, "ridge": picks["ridge"], "rotation": rotation} | picks
    return Fits(refitter, settings, pd.concat(tables, ignore_index=True))


def _encoded(
    runner: Runner, placed: Placed, windows: Sequence[Tokens], tokens: int, progress: Progress
) -> Iterator[Encoded]:
    """The first `tokens` of the windows, batch by batch."""
    needed = windows[: -(-tokens // (len(windows[0]) - 1))]
    for (pair,) in read_sites(runner, [placed.site], needed, progress):
        yield encode(placed.dictionary, *pair)[:tokens]
        tokens -= len(pair[0])


class Chooser:
    """Fits are screened by their error, which is cheap, and chosen by KL, which takes a pass each."""

    def __init__(
        self, refitter: Refitter, held_out: HeldOut, encoded: Encoded, options: RefitOptions
    ) -> None:
        self._refitter, self._held_out, self._encoded, self._options = refitter, held_out, encoded, options
        self._drift, self._spread = Drift(refitter.original, encoded), encoded.deviations().sum()
        self._fvu, self._cosine = dict[Setting, float](), dict[Setting, float]()
        self._kl, self._reconstructions = dict[Setting, Floats](), dict[Setting, Values]()
        """[windows] of those on the shortlist, whose reconstructions are kept until that is measured."""

    def search(self) -> dict[str, Setting]:
        """The most faithful `ridge` and `gae`, found alike so that they can be compared, and the `chosen`."""
        width, shortlist, bests = len(self._refitter.original.bias), [FIXED, BIAS], []
        usual = sorted({max(1, width * twelfths // 12) for twelfths in (1, 4, 8)})
        ranks = [self._options.rank] if self._options.rank else usual
        for rank in self._options.progress.at("Fitting decoders").track([0, *ranks], 1 + len(ranks)):
            at = partial(self._setting, rank)
            power = self._descend(at)
            bests.append(at(power))
            # Stronger penalties move features less, and may cost little.
            shortlist += [at(power + step) for step in ((0,) if rank else (-1, 0, 1, 2))]
            for setting in self._reconstructions.keys() - shortlist:
                del self._reconstructions[setting]
        chosen = self.choose(shortlist)
        gae = min(bests[1:], key=lambda setting: self._kl[setting].mean())
        return {"ridge": bests[0], "gae": gae, "chosen": chosen}

    def choose(self, settings: Sequence[Setting]) -> Setting:
        """Of those that are about as good as the best, the one that moves features least.

        `settings` must include `FIXED`, and one of the method that was asked for.
        """
        settings, method = list(dict.fromkeys(settings)), self._options.method
        values = list(map(self._reconstruct, settings))
        _, divergences = self._held_out.losses(values, self._options.progress.at("Choosing on held-out text"))
        self._kl = kl = dict(zip(settings, divergences, strict=True))
        allowed = [
            fit for fit in settings if (self._is_safe(fit) if method == "auto" else fit.method == method)
        ]
        best, slack = min((kl[fit] for fit in allowed), key=np.mean), _SLACK * kl[FIXED].mean()

        def good(setting: Setting) -> bool:
            excess = kl[setting] - best
            return bool(excess.mean() <= max(slack, excess.std(ddof=1) / np.sqrt(len(excess))))

        return max(filter(good, allowed), key=self._cosine.__getitem__)

    def table(self, chosen: Setting | None) -> pd.DataFrame:
        table = pd.DataFrame(map(asdict, self._fvu)).assign(
            n_tokens=self._refitter.regression.n_tokens,
            fvu=list(self._fvu.values()),
            kl=[np.mean(self._kl.get(setting, np.nan)) for setting in self._fvu],
            cosine=list(self._cosine.values()),
            chosen=[setting == chosen for setting in self._fvu],
        )
        return table.sort_values(["method", "rank", "penalty"], ignore_index=True)

    def _setting(self, rank: int, power: int) -> Setting:
        """A rank of 0 stands for ridge."""
        penalty = self._options.penalty or self._refitter.regression.unit * 2.0**power
        if not rank:
            return Setting("ridge", penalty=penalty)
        # By default the two penalties keep the paper's proportion.
        given = self._options.geometry_penalty
        return Setting("gae", rank, penalty, penalty / 2 if given is None else given)

    def _descend(self, at: Callable[[int], Setting]) -> int:
        """The power at which the error stops falling."""
        best = _FIRST_POWER
        for step in (1, -1):
            while best + step in _POWERS and self._error(at(best + step)) < self._error(at(best)):
                best += step
        return best

    def _error(self, setting: Setting) -> float:
        if setting not in self._fvu:
            self._reconstructions[setting] = self._reconstruct(setting)
        return self._fvu[setting]

    def _reconstruct(self, setting: Setting) -> Values:
        """Also notes the fit's error and cosine."""
        if setting in self._reconstructions:
            return self._reconstructions.pop(setting)
        decoder = self._refitter.fit(setting)
        values = self._encoded.reconstruct(decoder)
        self._fvu[setting] = float(squares(values - self._encoded.outputs).sum() / self._spread)
        self._cosine[setting] = self._drift.mean(self._drift.cosines(decoder))
        return values

    def _is_safe(self, setting: Setting) -> bool:
        """Whether it is no change, or clearly better than that."""
        _, _, high = self._held_out.bootstrap.summarise(self._kl[setting] - self._kl[FIXED])
        return setting == FIXED or (bool(high < 0) and self._fvu[setting] <= self._fvu[FIXED])
