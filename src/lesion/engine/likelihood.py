"""Loss on windows of text."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional

from lesion.data.examples import Example, Reading, Tokens
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.edits import Edits
from lesion.engine.layout import pack, unshared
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
    found, blocks = np.zeros((len(edit_sets), len(windows))), split_blocks(runner, examples)
    for indices in progress.track(blocks, len(blocks)):
        release_memory()
        block, trace = pack([examples[i] for i in indices], runner.model.device, unshared), Trace()
        replacer, reads = Replacer(runner, block), block.grid.flatten()
        targets = reads.new_tensor([windows[i][1:] for i in indices])
        for place, edits in enumerate(edit_sets):
            changed = edits ^ edit_sets[place - 1] if place else ()
            start = min((edit.target.point for edit in changed), default=START)
            logits = runner.forward(block, replacer.taps(edits), trace=trace, start=start, reads=reads)
            own = functional.cross_entropy(logits, targets.flatten(), reduction="none")
            found[place, indices] = own.view_as(targets).mean(1).cpu().double().numpy()
    return found
