"""The metric on prompts with other values in one activation's place."""

from collections.abc import Sequence

import numpy as np
import torch

from lesion.data.examples import Example
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.layout import pack, unshared
from lesion.engine.readout import Readout
from lesion.engine.runner import Runner, Trace
from lesion.engine.splicing import Floats, Values, _putting
from lesion.targets import Point


def spliced_metric(
    runner: Runner, point: Point, examples: Sequence[Example], replacements: Sequence[Values]
) -> Floats:
    """[replacements, examples]. Each is [tokens, width], for all but each prompt's first token, in order."""
    ends = np.cumsum([len(example.context) - 1 for example in examples])
    found = np.zeros((len(replacements), len(examples)))
    for indices in split_blocks(runner, examples):
        release_memory()
        block, trace = pack([examples[i] for i in indices], runner.model.device, unshared), Trace()
        readout = Readout(block, runner.forward(block, trace=trace))
        nodes = torch.cat(
            [
                block.nodes_of(owner, tuple(range(len(e.context))))[1:]
                for owner, e in enumerate(block.examples)
            ]
        )
        rows = np.concatenate([np.arange(ends[i] - len(examples[i].context) + 1, ends[i]) for i in indices])
        for place, values in enumerate(replacements):
            taps = _putting(point, block, nodes, torch.from_numpy(values[rows]))
            logits = runner.forward(block, taps, trace=trace, start=point, keep=False)
            found[place, indices] = readout.value(logits).cpu().double().numpy()
    return found
