"""What a dictionary is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lesion.data.examples import Tokens
from lesion.dictionaries.codes import Values
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.workspace import Workspace
from lesion.engine.runner import Runner
from lesion.engine.site_values import read_site, width_of
from lesion.progress import Progress
from lesion.sites import Site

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
) -> tuple[Values, Values]:
    """[tokens, width] inputs and targets, on disk."""
    width, each = width_of(runner.model, lesson.site), len(windows[0]) - 1
    step = max(1, _PIECE // each)

    def make(number: int) -> Values:
        posed = lesson.pose(*read_site(runner, lesson.site, windows[number * step : (number + 1) * step]))
        return (
            (posed[0] if lesson.copies else torch.cat(posed, dim=1))[: tokens - number * step * each]
            .cpu()
            .numpy()
        )

    rows = space.rows((tokens, width * (1 if lesson.copies else 2)), step * each, make, progress)
    return (rows, rows) if lesson.copies else (rows[:, :width], rows[:, width:])
