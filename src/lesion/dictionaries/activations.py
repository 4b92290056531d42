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
class Lesson:
    """What is to be learned at a site."""

    site: Site
    start: Dictionary | None = None
    """A dictionary to fine-tune. Its centring, normalisation and skip term are kept."""
    boosted: Dictionary | None = None
    """A dictionary whose error is the target."""
    through: int | None = None
    """The layer that reads the site, if its attention's write and its output are wanted as well."""

    @property
    def copies(self) -> bool:
        """Whether the targets are the inputs."""
        return not (self.site.input or self.start or self.boosted)

    def pose(self, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The site's values → the trainer's inputs and targets."""
        if own := self.start or self.boosted:
            inputs, outputs = inputs.to(own.bias), outputs.to(own.bias)
        if self.start:
            frame = self.start.frame(inputs, outputs)
            return frame.inputs, frame.targets(outputs)
        return inputs, outputs - self.boosted.reconstruct(inputs, outputs) if self.boosted else outputs


def collect(
    runner: Runner,
    lesson: Lesson,
    windows: Sequence[Tokens],
    tokens: int,
    space: Workspace,
    progress: Progress,
) -> tuple[Values, Values, Values]:
    """[tokens, width] inputs and targets, on disk. With `lesson.through`, also [tokens, 2 × width] steps."""
    width, each = width_of(runner.model, lesson.site), len(windows[0]) - 1
    # A piece is what a kill can lose, so it is at most one pass of the model.
    piece = [Example(row, window) for row, window in enumerate(windows[: max(1, _PIECE // each)])]
    step, own = len(split_batches(runner, piece)[0]), 1 if lesson.copies else 2
    further = (
        [] if lesson.through is None else [Site(HookPoint(lesson.through, kind)) for kind in TRANSITION[1:]]
    )

    def make(number: int) -> Values:
        batches = read_sites(runner, [lesson.site, *further], windows[number * step : (number + 1) * step])
        return torch.cat(list(map(side_by_side, batches)))[: tokens - number * step * each].numpy()

    def side_by_side(pairs: list[Pair]) -> Tensor:
        parts = [*lesson.pose(*pairs[0])[:own]]
        if further:
            parts += [pairs[1][0], lesson.pose(*pairs[2])[0]]
        return torch.cat(parts, dim=1).cpu()

    rows = space.rows((tokens, width * (own + len(further))), step * each, make, progress)
    inputs = rows[:, :width]
    return inputs, inputs if lesson.copies else rows[:, width : 2 * width], rows[:, own * width :]
