"""How far features' directions have moved."""

import json

import numpy as np
import pandas as pd

from lesion.dictionaries import site_values
from lesion.dictionaries.codes import Decoder, Encoded
from lesion.engine.model.model import Model
from lesion.methods.common.text import encoder_of
from lesion.stats.bootstrap import Floats
from lesion.units import HookPoint

_MOVED = 20
_PROMOTED = 6


class Drift:
    """Averages weight each feature by its summed activation on held-out tokens, times its decoder norm."""

    def __init__(self, original: Decoder, encoded: Encoded) -> None:
        self._original, self._codes = original.directions, abs(encoded.codes)
        self._lengths = np.linalg.norm(self._original, axis=1).astype(np.float64)
        self.weights: Floats = (
            np.bincount(self._codes.indices, self._codes.data, len(self._lengths)) * self._lengths
        )

    def cosines(self, decoder: Decoder) -> Floats:
        """[features] to the original. 1 for a direction that has not changed."""
        new = decoder.directions
        sizes = self._lengths * np.sqrt(np.einsum("fd,fd->f", new, new))
        cosines = np.einsum("fd,fd->f", self._original, new) / np.where(sizes > 0, sizes, 1)
        return np.where((new == self._original).all(1), 1.0, cosines.clip(-1, 1))

    def mean(self, cosines: Floats) -> float:
        return float(np.average(cosines, weights=self.weights)) if self.weights.any() else 1.0

    def fifth_percentile(self, cosines: Floats) -> float:
        if not self.weights.any():
            return 1.0
        return float(np.quantile(cosines, 0.05, weights=self.weights, method="inverted_cdf"))

    def by_token(self, cosines: Floats) -> Floats:
        """[tokens] the weighted sum over the features that fire."""
        sums: Floats = self._codes @ (cosines * self._lengths)
        return sums

    def most_moved(self, decoder: Decoder, model: Model, point: HookPoint) -> pd.DataFrame:
        """Among those that fire."""
        cosines, encoder = self.cosines(decoder), encoder_of(model)
        moved = np.flatnonzero((self.weights > 0) & (cosines < 1))
        moved = moved[np.argsort(cosines[moved], kind="stable")[:_MOVED]]
        table = pd.DataFrame({"feature": pd.Series([f"F{index}" for index in moved], dtype=str)}).assign(
            cosine=cosines[moved], weight=self.weights[moved] / (self.weights.sum() or 1)
        )
        if len(moved):
            for name, directions in (("before", self._original), ("after", decoder.directions)):
                logits = site_values.direct_logits(model, point, directions[moved])
                # Some models have spare rows that no token uses.
                tops = np.argsort(-logits[:, : len(model.tokenizer)], axis=1, kind="stable")[:, :_PROMOTED]
                pieces = [[encoder.pieces((token,))[0] for token in top] for top in tops.tolist()]
                table[f"promotes_{name}"] = [json.dumps(words, ensure_ascii=False) for words in pieces]
        return table
