"""The logit lens: the model's own last steps, applied to the residual stream of any layer."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine import temporary
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.model.anatomy import Layer, from_rows
from lesion.engine.model.model import Model
from lesion.engine.packing.interface import call_flat
from lesion.engine.packing.prefix_tree import pack
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind

_ROWS = 256
"""Of logits, at one time."""


def unembed(model: Model, stream: Tensor) -> Tensor:
    """[R, width] in place of the last block's output → [R, vocabulary], with any norm, scale and cap."""
    rows, reads = stream.to(model.dtype), torch.arange(len(stream), device=stream.device)

    def skipped(layer: Layer, inputs: Tensor, *_: Any, **__: Any) -> Any:
        return (from_rows(rows, inputs), None) if layer.returns_tuple else from_rows(rows, inputs)

    with ExitStack() as stack:
        for layer in model.anatomy.layers:
            stack.enter_context(temporary.attribute(layer.block, "forward", partial(skipped, layer)))
        return call_flat(model.hf_model, 0 * reads, 0 * reads, reads, lambda *_: rows)


class LensReading(NamedTuple):
    """At Q positions, example by example. The layers are the embeddings, and then each block's output."""

    likeliest: NDArray[np.int64]
    """[Q, layers], and so are the next three."""
    probability: NDArray[np.float64]
    target_rank: NDArray[np.int64]
    """From 1."""
    target_probability: NDArray[np.float64]
    target: NDArray[np.int64]
    """[Q] the prompt's next token. At its end, the likeliest of the answers' first tokens, or else of all."""
    top: NDArray[np.int64]
    """[Q, k] the last layer's likeliest tokens, and next their probabilities."""
    top_probability: NDArray[np.float64]


def read(
    runner: Runner, examples: Sequence[Example], counts: Sequence[int], k: int, progress: Progress = SILENT
) -> LensReading:
    """At each example's last `counts` positions."""
    model = runner.model
    points = [HookPoint(0, Kind.RESID_PRE), *model.points(Kind.RESID_POST)]
    batches = Batches(runner, [Example(example.row, example.context) for example in examples], kept=points)

    def work(indices: list[int]) -> Arrays:
        batch, hooks = pack(batches.of(indices), model.device), Hooks()
        places = [
            (owner, i, p)
            for owner, i in enumerate(indices)
            for p in range(len(examples[i].context))[-counts[i] :]
        ]
        seen = hooks.record(points, batch.grid[[x[0] for x in places], [x[2] for x in places]])
        runner.watch(batch, hooks)
        streams, found = torch.stack([seen[point] for point in points], 1), []
        for first in range(0, len(places), step := max(_ROWS // len(points), 1)):
            some = streams[first : first + step]
            logits = unembed(model, some.flatten(0, 1)).unflatten(0, some.shape[:2])
            choices = [_choices(examples[i], position) for _, i, position in places[first : first + step]]
            found.append(_summarised(logits.softmax(-1), choices, k))
        return tuple(torch.cat(each).cpu().numpy() for each in zip(*found, strict=True))

    pieces = list(loop.by_batch(batches, ("lens", examples, counts, k), work, progress))
    order = np.argsort(np.concatenate([np.repeat(i, np.take(counts, i)) for i, _ in pieces]), kind="stable")
    joined = (np.concatenate(each)[order] for each in zip(*(own for _, own in pieces), strict=True))
    return LensReading(*(own.astype(np.promote_types(own.dtype, np.int64)) for own in joined))


def _choices(example: Example, position: int) -> list[int]:
    return [*example.context[position + 1 : position + 2]] or [answer[0] for answer in example.answers]


def _summarised(p: Tensor, choices: Sequence[list[int]], k: int) -> tuple[Tensor, ...]:
    """[Q, layers, vocabulary] probabilities → the fields of a `LensReading`."""
    (top_probability, top), (probability, likeliest) = p[:, -1].topk(min(k, p.shape[-1])), p.max(-1)
    best = (own[int(p[i, -1, own].argmax())] if own else int(top[i, 0]) for i, own in enumerate(choices))
    target = top.new_tensor([*best])
    chance = p.gather(2, target[:, None, None].expand(-1, p.shape[1], 1))
    return likeliest, probability, 1 + (p > chance).sum(-1), chance[..., 0], target, top, top_probability
