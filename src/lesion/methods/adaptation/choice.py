"""Choose a method, a rank and penalties on held-out text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pandas as pd

from lesion.dictionaries.codes import Encoded, Values, squares
from lesion.methods.adaptation.drift import Drift
from lesion.methods.adaptation.refit import BIAS, FIXED, Refitter, Setting
from lesion.methods.adaptation.request import Request
from lesion.methods.common.fidelity import HeldOut
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats

# Penalties are the sample's unit times 2 to these powers.
_POWERS, _FIRST_POWER = range(-8, 17), 2
# A candidate is about as good as the best within one standard error, or this share of the input's KL.
_SLACK = 0.01


@dataclass
class Candidate:
    setting: Setting
    fvu: float
    cosine: float
    reconstruction: Values | None
    """Kept until its KL is measured."""
    kl: Floats | None = None
    """[windows]."""


class Chooser:
    """Fits are screened by their error, which is cheap, and chosen by KL, which takes a pass each."""

    def __init__(self, refitter: Refitter, held_out: HeldOut, encoded: Encoded, progress: Progress) -> None:
        self._refitter, self._held_out, self._encoded, self._progress = refitter, held_out, encoded, progress
        self._drift, self._spread = Drift(refitter.original, encoded), encoded.deviations().sum()
        self._tried: dict[Setting, Candidate] = {}

    def search(self, request: Request) -> dict[str, Setting]:
        """The most faithful `ridge` and `gae`, found alike so that they can be compared, and the `chosen`."""
        width, shortlist, bests = len(self._refitter.original.bias), [FIXED, BIAS], []
        ranks = [request.rank] if request.rank else sorted({max(1, width * n // 12) for n in (1, 4, 8)})
        for rank in self._progress.at("Fitting decoders").track([0, *ranks], 1 + len(ranks)):
            at = partial(self._setting, request, rank)
            power = self._descend(at)
            bests.append(at(power))
            # Stronger penalties move features less, and may cost little.
            shortlist += [at(power + step) for step in ((0,) if rank else (-1, 0, 1, 2))]
            for candidate in self._tried.values():
                if candidate.setting not in shortlist:
                    candidate.reconstruction = None
        chosen = self.choose(shortlist, request.method)
        gae = min(bests[1:], key=lambda setting: _kl(self._tried[setting]).mean())
        return {"ridge": bests[0], "gae": gae, "chosen": chosen}

    def choose(self, settings: Sequence[Setting], method: str) -> Setting:
        """Among settings that include no change, and one of the method."""
        candidates = [self._try(setting) for setting in dict.fromkeys(settings)]
        values = [self._reconstruct(own) for own in candidates]
        _, divergences = self._held_out.losses(values, self._progress.at("Choosing on held-out text"))
        for candidate, kl in zip(candidates, divergences, strict=True):
            candidate.kl, candidate.reconstruction = kl, None
        if method == "auto":
            return self._closest(own for own in candidates if own.setting == FIXED or self._improves(own))
        return self._closest(own for own in candidates if own.setting.method == method)

    def table(self, chosen: Setting) -> pd.DataFrame:
        rows = [
            asdict(own.setting)
            | {"n_tokens": self._refitter.sample.codes.shape[0], "fvu": own.fvu}
            | {"kl": np.nan if own.kl is None else own.kl.mean(), "cosine": own.cosine}
            | {"chosen": own.setting == chosen}
            for own in self._tried.values()
        ]
        return pd.DataFrame(rows).sort_values(["method", "rank", "penalty"], ignore_index=True)

    def _setting(self, request: Request, rank: int, power: int) -> Setting:
        penalty = request.penalty or self._refitter.sample.unit * 2.0**power
        if not rank:
            return Setting("ridge", penalty=penalty)
        # By default the two penalties keep the paper's proportion.
        return Setting(
            "gae",
            rank,
            penalty,
            penalty / 2 if request.geometry_penalty is None else request.geometry_penalty,
        )

    def _descend(self, at: Callable[[int], Setting]) -> int:
        """The power at which the error stops falling."""
        best = _FIRST_POWER
        for step in (1, -1):
            while best + step in _POWERS and self._try(at(best + step)).fvu < self._try(at(best)).fvu:
                best += step
        return best

    def _try(self, setting: Setting) -> Candidate:
        if setting not in self._tried:
            decoder = self._refitter.fit(setting)
            values, cosine = (
                self._encoded.reconstruct(decoder),
                self._drift.mean(self._drift.cosines(decoder)),
            )
            error = squares(values - self._encoded.outputs).sum() / self._spread
            self._tried[setting] = Candidate(setting, float(error), cosine, values)
        return self._tried[setting]

    def _reconstruct(self, candidate: Candidate) -> Values:
        if candidate.reconstruction is not None:
            return candidate.reconstruction
        return self._encoded.reconstruct(self._refitter.fit(candidate.setting))

    def _improves(self, candidate: Candidate) -> bool:
        """Whether it is clearly better than no change."""
        fixed = self._tried[FIXED]
        _, _, high = self._held_out.bootstrap.summarise(_kl(candidate) - _kl(fixed))
        return bool(high < 0) and candidate.fvu <= fixed.fvu

    def _closest(self, among: Iterable[Candidate]) -> Setting:
        """Of those that are about as good as the best, the one that moves features least."""
        candidates = list(among)
        best, slack = min(map(_kl, candidates), key=np.mean), _SLACK * _kl(self._tried[FIXED]).mean()

        def good(candidate: Candidate) -> bool:
            excess = _kl(candidate) - best
            return bool(excess.mean() <= max(slack, excess.std(ddof=1) / np.sqrt(len(excess))))

        return max(filter(good, candidates), key=lambda own: own.cosine).setting


def _kl(candidate: Candidate) -> Floats:
    assert candidate.kl is not None
    return candidate.kl
