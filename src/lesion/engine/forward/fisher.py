"""The size of a change in the logits, as the intact model's distribution weighs it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lesion.engine.packing.prefix_tree import Batch
from lesion.stats.seeds import stream


class Fisher:
    """The Fisher metric of `clean`, the intact [R, vocabulary] logits, at the examples' `reading`."""

    def __init__(self, batch: Batch, clean: Tensor) -> None:
        self._batch, self._clean = batch, clean
        self._counts = [len(example.energy_positions) for example in batch.examples]

    def _read(self, logits: Tensor) -> Tensor:
        """[R, vocabulary] → [E, vocabulary]."""
        if self._batch.examples[0].reading.positions == "last":
            return logits[: len(self._counts)]
        return logits[self._batch.energy_reads]

    @cached_property
    def _weights(self) -> Tensor:
        logits, top = self._read(self._clean), self._batch.examples[0].reading.top
        if top is None or top >= logits.shape[1]:
            return logits.softmax(-1)
        kept, tokens = logits.topk(top)
        return torch.zeros_like(logits).scatter_(1, tokens, kept.softmax(-1))

    def energy(self, logits: Tensor, base: Tensor) -> Tensor:
        """[B] the variance of `logits − base` under the intact distribution."""
        energies = []
        pieces = map(in_cache, (self._weights, self._read(logits), self._read(base)))
        for p, after, before in zip(*pieces, strict=True):
            change = after - before
            change -= (p * change).sum(-1, keepdim=True)
            energies.append(change.square_().mul_(p).sum(-1))
        return torch.stack([own.mean() for own in torch.cat(energies).split(self._counts)])

    def direction(self, seed: int, draw: int) -> Tensor:
        """[R, vocabulary] a random v. Over an example's reads, (v · change)² has the energy as its mean."""
        direction = torch.zeros_like(self._clean)
        places, weights = self._batch.energy_reads.split(self._counts), self._weights.split(self._counts)
        for example, own, p in zip(self._batch.examples, places, weights, strict=True):
            bits = stream(seed, f"signs {draw}", example.row).integers(2, size=p.shape, dtype=np.int8)
            scaled = (p / len(p)).sqrt_().mul_(torch.from_numpy(2 * bits - 1).to(p.device))
            direction[own] = scaled.addcmul_(p, scaled.sum(-1, keepdim=True), value=-1)
        return direction


def in_cache(rows: Tensor) -> Sequence[Tensor]:
    """On a CPU, a few rows of the vocabulary at a time stay in the cache."""
    return torch.split(rows, 4 if rows.device.type == "cpu" else len(rows))
