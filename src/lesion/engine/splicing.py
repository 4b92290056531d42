"""Put other values in one activation's place, and see what the model then predicts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.examples import Example, Reading, Tokens
from lesion.engine import stages
from lesion.engine.batching import Blocks
from lesion.engine.layout import Block, pack, unshared
from lesion.engine.readout import Readout
from lesion.engine.records import Arrays
from lesion.engine.runner import Runner, Taps, Trace
from lesion.progress import SILENT, Progress
from lesion.targets import Point

Floats = NDArray[np.float64]
Values = NDArray[np.float32]
# Rows of logits whose temporaries stay in the cache.
_ROWS = 16


def spliced_losses(
    runner: Runner,
    point: Point,
    windows: Sequence[Tokens],
    replacements: Sequence[Values],
    progress: Progress = SILENT,
) -> tuple[Floats, Floats]:
    """[replacements, windows] the rise in cross-entropy, and KL(intact ‖ spliced), in nats a token.

    A replacement is [windows × (length − 1), width], for all but each window's first token. That one is left
    as it is, and its prediction is not counted.
    """
    examples = [Example(row, window[:-1], reading=Reading("all")) for row, window in enumerate(windows)]
    found, blocks = np.zeros((2, len(replacements), len(windows))), Blocks(runner, examples)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        block, trace = pack(blocks.of(indices), runner.model.device, unshared), Trace()
        reads = block.grid[:, 1:].flatten()
        targets = reads.new_tensor([windows[i][2:] for i in indices]).view(-1, 1)
        intact = runner.forward(block, trace=trace, reads=reads).log_softmax(-1)
        for values in (replacements[step] for step in steps):
            own = values.reshape(len(windows), -1, values.shape[1])[indices, :-1]
            taps = _putting(point, block, reads, torch.from_numpy(own).flatten(0, 1))
            logits = runner.forward(block, taps, trace=trace, start=point, reads=reads, keep=False)
            pieces = zip(*(x.split(_ROWS) for x in (intact, logits, targets)), strict=True)
            scores = torch.cat([_compare(*piece) for piece in pieces], dim=1)
            del logits, pieces
            yield (scores.view(2, len(indices), -1).mean(2).cpu().numpy(),)

    about = "spliced losses", point, windows, replacements
    for piece in stages.by_step(blocks, about, len(replacements), work, progress):
        (found[:, piece.step, piece.indices],) = piece.values
    return found[0], found[1]


def spliced_metric(
    runner: Runner, point: Point, examples: Sequence[Example], replacements: Sequence[Values]
) -> Floats:
    """[replacements, examples]. Each is [tokens, width], for all but each prompt's first token, in order."""
    sizes = [len(example.context) - 1 for example in examples]
    starts, blocks = np.cumsum([0, *sizes]), Blocks(runner, examples)

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        block, trace = pack(blocks.of(indices), runner.model.device, unshared), Trace()
        readout = Readout(block, runner.forward(block, trace=trace))
        nodes = torch.cat([block.nodes_of(own, None)[1 : sizes[i] + 1] for own, i in enumerate(indices)])
        rows = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in indices])
        for step in steps:
            taps = _putting(point, block, nodes, torch.from_numpy(replacements[step][rows]))
            logits = runner.forward(block, taps, trace=trace, start=point, keep=False)
            yield (readout.value(logits).cpu().numpy(),)

    found = np.zeros((len(replacements), len(examples)))
    for piece in stages.by_step(blocks, ("spliced metric", point, replacements), len(replacements), work):
        (found[piece.step, piece.indices],) = piece.values
    return found


def _compare(intact: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    drop = intact - logits.log_softmax(-1)
    return torch.stack([drop.gather(1, targets)[:, 0], (intact.exp() * drop).sum(-1)])


def _putting(point: Point, block: Block, where: Tensor, new: Tensor) -> Taps:
    """Taps that put [len(where), width] values at these nodes."""
    slots = torch.full_like(block.tokens, -1)
    slots[where] = torch.arange(len(where), device=slots.device)

    def put(values: Tensor, nodes: Tensor | None) -> Tensor:
        own = slots if nodes is None else slots[nodes]
        return new.to(values)[own].where(own[:, None] >= 0, values.flatten(1)).view(values.shape)

    taps = Taps()
    taps.edits[point].append(put)
    return taps


Scores = Callable[[Values], Floats]
"""[prompts, variants, width] values for the last token → [prompts, variants] scores."""


def last_token_scores(
    runner: Runner,
    point: Point,
    prompts: Sequence[Tokens],
    most: int,
    about: object,
    use: Callable[[list[int], Scores], Floats],
    progress: Progress = SILENT,
) -> Iterator[tuple[list[int], Floats, Floats]]:
    """For each block: its indices, its intact scores, and what `use` makes of a way to score variants.

    A call takes up to `most` variants of each prompt. `about` is all that `use` depends on. The score is the
    logit of the intact model's choice, less the mean logit. The prompts are equally long.
    """
    # For the size of a block, a variant costs what an answer of two tokens does.
    answers = tuple((variant, 0) for variant in range(most))
    blocks = Blocks(runner, [Example(row, own, answers) for row, own in enumerate(prompts)], ordered=True)

    def work(indices: list[int]) -> Arrays:
        own = [prompts[index] for index in indices]
        # Each variant has a last token of its own, on a prefix that all share.
        examples = [Example(row, own[row // most]) for row in range(len(own) * most)]
        block = pack(
            examples, runner.model.device, lambda e: [e.row // most] * (len(e.context) - 1) + [e.row]
        )
        trace, lasts = Trace(keys_values={}), block.reads.view(len(own), most)
        logits = runner.forward(block, trace=trace, reads=lasts[:, 0])
        choice = logits.argmax(-1)
        scores = partial(_score_variants, runner, point, block, trace, lasts, choice)
        return _centred(logits, choice), use(indices, scores)

    for indices, (intact, made) in stages.by_block(blocks, ("last tokens", point, about), work, progress):
        yield indices, intact, made


def _score_variants(
    runner: Runner, point: Point, block: Block, trace: Trace, lasts: Tensor, choice: Tensor, values: Values
) -> Floats:
    count = values.shape[1]
    nodes = lasts[:, :count].flatten()
    taps = _putting(point, block, nodes, torch.from_numpy(values).flatten(0, 1))
    logits = runner.forward(block, taps, trace=trace, start=point, nodes=nodes, reads=nodes, keep=False)
    return _centred(logits, choice.repeat_interleave(count)).reshape(-1, count)


def _centred(logits: Tensor, choice: Tensor) -> Floats:
    return (logits.gather(1, choice[:, None])[:, 0] - logits.mean(-1)).cpu().double().numpy()
