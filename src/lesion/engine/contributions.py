"""What each head reads from each position, and what that writes to the logit of a token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lesion.data.examples import Example
from lesion.engine.attention import Attention
from lesion.engine.attribution import pull_back, readout_direction, through_linear
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.layout import Block, pack, unshared
from lesion.engine.runner import Runner, Taps
from lesion.progress import SILENT, Progress
from lesion.targets import Kind, Point

Steps = Sequence[tuple[int, int]]
"""Rising positions, each with the token that is predicted there."""


@dataclass(frozen=True)
class Contributions:
    """Both are [steps, all heads, positions]."""

    reads: NDArray[np.float32]
    """Attention weights."""
    writes: NDArray[np.float32]
    """Each weight times its value's direct effect on the step's token."""


def contributions(
    runner: Runner,
    examples: Sequence[Example],
    steps: Sequence[Steps],
    *,
    bare: bool = False,
    progress: Progress = SILENT,
) -> Iterator[tuple[int, Contributions]]:
    """One pass for each example, in any order, with its index. The examples have no answers.

    Over positions, a head's writes sum to its part of the logit in `attribution`. With `bare`, every norm
    is left out, and values go through the output projection straight to the token's unembedding.
    """
    blocks = split_blocks(runner, examples, kept=runner.model.points(Kind.V))
    for indices in progress.track(blocks, len(blocks)):
        release_memory()
        block = pack([examples[i] for i in indices], runner.model.device, unshared)
        yield from zip(indices, _of_block(runner, block, [steps[i] for i in indices], bare), strict=True)


def _of_block(runner: Runner, block: Block, steps: list[Steps], bare: bool) -> Iterator[Contributions]:
    model, width = runner.model, block.grid.shape[1]
    owners, positions, tokens = block.tokens.new_tensor(
        [(i, *step) for i, own in enumerate(steps) for step in own]
    ).T
    nodes, last = block.grid[owners, positions], Point(model.n_layers - 1, Kind.RESID_POST)
    reads = torch.zeros(len(nodes), model.n_layers, model.n_heads, width, device=model.device)
    values, seen = dict[int, Tensor](), dict[Point, Tensor]()

    def attended(layer: int, attention: Attention) -> None:
        values[layer] = attention.value.contiguous()
        for rows, part in attention.parts(nodes):
            weights = part.view.flat(part.weights().transpose(1, 2))
            reads[torch.searchsorted(nodes, rows), layer, :, : weights.shape[-1]] = weights.to(reads)

    def keep(point: Point, own: Tensor) -> None:
        seen[point] = own[nodes][None]

    watchers = {point: partial(keep, point) for point in (*model.points(Kind.HEADS), last)}
    routes = {point: partial(attended, point.layer) for point in model.points(Kind.ROUTE)}
    runner.watch(block, Taps(watchers={**watchers, **routes}))

    choice = functional.one_hot(tokens, model.anatomy.vocabulary)[None].float()
    if bare:
        direction, _ = through_linear(model.hf_model.get_output_embeddings(), seen[last], choice)
    else:
        _, direction, _ = readout_direction(model, seen[last], choice)
    writes = torch.zeros_like(reads)
    for index, layer in enumerate(model.anatomy.layers):
        flat = seen[Point(index, Kind.HEADS)].flatten(2)
        slope, _ = (
            through_linear(layer.projection, flat, direction)
            if bare
            else pull_back(layer, Kind.HEADS, flat, direction)
        )
        # Each head reads the values of its group.
        grouped = slope[0].view(len(nodes), values[index].shape[1], -1, model.anatomy.head_width)
        for owner in range(len(steps)):
            own, read = owners == owner, values[index][block.grid[owner]].float()
            writes[own, index] = torch.einsum("skgw,tkw->skgt", grouped[own], read).flatten(1, 2)
    writes *= reads
    for owner, example in enumerate(block.examples):
        yield Contributions(
            *(x[owners == owner, ..., : example.length].flatten(1, 2).cpu().numpy() for x in (reads, writes))
        )
