"""The trained dictionaries that GAE is compared with."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from lesion.dictionaries.activations import Objective
from lesion.dictionaries.codes import Decoder, Encoded, encode
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.site_values import Pair
from lesion.dictionaries.training import Recipe, Trainer
from lesion.progress import Progress
from lesion.sites import Site

TILT = 2.0
Coded = tuple[Encoded, Decoder]


@dataclass(frozen=True)
class Baselines:
    """Trains the dictionaries of one site."""

    site: Site
    recipe: Recipe
    device: torch.device
    progress: Progress

    def train(self, name: str, pair: Pair, objective: Objective | None = None, **changes: Any) -> Dictionary:
        objective = objective or Objective(self.site)
        pieces = [
            objective.inputs_and_targets(*piece) for piece in zip(*(x.split(8192) for x in pair), strict=True)
        ]
        inputs, targets = (torch.cat(parts).cpu().numpy() for parts in zip(*pieces, strict=True))
        trainer = Trainer(replace(self.recipe, **changes), inputs, targets, self.device, objective.start)
        progress = self.progress.at(f"Training at {self.site}: {name}")
        for _ in progress.track(range(trainer.steps), trainer.steps):
            trainer.advance()
        return replace(trainer.dictionary, site=self.site, transcoder=bool(self.site.input), centred=False)

    def on_shift(self, fixed: Dictionary, pair: Pair, test: Pair) -> dict[str, Coded]:
        """The baselines that see the shifted text, applied to the test tokens."""
        features, k = max(self.recipe.features // 4, 1), max(self.recipe.k // 4, 1)
        booster = self.train("SAEBoost", pair, Objective(self.site, boosted=fixed), features=features, k=k)
        (first, one), (second, two) = coded(fixed, test), coded(booster, test)
        return {
            "fine-tuned": coded(self.train("fine-tuned", pair, Objective(self.site, start=fixed)), test),
            "retrained": coded(self.train("retrained", pair), test),
            "SAEBoost": (
                replace(first, codes=sparse.hstack([first.codes, second.codes], format="csr")),
                Decoder(np.vstack([one.directions, two.directions]), one.bias + two.bias),
            ),
        }


def coded(dictionary: Dictionary, pair: Pair) -> Coded:
    return encode(dictionary, *pair), Decoder.of(dictionary)
