"""The trained dictionaries that GAE is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.activations import Objective
from lesion.dictionaries.codes import Decoder, Encoded, encode
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.site_values import Pair, read_sites
from lesion.dictionaries.training import Recipe, Trainer
from lesion.engine.forward.runner import Runner
from lesion.progress import Progress
from lesion.sites import Site

TILT = 2.0
Coded = tuple[Encoded, Decoder]


def activations(
    runner: Runner, sites: Sequence[Site], windows: Sequence[Tokens], progress: Progress
) -> list[Pair]:
    """For all sites from one pass, on the CPU."""
    blocks = [
        [(x.cpu(), y.cpu()) for x, y in pairs] for pairs in read_sites(runner, sites, windows, progress)
    ]
    return [
        (torch.cat([x for x, _ in own]), torch.cat([y for _, y in own])) for own in zip(*blocks, strict=True)
    ]


@dataclass(frozen=True)
class Teacher:
    site: Site
    recipe: Recipe
    device: torch.device
    progress: Progress

    def train(self, name: str, pair: Pair, lesson: Objective | None = None, **changes: Any) -> Dictionary:
        lesson = lesson or Objective(self.site)
        pieces = [lesson.inputs_and_targets(*own) for own in zip(*(x.split(8192) for x in pair), strict=True)]
        inputs, targets = (torch.cat(own).cpu().numpy() for own in zip(*pieces, strict=True))
        trainer = Trainer(replace(self.recipe, **changes), inputs, targets, self.device, lesson.start)
        for _ in self.progress.at(f"Training at {self.site}: {name}").track(
            range(trainer.steps), trainer.steps
        ):
            trainer.advance()
        return replace(trainer.dictionary, site=self.site, transcoder=bool(self.site.input), centred=False)

    def on_shift(self, fixed: Dictionary, pair: Pair, test: Pair) -> dict[str, Coded]:
        """The baselines that see the shifted text, applied to the test tokens."""
        small: dict[str, Any] = {
            "features": max(self.recipe.features // 4, 1),
            "k": max(self.recipe.k // 4, 1),
        }
        booster = self.train("SAEBoost", pair, Objective(self.site, boosted=fixed), **small)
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
