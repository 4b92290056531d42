"""Run the model with each edge carrying a mixture of its writer's live and counterfactual outputs.

    reader = the counterfactual's stream + Σ mask[writer, reader] · (live − counterfactual output)

So a mask of ones gives the intact model, and one of zeros the counterfactual run.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.engine.edges.pairs import Pairs
from lesion.engine.measure.lens import unembed

EdgeMask = NDArray[np.bool_] | NDArray[np.floating]
"""[writers, readers], or [groups of tokens, writers, readers]. It is zero where there is no edge."""
Score = Callable[[Tensor], Tensor]


class _Step(NamedTuple):
    """One layer's part of a run, for its backward pass."""

    streams: Tensor
    """[3 × heads, A, width] what the heads read."""
    mlp_stream: Tensor
    heads: Tensor
    """[heads, A, width] their changes."""
    mlp: Tensor


class PatchedRun:
    """Only the nodes that an edge leaves are computed, and of those only the ones that can differ.

    `groups` is [A] each token's mask. The layers that an `earlier` run on these pairs has in common with this
    one are taken from it, which uses it up. With `tracked`, every node is computed, for `slopes` or `harms`.
    """

    def __init__(
        self,
        pairs: Pairs,
        mask: EdgeMask,
        groups: Tensor | None = None,
        *,
        tracked: bool = False,
        earlier: "PatchedRun | None" = None,
    ) -> None:
        self._pairs, self._graph, self._groups, self._tracked = pairs, pairs.wiring.graph, groups, tracked
        self._given, self._steps = mask.reshape(-1, *self._graph.real.shape), list[_Step]()
        self._used = self._graph.real if tracked else np.asarray(self._given.any(0))
        self._wanted = np.asarray(self._used.any(1))
        embeddings, last = pairs.calls.embeddings.float(), pairs.counterfactuals[-1]
        self._mask = torch.from_numpy(self._given).to(embeddings)
        self._live = list[int]()
        """The writers that have been computed, in the order of `_changes`."""
        self._changes: Tensor = (
            earlier._changes if earlier else embeddings.new_empty(len(self._wanted), *embeddings.shape)
        )
        self._write([0], (embeddings - pairs.counterfactuals[0].stream)[None])
        for layer in range(self._take_over(earlier) if earlier else 0, self._graph.n_layers):
            self._layer(layer)
        reads = pairs.reads
        mixed = self._mixed(self._mask[:, self._live, -1:], self._changes[: len(self._live), reads], reads)[0]
        self._final = (mixed + (last.stream + last.attended + last.mlp)[reads]).requires_grad_(tracked)
        with torch.set_grad_enabled(tracked):
            self.logits = unembed(pairs.model, self._final)
            """[R, vocabulary]."""

    def _take_over(self, earlier: "PatchedRun") -> int:
        """The first layer that has other inputs, or a writer that the earlier run did not need."""
        graph = self._graph
        if earlier._groups is not self._groups:
            return 0
        read, lacking = (self._given != earlier._given).any((0, 1)), self._wanted & ~earlier._wanted
        layers = range(graph.n_layers)
        new = (n for n in layers if read[graph.readers_of(n)].any() or lacking[graph.writers_of(n)].any())
        first = next(new, graph.n_layers)
        self._live = [writer for writer in earlier._live if writer < graph.writers_of(first).start]
        return first

    def _write(self, writers: list[int], changes: Tensor) -> None:
        self._changes[len(self._live) :][: len(writers)] = changes.detach()
        self._live += writers

    def _mixed(self, mask: Tensor, values: Tensor, tokens: Tensor | slice = slice(None)) -> Tensor:
        """[groups, sources, sums] and [sources, tokens, width] → [sums, tokens, width]."""
        if self._groups is None:
            return (mask[0].T @ values.flatten(1)).view(-1, *values.shape[1:])
        return torch.einsum("asr,sad->rad", mask[self._groups[tokens]], values)

    def _layer(self, layer: int) -> None:
        pairs, graph, before = self._pairs, self._graph, self._pairs.counterfactuals[layer]
        readers, writers = graph.readers_of(layer), np.arange(len(graph.writers))[graph.writers_of(layer)]
        wanted, coupled = self._wanted[writers], bool(pairs.wiring.layers[layer].after)
        # A norm after the attention lets any head change what all of them write.
        reaching = np.tile(wanted[:-1] | (coupled and wanted[:-1].any()), 3)
        # A node that reads only the counterfactual's stream gives its output. Means have no such rule.
        fed = self._used[self._live, readers][:, :-1].any(0) | (not pairs.resampled)
        active = np.flatnonzero(fed & reaching)
        heads = np.flatnonzero(wanted[:-1]) if coupled and len(active) else np.unique(active % graph.n_heads)
        fed = self._used[[*self._live, *writers[heads]], readers.stop - 1].any() | (not pairs.resampled)
        if not ((with_mlp := wanted[-1] and fed) or len(heads)):
            return
        shared, active = self._sharing(readers, active, reaching)
        # The MLP's share of the earlier writers is mixed along, since reading them is what takes the time.
        mask = self._mask[:, self._live][
            ..., [*(readers.start + np.append(active, shared)), readers.stop - 1]
        ]
        mixed = self._mixed(mask, self._changes[: len(self._live)]).add_(before.stream)
        streams, mlp_stream = (x.requires_grad_(self._tracked) for x in (mixed[: len(active)], mixed[-1]))
        with torch.set_grad_enabled(self._tracked):
            changes = streams[:0]
            if len(heads):
                others = pairs.project(layer, mixed[-2]) if len(shared) else before.projected
                projected = pairs.project_each(layer, streams, self._index(active, len(reaching)), others)
                outputs = pairs.attention(layer, projected).outputs()
                changes = pairs.changes(layer, outputs, self._index(heads, graph.n_heads))
                self._write(writers[heads].tolist(), changes)
            if with_mlp:
                own = self._mixed(self._mask[:, writers[heads], readers.stop - 1, None], changes)[0]
                mlp = pairs.mlp(layer, mlp_stream if graph.parallel else mlp_stream + own + before.attended)
                self._write([writers[-1]], (mlp := mlp.float() - before.mlp)[None])
                self._steps += [_Step(streams, mlp_stream, changes, mlp)] * self._tracked

    def _sharing(
        self, readers: slice, active: NDArray[np.intp], reaching: NDArray[np.bool_]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """If most readers have all their edges, one to stand for those; and those that need a stream each."""
        whole = (self._given[..., readers][:, self._live, :-1] == 1).all((0, 1))
        if self._tracked or 2 * whole[active].sum() <= len(whole):
            return active[:0], active
        return np.flatnonzero(whole)[:1], np.flatnonzero(reaching & ~whole)

    def _index(self, chosen: NDArray[np.intp], of: int) -> Tensor | slice:
        return slice(None) if len(chosen) == of else torch.from_numpy(chosen).to(self._mask.device)

    def _backward(self, score: Score) -> Iterator[tuple[int, slice, Tensor]]:
        """How many writers precede some readers, and the [readers, A, width] gradients of those."""
        graph, end = self._graph, len(self._graph.readers)
        at_readers = self._changes.new_empty(end, *self._changes.shape[1:])
        with torch.enable_grad():
            (final,) = torch.autograd.grad(score(self.logits).sum(), self._final)
        at_readers[-1].zero_().index_add_(0, self._pairs.reads, final)
        yield len(graph.writers), slice(end - 1, end), at_readers[-1:]
        for layer in reversed(range(graph.n_layers)):
            step, writers, readers = self._steps.pop(), graph.writers_of(layer), graph.readers_of(layer)
            later = self._mixed(self._mask[:, writers, readers.stop :].mT, at_readers[readers.stop :])
            found: Sequence[Tensor] = torch.autograd.grad(step[2:], step[:2], [later[:-1], later[-1]])
            at_readers[readers][:-1], at_readers[readers][-1] = found
            yield writers.stop, readers, at_readers[readers]

    def slopes(self, score: Score) -> Tensor:
        """[writers, readers] the slope in the mask of the sum of `score(logits)`. It can be called once."""
        slopes = torch.zeros_like(self._mask[0])
        for earlier, readers, gradients in self._backward(score):
            slopes[:earlier, readers] = self._changes[:earlier].flatten(1) @ gradients.flatten(1).T
        return slopes * torch.from_numpy(self._graph.real).to(slopes)

    def harms(self, score: Score) -> Tensor:
        """[B, writers, readers] to first order, how far each prompt's score falls if an edge is cut."""
        harms = self._mask.new_zeros(len(self._pairs.batch.examples), *self._mask.shape[1:])
        for earlier, readers, gradients in self._backward(score):
            products = torch.bmm(self._changes[:earlier].transpose(0, 1), gradients.permute(1, 2, 0))
            mask = self._mask[:, :earlier, readers]
            products *= mask if self._groups is None else mask[self._groups]
            harms[:, :earlier, readers] = self._pairs.by_prompt(products)
        return harms
