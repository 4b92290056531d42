"""What each head reads from each position, and what that writes to the logit of a token."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.measure.attribution import pull_back, readout_direction, through_linear
from lesion.engine.packing.attention import Attention
from lesion.engine.packing.prefix_tree import Batch, pack, unshared
from lesion.units import HookPoint, Kind

Steps = Sequence[tuple[int, int]]
"""Rising positions, each with the token that is predicted there."""


class Contributions(NamedTuple):
    """Both are [steps, all heads, positions]."""

    reads: NDArray[np.float32]
    """Attention weights."""
    writes: NDArray[np.float32]
    """Each weight times its value's direct effect on the step's token."""


def contributions(
    runner: Runner, examples: Sequence[Example], steps: Sequence[Steps], *, bare: bool = False
) -> list[Contributions]:
    """One pass over one batch of examples, which have no answers.

    Over positions, a head's writes sum to its part of the token's logit, with norms held as in `attribution`.
    With `bare`, every norm is left out, and values go through the output projection straight to the token's
    unembedding.
    """
    model, batch = runner.model, pack(examples, runner.model.device, unshared)
    listed = [(owner, *step) for owner in range(len(examples)) for step in steps[owner]]
    owners, positions, tokens = batch.tokens.new_tensor(listed).T
    reads, values, gates, seen = _watch(runner, batch, batch.grid[owners, positions])

    final = seen[HookPoint(model.n_layers - 1, Kind.RESID_POST)]
    choice = functional.one_hot(tokens, model.anatomy.vocabulary)[None].float()
    if bare:
        unembedding = model.hf_model.get_output_embeddings()  # It reads one stream, where there are several.
        direction, _ = through_linear(unembedding, final[..., : unembedding.in_features], choice)
    else:
        _, direction, _ = readout_direction(model, final, choice)
    writes = torch.zeros_like(reads)
    for index, point in enumerate(model.points(Kind.HEADS)):
        layer, flat = model.anatomy.layers[point.layer], seen[point].flatten(2)
        if bare:
            slope, _ = through_linear(layer.projection, flat, direction)
        else:
            slope, _ = pull_back(layer, Kind.HEADS, flat, direction)
        slope = slope * gates[index].flatten(1) if gates else slope
        # Each head reads the values of its group.
        grouped = slope[0].view(len(owners), values[index].shape[1], -1, values[index].shape[2])
        for owner in range(len(examples)):
            rows, read = owners == owner, values[index][batch.grid[owner]].float()
            writes[rows, index] = torch.einsum("skgw,tkw->skgt", grouped[rows], read).flatten(1, 2)
    writes *= reads

    def part(whole: Tensor, owner: int) -> NDArray[np.float32]:
        return whole[owners == owner, ..., : batch.examples[owner].length].flatten(1, 2).cpu().numpy()

    return [Contributions(part(reads, owner), part(writes, owner)) for owner in range(len(examples))]


def _watch(
    runner: Runner, batch: Batch, nodes: Tensor
) -> tuple[Tensor, list[Tensor], list[Tensor], dict[HookPoint, Tensor]]:
    """One pass. Gives the [nodes, layers, heads, positions] attention weights, each layer's values, and at
    the nodes each layer's gates if it has any, its heads, and the final residual stream.
    """
    model, last = runner.model, HookPoint(runner.model.n_layers - 1, Kind.RESID_POST)
    shape = len(nodes), len(model.attention_layers), model.n_heads, batch.grid.shape[1]
    reads, seen = torch.zeros(shape, device=model.device), dict[HookPoint, Tensor]()
    values, gates, gated = list[Tensor](), list[Tensor](), list[Attention]()

    def attended(attention: Attention) -> None:
        for rows, part in attention.parts(nodes):
            weights = part.view.flat(part.weights().transpose(1, 2))
            reads[torch.searchsorted(nodes, rows), len(values), :, : weights.shape[-1]] = weights.to(reads)
        values.append(attention.value.contiguous())
        gated.extend([attention] * model.anatomy.gated)

    def keep(point: HookPoint, activation: Tensor) -> None:
        seen[point] = activation[nodes][None]
        if gated:
            gates.append(gated.pop().gates(activation[nodes], nodes))

    watchers = {point: partial(keep, point) for point in (*model.points(Kind.HEADS), last)}
    routes = dict.fromkeys(model.points(Kind.ROUTE), attended)
    runner.watch(batch, Hooks(watchers={**watchers, **routes}))
    return reads, values, gates, seen
