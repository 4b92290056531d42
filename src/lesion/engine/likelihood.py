"""Loss on windows of text."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional

from lesion.data.examples import Example, Reading, Tokens
from lesion.engine import stages
from lesion.engine.batching import Blocks
from lesion.engine.edits import Edits
from lesion.engine.layout import pack, unshared
from lesion.engine.records import Arrays
from lesion.engine.replacements import Replacer
from lesion.engine.runner import START, Runner, Trace
from lesion.progress import SILENT, Progress


def losses(
    runner: Runner, windows: Sequence[Tokens], edit_sets: Sequence[Edits], progress: Progress = SILENT
) -> NDArray[np.float64]:
    """[edit sets, windows] the mean cross-entropy, in nats, of every token but the first.

    The windows are equally long, and the edits take no values from other runs. Unlike a sweep, this makes
    no intact pass of its own.
    """
    examples = [Example(row, window[:-1], reading=Reading("all")) for row, window in enumerate(windows)]
    found, blocks = np.zeros((len(edit_sets), len(windows))), Blocks(runner, examples)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        block, trace = pack(blocks.of(indices), runner.model.device, unshared), Trace()
        replacer, reads = Replacer(runner, block), block.grid.flatten()
        targets = reads.new_tensor([windows[i][1:] for i in indices])
        for before, step in zip([None, *steps], steps, strict=False):
            changed = () if before is None else edit_sets[step] ^ edit_sets[before]
            start = min((edit.target.point for edit in changed), default=START)
            taps = replacer.taps(edit_sets[step])
            logits = runner.forward(block, taps, trace=trace, start=start, reads=reads)
            own = functional.cross_entropy(logits, targets.flatten(), reduction="none")
            del logits
            yield (own.view_as(targets).mean(1).cpu().numpy(),)

    for piece in stages.by_step(blocks, ("losses", windows, edit_sets), len(edit_sets), work, progress):
        (found[piece.step, piece.indices],) = piece.values
    return found
