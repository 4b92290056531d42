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
            directions = self._rotated(setting.rank)
            inside, outside = np.hsplit(self._active, [setting.rank])
            # The rotated decoder has nothing outside the subspace, so the two penalties simply add there.
            pull = regression.cross @ inside - regression.times(directions[regression.live] @ inside)
            within = regression.solve(pull, setting.penalty)
            beyond = regression.solve(regression.cross @ outside, setting.penalty + setting.geometry_penalty)
            directions[regression.live] += np.hstack([within, beyond]) @ self._active.T
        bias = regression.mean - regression.code_mean @ directions[regression.live]
        return Decoder(directions, bias.astype(np.float32))

    def _rotated(self, rank: int) -> Values:
        scatter, axes = self._decoder_spread
        mapping = geometry.rotation(scatter, axes[:, :rank], self._active[:, :rank])
        return self.original.directions @ mapping.astype(np.float32)

    @cached_property
    def _pull(self) -> Floats:
        """[L, width] the centred codes times the original decoder's errors."""
        live = self.original.directions[self.regression.live].astype(np.float64)
        return self.regression.cross - self.regression.times(live)

    @cached_property
    def _active(self) -> Floats:
        return geometry.principal_axes(self.regression.scatter)

    @cached_property
    def _decoder_spread(self) -> tuple[Floats, Floats]:
        """The original directions' second moment, and its principal axes."""
        scatter = geometry.second_moment(self.original.directions)
        return scatter, geometry.principal_axes(scatter)
