"""Turn edits into values on a flat block."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from lesion.data.examples import Example
from lesion.engine.batching import split_blocks
from lesion.engine.edits import Edits, Mean, Replacement, Resample, Zero, donor_positions, mean_slots
from lesion.engine.layout import Block, pack, unshared
from lesion.engine.runner import Rewrite, Runner, Trace


class Replacer:
    """Supplies replacement values for one block."""

    def __init__(self, runner: Runner, block: Block, replacements: Collection[Replacement]) -> None:
        self._block = block
        # Run now, since a pass cannot start inside another.
        self._donated = self._run_donors(runner) if Resample() in replacements else {}

    @cached_property
    def _lengths(self) -> Tensor:
        return _context_lengths(self._block)[self._block.owners]

    def _run_donors(self, runner: Runner) -> dict[int, Tensor]:
        block, trace = self._block, Trace()
        donors = pack([as_donor(example) for example in block.examples], runner.model.device)
        runner.forward(donors, trace=trace)
        positions = donor_positions(block.positions, self._lengths, _context_lengths(donors)[block.owners])
        nodes = donors.grid[block.sequences, positions]
        return {layer: heads[nodes] for layer, heads in trace.heads.items()}

    def values(self, replacement: Replacement, layer: int, like: Tensor) -> Tensor:
        """What each head of a layer would output instead of `like`: [N, heads, head width]."""
        match replacement:
            case Zero():
                return like.new_zeros(()).expand_as(like)
            case Mean(table):
                return table[layer, mean_slots(self._block.positions, self._lengths, table.shape[1])].to(like)
            case Resample():
                return self._donated[layer]

    def rewrite(self, edits: Edits) -> Rewrite:
        by_layer: dict[int, dict[Replacement, list[int]]] = {}
        for edit in edits:
            by_layer.setdefault(edit.target.layer, {}).setdefault(edit.replacement, []).append(
                edit.target.index
            )

        def apply(layer: int, heads: Tensor) -> Tensor:
            for replacement, indices in by_layer.get(layer, {}).items():
                heads = heads.clone()
                heads[:, indices] = self.values(replacement, layer, heads)[:, indices]
            return heads

        return apply


def as_donor(example: Example) -> Example:
    if example.donor is None:
        raise ValueError(f"row {example.row} has no donor to resample from")
    return replace(example, context=example.donor, donor=None)


def mean_outputs(runner: Runner, examples: Sequence[Example]) -> Mean:
    """Every head's mean output over the examples' contexts, by the slots that `Mean` describes."""
    model = runner.model
    contexts = [Example(example.row, example.context) for example in examples]
    # Up to the median length, each slot averages at least half of the prompts.
    n_slots = max(2, statistics.median_low(example.length for example in contexts))
    sums = torch.zeros(model.n_layers, n_slots, model.n_heads, model.anatomy.head_width, device=model.device)
    counts = torch.zeros(n_slots, device=model.device)
    for indices in split_blocks(runner, contexts):
        block, trace = pack([contexts[i] for i in indices], model.device, unshared), Trace()
        runner.forward(block, trace=trace)
        slots = mean_slots(block.positions, _context_lengths(block)[block.owners], n_slots)
        counts += slots.bincount(minlength=n_slots)
        for layer, heads in trace.heads.items():
            sums[layer].index_add_(0, slots, heads.float())
    return Mean(sums / counts.clamp(min=1)[:, None, None])


def _context_lengths(block: Block) -> Tensor:
    return torch.tensor([len(example.context) for example in block.examples], device=block.tokens.device)
