"""Put other values in one activation's place, and see what the model then predicts."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example, Reading, Tokens
from lesion.dictionaries.codes import Values
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.readout import Readout
from lesion.engine.forward.runner import ActivationCache, Hooks, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.prefix_tree import Batch, pack, unshared
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import HookPoint

# Rows of logits whose temporaries stay in the cache.
_ROWS = 16


def spliced_losses(
    runner: Runner,
    point: HookPoint,
    windows: Sequence[Tokens],
    replacements: Sequence[Values],
    progress: Progress = SILENT,
) -> tuple[Floats, Floats]:
    """[replacements, windows] the rise in cross-entropy, and KL(intact ‖ spliced), in nats a token.

    A replacement is [windows × (length − 1), width], for all but each window's first token. That one is left
    as it is, and its prediction is not counted.
    """
    examples = [Example(row, window[:-1], reading=Reading("all")) for row, window in enumerate(windows)]
    found, batches = np.zeros((2, len(replacements), len(windows))), Batches(runner, examples)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        batch, cache = pack(batches.of(indices), runner.model.device, unshared), ActivationCache()
        reads = batch.grid[:, 1:].flatten()
        targets = reads.new_tensor([windows[i][2:] for i in indices]).view(-1, 1)
        intact = runner.forward(batch, cache=cache, reads=reads).log_softmax(-1)
        for values in (replacements[step] for step in steps):
            spliced = values.reshape(len(windows), -1, values.shape[1])[indices, :-1]
            hooks = putting(point, batch, reads, torch.from_numpy(spliced).flatten(0, 1))
            logits = runner.forward(batch, hooks, cache=cache, start=point, reads=reads, keep=False)
            pieces = zip(*(x.split(_ROWS) for x in (intact, logits, targets)), strict=True)
            scores = torch.cat([_compare(*piece) for piece in pieces], dim=1)
            del logits, pieces
            yield (scores.view(2, len(indices), -1).mean(2).cpu().numpy(),)

    about = "spliced losses", point, windows, replacements
    for piece in loop.by_step(batches, about, len(replacements), work, progress):
        (found[:, piece.step, piece.indices],) = piece.values
    return found[0], found[1]


def spliced_metric(
    runner: Runner, point: HookPoint, examples: Sequence[Example], replacements: Sequence[Values]
) -> Floats:
    """[replacements, examples]. Each is [tokens, width], for all but each prompt's first token, in order."""
    sizes = [len(example.context) - 1 for example in examples]
    starts, batches = np.cumsum([0, *sizes]), Batches(runner, examples)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        batch, cache = pack(batches.of(indices), runner.model.device, unshared), ActivationCache()
        readout = Readout(batch, runner.forward(batch, cache=cache))
        nodes = torch.cat([batch.nodes_of(slot, None)[1 : sizes[i] + 1] for slot, i in enumerate(indices)])
        rows = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in indices])
        for step in steps:
            hooks = putting(point, batch, nodes, torch.from_numpy(replacements[step][rows]))
            logits = runner.forward(batch, hooks, cache=cache, start=point, keep=False)
            yield (readout.value(logits).cpu().numpy(),)

    found = np.zeros((len(replacements), len(examples)))
    for piece in loop.by_step(batches, ("spliced metric", point, replacements), len(replacements), work):
        (found[piece.step, piece.indices],) = piece.values
    return found


def _compare(intact: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    drop = intact - logits.log_softmax(-1)
    return torch.stack([drop.gather(1, targets)[:, 0], (intact.exp() * drop).sum(-1)])


def putting(point: HookPoint, batch: Batch, where: Tensor, new: Tensor) -> Hooks:
    """Hooks that put [len(where), width] values at these nodes."""
    slots = torch.full_like(batch.tokens, -1)
    slots[where] = torch.arange(len(where), device=slots.device)

    def put(values: Tensor, nodes: Tensor | None) -> Tensor:
        rows = slots if nodes is None else slots[nodes]
        return new.to(values)[rows].where(rows[:, None] >= 0, values.flatten(1)).view(values.shape)

    return Hooks({point: [put]})
