"""What stands in for removed heads. Each choice is an affine map that folds into the output projection."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lesion.engine.forward.edits import Edits, Linear, UnitEdit
from lesion.engine.forward.mask import Ablations
from lesion.engine.measure.activity import Spread
from lesion.engine.model.model import Model
from lesion.methods.pruning import projections
from lesion.stats.bootstrap import Floats
from lesion.units import HookPoint, Kind, Target

# The refit's penalty, as a share of each coordinate's own variance.
_RIDGE = 0.01


class Compensation:
    """`none` puts zeros in a removed head's place, and `mean` its mean output.

    `refit` puts its least-squares prediction from the layer's surviving heads, which is the same as
    refitting their rows of the projection to the layer's whole output.
    """

    def __init__(self, name: str, model: Model, spreads: Mapping[int, Spread]) -> None:
        self.name, self._model, self._spreads = name, model, spreads
        self._owners = np.repeat(np.arange(model.n_heads), model.anatomy.head_width)
        self._centred = name != "none" and projections.has_biases(model)

    def maps(self, removed: Collection[Target]) -> dict[int, Linear]:
        """For each layer that loses heads, the map from its heads' outputs to what is left of them."""
        maps = {}
        for layer in sorted({head.layer for head in removed}):
            kept = self._kept(layer, removed)
            matrix = np.diag(kept.astype(float))
            if self.name == "refit" and kept.any():
                moments = self.moments(layer)
                among = _penalised(moments[np.ix_(kept, kept)])
                matrix[np.ix_(kept, ~kept)] = np.linalg.solve(among, moments[np.ix_(kept, ~kept)])
            maps[layer] = self._linear(layer, matrix)
        return maps

    def edits(self, removed: Collection[Target]) -> Edits:
        return frozenset(
            UnitEdit(Target(layer, Kind.HEADS), linear) for layer, linear in self.maps(removed).items()
        )

    def further(self, removed: Collection[Target], head: Target) -> Edits:
        """What to add to `edits(removed)` so that `head` is gone too."""
        # The new map reads only survivors, which the old one leaves as they are, so it can simply follow.
        gone = [head, *(other for other in removed if other.layer == head.layer)]
        return frozenset(replace(edit, order=1) for edit in self.edits(gone))

    def ablations(self, removed: Collection[Target]) -> Ablations:
        """What would stand in for each surviving head, were it alone to go next."""
        return {
            HookPoint(layer, Kind.HEADS): self._linear(layer, self._stand_ins(layer, removed))
            for layer in self._model.attention_layers
        }

    def losses(self, layer: int) -> Floats:
        """[heads × head width] the root mean square of what removing its head takes from each coordinate."""
        lost = np.eye(len(self._owners)) - self._stand_ins(layer, ())
        sizes: Floats = np.sqrt((lost * (self.moments(layer) @ lost)).sum(0).clip(0))
        return sizes

    def moments(self, layer: int) -> Floats:
        """Second moments, about the mean where a bias can take that up."""
        spread = self._spreads[layer]
        return spread.covariance + (0 if self._centred else np.outer(spread.mean, spread.mean))

    def _stand_ins(self, layer: int, removed: Collection[Target]) -> Floats:
        """The square matrix that predicts each surviving head's output from the other survivors'."""
        matrix, kept = np.zeros((len(self._owners),) * 2), self._kept(layer, removed)
        if self.name == "refit" and kept.any():
            # One inverse gives every head's regression on the others.
            precision = np.linalg.inv(_penalised(self.moments(layer)[np.ix_(kept, kept)]))
            for head in np.unique(self._owners[kept]):
                rows = self._owners[kept] == head
                slopes = -np.linalg.solve(precision[np.ix_(rows, rows)], precision[np.ix_(rows, ~rows)]).T
                matrix[np.ix_(kept & (self._owners != head), self._owners == head)] = slopes
        return matrix

    def _kept(self, layer: int, removed: Collection[Target]) -> NDArray[np.bool_]:
        gone = {head.index for head in removed if head.layer == layer}
        return np.array([owner not in gone for owner in self._owners])

    def _linear(self, layer: int, matrix: Floats) -> Linear:
        mean = self._spreads[layer].mean * self._centred
        return projections.linear(self._model, matrix, mean - mean @ matrix)


def _penalised(moments: Floats) -> Floats:
    # The last term keeps a head that never varies, such as a zeroed one, from making this singular.
    variances = np.diag(moments)
    penalised: Floats = moments + np.diag(_RIDGE * variances + 1e-8 * variances.mean() + 1e-30)
    return penalised
