"""The means that stand in for ablated units."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.data.examples import Example
from lesion.data.slots import Slots, fit, reference
from lesion.engine import stages
from lesion.engine.batching import Blocks
from lesion.engine.edits import Mean
from lesion.engine.layout import pack
from lesion.engine.records import Arrays
from lesion.engine.runner import Runner, Taps
from lesion.targets import Point


def mean_outputs(
    runner: Runner,
    examples: Sequence[Example],
    points: Collection[Point],
    *,
    paired: bool = False,
    n_slots: int | None = None,
) -> Mean:
    """The mean at each point over the examples' prompts or, if `paired`, their counterfactuals.

    With `n_slots`, tokens go by their distance from the end alone. It is a stage because later stages are
    filed under its exact values, which CUDA would not give twice.
    """
    model, ordered = runner.model, sorted(set(points))
    slots = Slots(n_slots) if n_slots else fit(examples, paired)
    blocks = Blocks(runner, [Example(example.row, reference(example, paired)) for example in examples])
    filled = [np.array(slots.filled_by(example, paired)) for example in examples]

    def work(indices: list[int]) -> Arrays:
        block = pack(blocks.of(indices), model.device)
        owners = np.repeat(range(len(indices)), [len(filled[index]) for index in indices])
        positions, into = torch.from_numpy(np.concatenate([filled[i] for i in indices])).to(model.device).T
        nodes = block.grid[torch.from_numpy(owners).to(model.device), positions]
        sums = {p: torch.zeros(len(slots), *model.anatomy.shape(p), device=model.device) for p in ordered}

        def add(point: Point, values: Tensor) -> None:
            for own, slot in zip(nodes.split(len(values)), into.split(len(values)), strict=True):
                sums[point].index_add_(0, slot, values[own].float())

        runner.watch(block, Taps(watchers={point: partial(add, point) for point in ordered}))
        return tuple(own.cpu().numpy() for own in (into.bincount(minlength=len(slots)), *sums.values()))

    counts, *sums = stages.total(blocks, ("means", ordered, filled), work)
    if not counts[1]:  # Prompts of one token have nothing else to offer later ones.
        counts, sums = counts[[0, 0]], [total[[0, 0]] for total in sums]
    means = ((total / counts.reshape(-1, *[1] * (total.ndim - 1))).astype(np.float32) for total in sums)
    tables = {p: torch.from_numpy(own).to(model.device) for p, own in zip(ordered, means, strict=True)}
    return Mean(tables, slots)
