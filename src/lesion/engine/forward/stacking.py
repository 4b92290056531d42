"""Copies of a batch side by side, so that one pass runs another set of edits on each.

An accelerator finishes a small pass faster than Python can launch it, so more tokens cost it no more time.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import Edits, From
from lesion.engine.forward.runner import ActivationCache, Hook, Hooks, Runner
from lesion.engine.model.model import Model
from lesion.engine.packing.attention import per_query_head
from lesion.engine.packing.prefix_tree import Batch
from lesion.units import HookPoint, Kind

# By bytes of a weight, the multiply-adds of about 2 ms on an H100. Launching a layer there takes over 1 ms.
# Larger stacks gain nothing, and they give up the layers and tokens that a lone pass would skip.
_LAYER_WORK = {2: 6e11, 4: 5e10}
_MOST_COPIES = 32


def stack_size(model: Model, examples: Sequence[Example]) -> int:
    """How many sets of edits are worth running in one pass, if memory allows."""
    if model.device.type == "cpu":
        return 1
    work = model.anatomy.layer_weights * max(sum(example.length for example in examples), 1)
    return min(max(round(_LAYER_WORK.get(model.dtype.itemsize, 0) / work), 1), _MOST_COPIES)


def can_stack(edits: Edits) -> bool:
    """Routes split attention by query, and values from other runs are held for one set at a time."""
    return not any(edit.target.kind is Kind.ROUTE or isinstance(edit.replacement, From) for edit in edits)


def forward(
    runner: Runner,
    batch: Batch,
    hooks: Sequence[Hooks],
    cache: ActivationCache,
    start: HookPoint,
    nodes: Tensor | None,
    reads: Tensor,
) -> Tensor:
    """[copies, reads, vocabulary]: `Runner.forward` under each of the hooks. The cache is left as it is."""
    copies, size = len(hooks), len(batch.tokens)

    def shifted(values: Tensor, step: int = size) -> Tensor:
        return torch.stack([values + copy * step for copy in range(copies)]).flatten(0, 1)

    def repeated(values: Tensor) -> Tensor:
        return torch.cat([values] * copies)

    stack = replace(
        batch,
        tokens=repeated(batch.tokens),
        positions=repeated(batch.positions),
        sequences=shifted(batch.sequences, len(batch.grid)),
        grid=shifted(batch.grid),
    )
    layer = start.layer
    stored = ActivationCache({layer: repeated(cache.residuals[layer])})
    stored.shared = {name: [*map(repeated, pair)] for name, pair in cache.shared.items()}
    if layer in cache.heads:
        stored.heads[layer] = repeated(cache.heads[layer])
    if nodes is not None and cache.keys_values is not None:
        stored.keys_values = {p: repeated(kept) for p, kept in cache.keys_values.items() if p.layer >= layer}
    points = {point for own in hooks for point in own.edits}
    edits: dict[HookPoint, list[Hook]] = {
        point: [partial(_by_copy, [own.edits.get(point, []) for own in hooks])] for point in points
    }
    logits = runner.forward(
        stack,
        Hooks(edits),
        cache=stored,
        start=start,
        nodes=None if nodes is None else shifted(nodes),
        reads=shifted(reads),
        keep=False,
    )
    return torch.unflatten(logits, 0, (copies, len(reads)))


def _by_copy(hooks: Sequence[list[Hook]], values: Tensor, nodes: Tensor | None) -> Tensor:
    """Every copy computes the same nodes, and the first has the numbers that the hooks know."""
    parts = list(values.chunk(len(hooks)))
    nodes = None if nodes is None else nodes[: len(parts[0])]
    for copy, own in enumerate(hooks):
        for hook in own:
            parts[copy] = hook(parts[copy], nodes)
    # An edit to one query head's keys or values gives every query head its own.
    heads = max(part.shape[1] for part in parts)
    return torch.cat([per_query_head(part, heads) for part in parts])
