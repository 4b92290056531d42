"""Many small runs that each add other offsets at one place, with gradients, for training an intervention."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits, PerRow, ablate
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Runner
from lesion.engine.model.model import Model
from lesion.units import CONTINUATION, Kind, Target

_EVERY = "all"


def shifted(model: Model, site: Target, offsets: Tensor, examples: Sequence[Example]) -> Edits:
    """Add each example's row of the [examples, width] offsets to its tokens at the site."""
    return ablate([resumable(model, site)], PerRow.of(1, offsets, (example.row for example in examples)))


def resumable(model: Model, site: Target) -> Target:
    """A block's output as the next one's input, so that a pass need not run that block again."""
    if site.kind is Kind.RESID_POST and site.layer + 1 < model.n_layers:
        return Target(site.layer + 1, Kind.RESID_PRE, at=site.at)
    return site


class Minibatches:
    """Fixed groups of examples. What lies before the site, in layers and in tokens, is run once and kept.

    Groups that the memory budget has no room for are run anew each time.
    """

    def __init__(self, runner: Runner, examples: Sequence[Example], site: Target, size: int) -> None:
        # Edits at a place leave the kept pass as it is.
        self._site = site if site.at else replace(site, at=(_EVERY, CONTINUATION))
        self._runner, self._room = runner, runner.memory
        examples = [replace(e, spans=(*e.spans, (_EVERY, (*range(len(e.context)),)))) for e in examples]
        self._needs = Needs([shifted(runner.model, self._site, torch.zeros(0), [])])
        self._batches = Batches(runner, examples, gradients=True, ordered=True)
        starts = range(0, len(examples), size)
        self.groups = [self._batches.cut(range(first, min(first + size, len(examples)))) for first in starts]
        """Each is one or more batches of indices."""
        self._kept: dict[int, Passes] = {}

    def metric(self, indices: list[int], offsets: Tensor) -> Tensor:
        """[B] for one batch of a group, with [B, width] offsets. Differentiable."""
        examples, model = self._batches.of(indices), self._runner.model
        if (passes := self._kept.get(indices[0])) is None:
            with torch.no_grad():
                passes = Passes(self._runner, examples, self._needs)
                self._room -= passes.keep_from(resumable(model, self._site).layer)
            self._kept |= {indices[0]: passes} if self._room >= 0 else {}
        return passes.readout.value(passes.logits(shifted(model, self._site, offsets, examples)))
