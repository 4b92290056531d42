"""Loss, and the KL from the intact model, on windows of text."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional

from lesion.data.tokens.examples import Example, Reading, Tokens
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import START, ActivationCache, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.prefix_tree import pack, unshared
from lesion.progress import SILENT, Progress


def losses(
    runner: Runner, windows: Sequence[Tokens], edit_sets: Sequence[Edits], progress: Progress = SILENT
) -> NDArray[np.float64]:
    """[edit sets, windows] the mean cross-entropy, in nats, of every token but the first.

    The windows are equally long, and the edits take no values from other runs. Unlike a sweep, this makes
    no extra pass of the intact model.
    """
    examples = [Example(row, window[:-1], reading=Reading("all")) for row, window in enumerate(windows)]
    found, batches = np.zeros((len(edit_sets), len(windows))), Batches(runner, examples)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        batch, cache = pack(batches.of(indices), runner.model.device, unshared), ActivationCache()
        replacer, reads = Replacer(runner, batch), batch.grid.flatten()
        targets = reads.new_tensor([windows[i][1:] for i in indices])
        for before, step in zip([None, *steps], steps, strict=False):
            changed = () if before is None else edit_sets[step] ^ edit_sets[before]
            start = min((edit.target.point for edit in changed), default=START)
            hooks = replacer.hooks(edit_sets[step])
            logits = runner.forward(batch, hooks, cache=cache, start=start, reads=reads)
            by_token = functional.cross_entropy(logits, targets.flatten(), reduction="none")
            del logits
            yield (by_token.view_as(targets).mean(1).cpu().numpy(),)

    for piece in loop.by_step(batches, ("losses", windows, edit_sets), len(edit_sets), work, progress):
        (found[piece.step, piece.indices],) = piece.values
    return found


def divergences(
    runner: Runner, windows: Sequence[Tokens], edit_sets: Sequence[Edits], progress: Progress = SILENT
) -> NDArray[np.float64]:
    """[edit sets, windows] the mean KL(intact ‖ edited) of the next token, in nats, over all positions."""
    examples = [Example(row, window, reading=Reading("all")) for row, window in enumerate(windows)]
    found, needs = np.zeros((len(edit_sets), len(windows))), Needs(edit_sets)
    batches = Batches(runner, examples, kept=needs.points(runner.model.n_layers))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        passes = Passes(runner, batches.of(indices), needs)
        clean = passes.clean.log_softmax(-1)
        for step in steps:
            edited = passes.logits(edit_sets[step]).log_softmax(-1)
            by_read = functional.kl_div(edited, clean, reduction="none", log_target=True).sum(-1)
            yield (by_read[passes.batch.energy_reads].view(len(indices), -1).mean(1).cpu().numpy(),)

    for piece in loop.by_step(batches, ("divergences", edit_sets), len(edit_sets), work, progress):
        (found[piece.step, piece.indices],) = piece.values
    return found
