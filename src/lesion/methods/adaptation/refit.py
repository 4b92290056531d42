"""New decoders for frozen codes, in closed form."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lesion.dictionaries.codes import Decoder, Encoded, Values
from lesion.methods.adaptation import geometry
from lesion.methods.adaptation.solver import DIRECT, Regression
from lesion.stats.bootstrap import Floats


@dataclass(frozen=True)
class Setting:
    """With codes z, targets y, a decoder W and a bias b, `gae` minimises

        Σ ‖y − zW − b‖² + penalty · ‖W − W₁‖² + geometry_penalty · ‖W (I − P)‖²

    P projects on the targets' first `rank` principal components, and W₁ is the decoder rotated into them.
    `rotation` is W₁ alone. `ridge` has the original decoder for W₁, and no P. `bias` refits b alone.
    """

    method: str
    rank: int = 0
    penalty: float = 0.0
    geometry_penalty: float = 0.0


FIXED, BIAS = Setting("fixed"), Setting("bias")


class Refitter:
    def __init__(self, original: Decoder, pieces: Iterable[Encoded], direct: int = DIRECT) -> None:
        self.original, self.regression = original, Regression(original, pieces, direct)
        self._kept: dict[Setting, Decoder] = {}

    def fit(self, setting: Setting) -> Decoder:
        decoder = self._kept.get(setting) or self._fit(setting)
        if not self.regression.direct:  # Such a fit takes too long to make twice.
            self._kept[setting] = decoder
        return decoder

    def _fit(self, setting: Setting) -> Decoder:
        if setting == FIXED:
            return self.original
        regression, directions = self.regression, self.original.directions
        if setting.method == "rotation":
            return Decoder(self._rotated(setting.rank), self.original.bias)
        if setting.method == "ridge":
            directions = directions.copy()
            directions[regression.live] += regression.solve(self._pull, setting.penalty)
        elif setting.method == "gae":
            inside, outside = np.hsplit(self._active, [setting.rank])
            # Outside the subspace the two penalties add up, and pull to a point between W₁ and zero.
            both = setting.penalty + setting.geometry_penalty
            priors = np.hsplit(self._rotated(setting.rank) @ self._active, [setting.rank])
            priors[1] *= setting.penalty / both
            for prior, axes, penalty in zip(priors, (inside, outside), (setting.penalty, both), strict=True):
                pull = regression.cross @ axes - regression.times(prior[regression.live])
                prior[regression.live] += regression.solve(pull, penalty)
            directions = (np.hstack(priors) @ self._active.T).astype(np.float32)
        bias = regression.mean - regression.code_mean @ directions[regression.live]
        return Decoder(directions, bias.astype(np.float32))

    def _rotated(self, rank: int) -> Values:
        return geometry.rotated(self.original.directions, self._own[:, :rank], self._active[:, :rank])

    @cached_property
    def _pull(self) -> Floats:
        """[L, width] the centred codes times the original decoder's errors."""
        live = self.original.directions[self.regression.live].astype(np.float64)
        return self.regression.cross - self.regression.times(live)

    @cached_property
    def _active(self) -> Floats:
        return geometry.principal_axes(self.regression.scatter)

    @cached_property
    def _own(self) -> Floats:
        return geometry.decoder_axes(self.original.directions)
