"""What a dictionary is trained on."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example, Tokens
from lesion.dictionaries.codes import Values
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.site_values import Pair, read_sites, width_of
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.journal import CutShortError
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
    path: Path,
    progress: Progress,
) -> tuple[Values, Values, Values]:
    """[tokens, width] inputs and targets. With `next_layer`, also its write and output, joined.

    They are kept side by side in the file, which is continued if an earlier attempt began it.
    """
    width, each = width_of(runner.model, objective.site), len(windows[0]) - 1
    # A piece is what a kill can lose, so it is at most one pass of the model.
    piece = [Example(row, window) for row, window in enumerate(windows[: max(1, _PIECE // each)])]
    step, n_parts = len(Batches(runner, piece).cut()[0]), 1 if objective.copies else 2
    layer = objective.next_layer
    further = [] if layer is None else [Site(HookPoint(layer, kind)) for kind in TRANSITION[1:]]
    columns, pieces = width * (n_parts + len(further)), range(-(-tokens // (step * each)))
    size, piece_size = 4 * tokens * columns, 4 * step * each * columns

    def side_by_side(pairs: list[Pair]) -> Tensor:
        parts = [*objective.inputs_and_targets(*pairs[0])[:n_parts]]
        if further:
            parts += [pairs[1][0], objective.inputs_and_targets(*pairs[2])[0]]
        return torch.cat(parts, dim=1).cpu()

    with path.open("ab") as file:
        pieces = pieces[len(pieces) if file.tell() == size else file.tell() // piece_size :]
        if size - file.tell() > (free := shutil.disk_usage(path.parent).free):
            raise CutShortError(
                f"The activations need {size / 1e9:,.1f} GB in {path.parents[1]}, which has "
                f"{free / 1e9:,.1f} GB free. Lower --tokens, or set HF_ASSETS_CACHE to a folder on a larger "
                "disk."
            )
        file.truncate(min(pieces.start * piece_size, size))
        for n in progress.track(pieces, len(pieces)) if pieces else ():
            batches = read_sites(runner, [objective.site, *further], windows[n * step : (n + 1) * step])
            file.write(torch.cat([*map(side_by_side, batches)])[: tokens - n * step * each].numpy().tobytes())
            file.flush()
            os.fsync(file.fileno())  # Their size alone says how many are there.
    rows = np.asarray(np.memmap(path, np.float32, "r", shape=(tokens, columns)))
    inputs = rows[:, :width]
    return inputs, inputs if objective.copies else rows[:, width : 2 * width], rows[:, n_parts * width :]
