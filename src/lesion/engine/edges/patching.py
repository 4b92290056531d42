"""Run the model with each edge carrying a mixture of its writer's live and counterfactual outputs.

    reader = the counterfactual's stream + Σ mask[writer, reader] · (live − counterfactual output)

So a mask of ones gives the intact model, and one of zeros the counterfactual run.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.engine.edges.pairs import Pairs

EdgeMask = NDArray[np.bool_] | NDArray[np.floating]
"""[writers, readers]. It is zero where there is no edge."""


class _Step(NamedTuple):
    """One layer's part of a run, for its backward pass."""

    streams: Tensor
    """[3 × heads, A, width] what the heads read."""
    mlp_stream: Tensor
    heads: Tensor
    """[heads, A, width] their changes."""
    mlp: Tensor


class PatchedRun:
    """A node without incoming edges gives its counterfactual output, so it is not computed.

    With `tracked`, every node is computed, and `slopes` can be asked for.
    """

    def __init__(self, pairs: Pairs, mask: EdgeMask, *, tracked: bool = False) -> None:
        self._pairs, self._graph, self._tracked = pairs, pairs.wiring.graph, tracked
        self._used, self._steps = (self._graph.real if tracked else mask != 0), list[_Step]()
        embeddings, last = pairs.calls.embeddings.float(), pairs.counterfactuals[-1]
        self._mask = torch.from_numpy(mask).to(embeddings)
        self._live = list[int]()
        """The writers that have been computed, in the order of `_changes`."""
        self._changes = embeddings.new_empty(int(self._used.any(1).sum()) + 1, *embeddings.shape)
        self._write([0], (embeddings - pairs.counterfactuals[0].stream)[None])
        for layer in range(self._graph.n_layers):
            self._layer(layer)
        reads = pairs.reads
        mixed = torch.tensordot(self._mask[self._live, -1], self._changes[: len(self._live), reads], 1)
        self._final = (mixed + (last.stream + last.attended + last.mlp)[reads]).requires_grad_(tracked)
        with torch.set_grad_enabled(tracked):
            self.logits = pairs.calls.logits(self._final)
            """[R, vocabulary]."""

    def _write(self, writers: list[int], changes: Tensor) -> None:
        self._changes[len(self._live) :][: len(writers)] = changes.detach()
        self._live += writers

    def _layer(self, layer: int) -> None:
        pairs, graph, before = self._pairs, self._graph, self._pairs.counterfactuals[layer]
        readers, writers = graph.readers_of(layer), np.arange(len(graph.writers))[graph.writers_of(layer)]
        wanted, coupled = np.asarray(self._used[writers].any(1)), bool(pairs.wiring.layers[layer].after)
        # A norm after the attention lets any head change what all of them write.
        reaching = np.tile(wanted[:-1] | (coupled and wanted[:-1].any()), 3)
        active = np.flatnonzero(self._used[self._live, readers][:, :-1].any(0) & reaching)
        heads = np.flatnonzero(wanted[:-1]) if coupled and len(active) else np.unique(active % graph.n_heads)
        with_mlp = wanted[-1] and self._used[[*self._live, *writers[heads]], readers.stop - 1].any()
        if not (len(heads) or with_mlp):
            return
        # The MLP's share of the earlier writers is mixed along, since reading them is what takes the time.
        mask = self._mask[self._live][:, [*(readers.start + active), readers.stop - 1]]
        mixed = torch.tensordot(mask.T, self._changes[: len(self._live)], 1).add_(before.stream)
        streams, mlp_stream = (part.requires_grad_(self._tracked) for part in (mixed[:-1], mixed[-1]))
        with torch.set_grad_enabled(self._tracked):
            changes = streams[:0]
            if len(heads):
                projected = pairs.project_each(layer, streams, self._index(active, 3 * graph.n_heads))
                outputs = pairs.attention(layer, projected).outputs()
                changes = pairs.changes(layer, outputs, self._index(heads, graph.n_heads))
                self._write(writers[heads].tolist(), changes)
            if with_mlp:
                own = torch.tensordot(self._mask[writers[heads], readers.stop - 1], changes, 1)
                mlp = pairs.mlp(layer, mlp_stream if graph.parallel else mlp_stream + own + before.attended)
                self._write([writers[-1]], (mlp := mlp.float() - before.mlp)[None])
                self._steps += [_Step(streams, mlp_stream, changes, mlp)] * self._tracked

    def _index(self, chosen: NDArray[np.intp], of: int) -> Tensor | slice:
        return slice(None) if len(chosen) == of else torch.from_numpy(chosen).to(self._mask.device)

    def slopes(self, score: Callable[[Tensor], Tensor]) -> Tensor:
        """[writers, readers] the slope in the mask of the sum of `score(logits)`. It can be called once."""
        graph, changes = self._graph, self._changes[:-1].flatten(1)
        at_readers = changes.new_empty(len(graph.readers), *self._changes.shape[1:])
        with torch.enable_grad():
            (final,) = torch.autograd.grad(score(self.logits).sum(), self._final)
        at_readers[-1].zero_().index_add_(0, self._pairs.reads, final)
        slopes = torch.zeros_like(self._mask)
        slopes[:, -1] = changes @ at_readers[-1].flatten()
        for layer in reversed(range(graph.n_layers)):
            step, writers, readers = self._steps.pop(), graph.writers_of(layer), graph.readers_of(layer)
            later = torch.tensordot(self._mask[writers, readers.stop :], at_readers[readers.stop :], 1)
            found = torch.autograd.grad([step.heads, step.mlp], step[:2], [later[:-1], later[-1]])
            at_readers[readers][:-1], at_readers[readers][-1] = found
            slopes[: writers.stop, readers] = changes[: writers.stop] @ at_readers[readers].flatten(1).T
        return slopes * torch.from_numpy(graph.real).to(slopes)
