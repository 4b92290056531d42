"""Some of an SAE's features, as the observables of a spectrum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.dictionaries.dictionary import Dictionary

# All features are computed before some are chosen, so tokens go a few at a time.
_ROWS = 512
_ENCODING = ("encoder", "encoder_bias", "offset", "threshold", "gate_bias", "log_gain")


@dataclass(frozen=True, eq=False)
class Chosen:
    dictionary: Dictionary
    features: NDArray[np.int64]

    @classmethod
    def best(cls, dictionary: Dictionary, values: NDArray[np.float32], count: int, rule: str) -> "Chosen":
        """The features with the highest `variance` or `firing-rate` on [tokens, width] values."""
        sums = torch.zeros(3, len(dictionary), dtype=torch.float64)
        for rows in torch.from_numpy(values).split(_ROWS):
            codes = dictionary.features(rows.to(dictionary.bias))
            sums += torch.stack([(codes != 0).sum(0), codes.sum(0), codes.square().sum(0)]).cpu()
        rate, mean, square = (sums / len(values)).numpy()
        scores = rate if rule == "firing-rate" else square - mean**2
        return cls(dictionary, np.argsort(-scores, kind="stable")[:count])

    def on(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """[tokens, width] → [tokens, features]."""
        own, chosen = (
            replace(self.dictionary, skip=None).to(device),
            torch.tensor(self.features, device=device),
        )
        return lambda values: torch.cat(
            [own.features(rows)[:, chosen] for rows in values.float().split(_ROWS)]
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        """With `describe`, all that encoding needs."""
        kept = {name: own.cpu().numpy() for name, own in self.dictionary.tensors.items() if name in _ENCODING}
        return kept | {"features": self.features}

    @staticmethod
    def describe(dictionary: Dictionary) -> dict[str, Any]:
        return {name: getattr(dictionary, name) for name in ("activation", "k", "normalisation", "centred")}

    @classmethod
    def read(cls, arrays: Mapping[str, NDArray[Any]], about: Mapping[str, Any]) -> "Chosen":
        tensors: dict[str, Any] = {name: torch.tensor(arrays[name]) for name in _ENCODING if name in arrays}
        blank = Dictionary(tensors["encoder"], tensors["encoder_bias"], torch.zeros(0), torch.zeros(0))
        return cls(
            replace(blank, **tensors, **{name: about[name] for name in cls.describe(blank)}),
            arrays["features"],
        )
