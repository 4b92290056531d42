"""What a dictionary is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example, Tokens
from lesion.dictionaries.codes import Values
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.site_values import Pair, read_sites, width_of
from lesion.dictionaries.workspace import Workspace
from lesion.engine.forward.batching import split_batches
from lesion.engine.forward.runner import Runner
from lesion.progress import Progress
from lesion.sites import Site
from lesion.units import TRANSITION, HookPoint

# Tokens that are collected between two writes to disk.
_PIECE = 8192


@dataclass(frozen=True)
class Objective:
    """What a dictionary at a site learns to predict, and from what."""

    site: Site
    start: Dictionary | None = None
    """A dictionary to fine-tune. Its centring, normalisation and skip term are kept."""
    boosted: Dictionary | None = None
    """A dictionary whose error is the target."""
    next_layer: int | None = None
    """The layer that reads the site, if its attention's write and its output are wanted as well."""

    @property
    def copies(self) -> bool:
        """Whether the targets are the inputs."""
        return not (self.site.input or self.start or self.boosted)

    def inputs_and_targets(self, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The site's values → the trainer's inputs and targets."""
        if earlier := self.start or self.boosted:
            inputs, outputs = inputs.to(earlier.bias), outputs.to(earlier.bias)
        if self.start:
            normalised = self.start.normalise(inputs, outputs)
            return normalised.inputs, normalised.targets(outputs)
        return inputs, outputs - self.boosted.reconstruct(inputs, outputs) if self.boosted else outputs


def collect(
    runner: Runner,
    objective: Objective,
    windows: Sequence[Tokens],
    tokens: int,
    space: Workspace,
    progress: Progress,
) -> tuple[Values, Values, Values]:
    """[tokens, width] inputs and targets, on disk. With `next_layer`, also its write and output, joined."""
    width, each = width_of(runner.model, objective.site), len(windows[0]) - 1
    # A piece is what a kill can lose, so it is at most one pass of the model.
    piece = [Example(row, window) for row, window in enumerate(windows[: max(1, _PIECE // each)])]
    step, n_parts = len(split_batches(runner, piece)[0]), 1 if objective.copies else 2
    layer = objective.next_layer
    further = [] if layer is None else [Site(HookPoint(layer, kind)) for kind in TRANSITION[1:]]

    def make(number: int) -> Values:
        batches = read_sites(runner, [objective.site, *further], windows[number * step : (number + 1) * step])
        return torch.cat(list(map(side_by_side, batches)))[: tokens - number * step * each].numpy()

    def side_by_side(pairs: list[Pair]) -> Tensor:
        parts = [*objective.inputs_and_targets(*pairs[0])[:n_parts]]
        if further:
            parts += [pairs[1][0], objective.inputs_and_targets(*pairs[2])[0]]
        return torch.cat(parts, dim=1).cpu()

    rows = space.rows((tokens, width * (n_parts + len(further))), step * each, make, progress)
    inputs = rows[:, :width]
    return inputs, inputs if objective.copies else rows[:, width : 2 * width], rows[:, n_parts * width :]
