"""The means that stand in for ablated units."""

import statistics
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.data.examples import Example
from lesion.engine import stages
from lesion.engine.batching import Blocks
from lesion.engine.edits import Mean, mean_slots
from lesion.engine.layout import pack, unshared
from lesion.engine.records import Arrays
from lesion.engine.runner import Runner, Taps
from lesion.targets import Point


def mean_outputs(
    runner: Runner, examples: Sequence[Example], points: Collection[Point], *, n_slots: int | None = None
) -> Mean:
    """The mean at each point over the examples' contexts, by the slots that `Mean` describes.

    It is a stage because later stages are filed under its exact values, which CUDA would not give twice.
    """
    model, ordered = runner.model, sorted(set(points))
    blocks = Blocks(runner, [Example(example.row, example.context) for example in examples])
    # Up to the median length, each slot averages at least half of the prompts.
    size = n_slots or max(2, statistics.median_low(example.length for example in blocks.examples))

    def work(indices: list[int]) -> Arrays:
        block = pack(blocks.of(indices), model.device, unshared)
        slots = block.by_node(partial(mean_slots, n_slots=size))
        sums = {p: torch.zeros(size, *model.anatomy.shape(p), device=model.device) for p in ordered}

        def add(point: Point, values: Tensor) -> None:
            sums[point].index_add_(0, slots, values.float())

        runner.watch(block, Taps(watchers={point: partial(add, point) for point in ordered}))
        return tuple(own.cpu().numpy() for own in (slots.bincount(minlength=size), *sums.values()))

    counts, *sums = stages.total(blocks, ("means", ordered, size), work)
    if not counts[1]:  # Prompts of one token have nothing else to offer later ones.
        counts, sums = counts[[0, 0]], [total[[0, 0]] for total in sums]
    means = ((total / counts.reshape(-1, *[1] * (total.ndim - 1))).astype(np.float32) for total in sums)
    return Mean({p: torch.from_numpy(own).to(model.device) for p, own in zip(ordered, means, strict=True)})
