"""The means that stand in for ablated units."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.data.tokens.slots import Slots, fit, reference
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Mean
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.prefix_tree import pack
from lesion.units import HookPoint


def mean_outputs(
    runner: Runner,
    examples: Sequence[Example],
    points: Collection[HookPoint],
    *,
    paired: bool = False,
    n_slots: int | None = None,
) -> Mean:
    """The mean at each point over the examples' prompts or, if `paired`, their counterfactuals.

    With `n_slots`, tokens go by their distance from the end alone. The sums are saved with the run, because
    later work is filed under their exact values, which CUDA would not give twice.
    """
    model, ordered = runner.model, sorted(set(points))
    slots = Slots(n_slots) if n_slots else fit(examples, paired)
    batches = Batches(runner, [Example(example.row, reference(example, paired)) for example in examples])
    filled = [np.array(slots.filled_by(example, paired)) for example in examples]

    def work(indices: list[int]) -> Arrays:
        batch = pack(batches.of(indices), model.device)
        owners = np.repeat(range(len(indices)), [len(filled[index]) for index in indices])
        positions, into = torch.from_numpy(np.concatenate([filled[i] for i in indices])).to(model.device).T
        nodes = batch.grid[torch.from_numpy(owners).to(model.device), positions]
        sums = {p: torch.zeros(len(slots), *model.anatomy.shape(p), device=model.device) for p in ordered}

        def add(point: HookPoint, values: Tensor) -> None:
            for rows, slot in zip(nodes.split(len(values)), into.split(len(values)), strict=True):
                sums[point].index_add_(0, slot, values[rows].float())

        runner.watch(batch, Hooks(watchers={point: partial(add, point) for point in ordered}))
        return tuple(total.cpu().numpy() for total in (into.bincount(minlength=len(slots)), *sums.values()))

    counts, *sums = loop.total(batches, ("means", ordered, filled), work)
    if not counts[1]:  # Prompts of one token have nothing else to offer later ones.
        counts, sums = counts[[0, 0]], [total[[0, 0]] for total in sums]
    means = ((total / counts.reshape(-1, *[1] * (total.ndim - 1))).astype(np.float32) for total in sums)
    tables = {p: torch.from_numpy(mean).to(model.device) for p, mean in zip(ordered, means, strict=True)}
    return Mean(tables, slots)
