"""Edits are frozen data: a target, and what replaces its output. Methods compose them and never hook."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lesion.data.examples import Example
from lesion.units import Head


@dataclass(frozen=True)
class Zero:
    """Replace the output by zeros."""

    def tags(self, example: Example) -> Sequence[Hashable]:
        """A value for each context token; two prompts get the same replacement while these agree."""
        return [None] * len(example.context)


@dataclass(frozen=True, eq=False)
class Mean:
    """Replace the output by its mean over reference prompts, at the same distance from the prompt's end.

    The first token has a slot of its own, since its activations are outliers. Distances that reach
    past the table share its last slot.
    """

    table: Tensor
    """[layers, slots, heads, head width]."""

    def tags(self, example: Example) -> Sequence[Hashable]:
        return [len(example.context)] * len(example.context)


@dataclass(frozen=True)
class Resample:
    """Replace the output by the intact model's on the example's donor, aligned at the prompt's end."""

    def tags(self, example: Example) -> Sequence[Hashable]:
        if example.donor is not None and len(example.donor) == len(example.context):
            return example.donor
        return [("row", example.row)] * len(example.context)


Replacement = Zero | Mean | Resample


@dataclass(frozen=True)
class Edit:
    """Replace one head's output at every position."""

    target: Head
    replacement: Replacement


Edits = frozenset[Edit]
INTACT: Edits = frozenset()


def ablate(heads: Sequence[Head], replacement: Replacement) -> Edits:
    return frozenset(Edit(head, replacement) for head in heads)


def mean_slots(positions: Tensor, lengths: Tensor, n_slots: int) -> Tensor:
    """The slot of `Mean.table` for tokens at `positions` of prompts of `lengths` tokens."""
    return torch.where(positions == 0, 0, (lengths - positions).clamp(1, n_slots - 1))


def donor_positions(positions: Tensor, lengths: Tensor, donor_lengths: Tensor) -> Tensor:
    """The donor's position for each token: first to first, and the rest counted from the prompts' ends."""
    shifted = positions - lengths + donor_lengths
    earliest = (donor_lengths - 1).clamp(max=1)
    return torch.where(positions == 0, 0, torch.maximum(shifted, earliest))
