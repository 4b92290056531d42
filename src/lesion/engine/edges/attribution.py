"""Edge attribution patching (Syed et al. 2023), and its integrated gradients (Hanna et al. 2024).

An edge's score is its writer's change from the counterfactual, times the metric's gradient at its reader,
summed over tokens. It is positive for an edge that helps the metric.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lesion.engine.edges.pairs import Pairs
from lesion.engine.measure.lens import unembed
from lesion.units import Kind, Target


class _LayerValues(NamedTuple):
    stream: Tensor
    projected: Tensor
    heads: Tensor
    mlp_stream: Tensor
    mlp: Tensor


class WholeRun:
    """An ordinary run, in which all readers of a layer see the same stream.

    The embeddings lie `share` of the way from the counterfactual's to the prompt's. The units `gone` give
    their counterfactual outputs.
    """

    def __init__(
        self, pairs: Pairs, share: float = 1, gone: Collection[Target] = (), *, tracked: bool = False
    ):
        self.pairs, self._gone, self.layers = pairs, gone, list[_LayerValues]()
        stream = torch.lerp(pairs.counterfactuals[0].stream, pairs.calls.embeddings, share)
        stream.requires_grad_(tracked)
        with torch.set_grad_enabled(tracked):
            for layer in range(pairs.model.n_layers):
                values, stream = self._layer(layer, stream, pairs.project(layer, stream))
                self.layers.append(values)
            self.final = stream
            self.logits = unembed(pairs.model, stream[pairs.reads])
            """[R, vocabulary]."""

    def _layer(
        self, layer: int, stream: Tensor, projected: Tensor, withheld: Tensor | float = 0
    ) -> tuple[_LayerValues, Tensor]:
        """Its values and its output. The MLP reads the stream less `withheld`."""
        pairs, before = self.pairs, self.pairs.counterfactuals[layer]
        heads = pairs.attention(layer, projected).outputs()
        if lost := [unit.index for unit in self._gone if unit.point == (layer, Kind.HEADS)]:
            heads = heads.clone()
            heads[:, lost] = before.heads[:, lost]
        middle = stream + pairs.attended(layer, heads)
        # A tensor of its own gets the gradient of this reader alone.
        mlp_stream = (stream if pairs.wiring.graph.parallel else middle) - withheld
        mlp = pairs.mlp(layer, mlp_stream)
        mlp = 0 * mlp + before.mlp if Target(layer, Kind.MLP_OUT) in self._gone else mlp
        return _LayerValues(stream, projected, heads, mlp_stream, mlp), middle + mlp

    def cut(self, reader: int, change: Tensor) -> Tensor:
        """[R, vocabulary] logits if this reader lacks a writer's [A, width] change. Earlier layers stand."""
        pairs, change = self.pairs, change.to(self.final)
        first, place = divmod(reader, 3 * pairs.model.n_heads + 1)
        if first == len(self.layers):
            return unembed(pairs.model, (self.final - change)[pairs.reads])
        stream, projected = self.layers[first].stream, self.layers[first].projected.clone()
        if in_head := place < projected.shape[1]:
            projected[:, place] = pairs.project(first, stream - change)[:, place]
        _, stream = self._layer(first, stream, projected, 0 if in_head else change)
        for layer in range(first + 1, len(self.layers)):
            _, stream = self._layer(layer, stream, pairs.project(layer, stream))
        return unembed(pairs.model, stream[pairs.reads])

    def changes(self) -> Tensor:
        """[writers, A, width] each one's output, less its output on the counterfactual."""
        pairs, graph = self.pairs, self.pairs.wiring.graph
        changes = self.final.new_empty(len(graph.writers), *self.final.shape, dtype=torch.float32)
        changes[0] = self.layers[0].stream - pairs.counterfactuals[0].stream
        for layer, (own, before) in enumerate(zip(self.layers, pairs.counterfactuals, strict=True)):
            written = changes[graph.writers_of(layer)]
            written[:-1], written[-1] = pairs.changes(layer, own.heads), own.mlp - before.mlp
        return changes


class ReaderGradients:
    """The sum, over some runs, of the metric's gradient at every reader.

    At a head's reader it is as wide as the stream, but it is the norm's Jacobian applied to one as wide as
    the head. So the narrow ones are summed, and widened once. With x the centred stream and s the norm's
    scale, the Jacobian's transpose takes v to s · centred(gain · v) − s³ · x · (x · gain · v) / width.
    """

    def __init__(self, pairs: Pairs) -> None:
        self._pairs, layers = pairs, range(pairs.model.n_layers)
        self._biases = [
            pairs.project(layer, torch.zeros_like(pairs.calls.embeddings[:1])) for layer in layers
        ]
        self._narrow = [torch.zeros_like(own.projected, dtype=torch.float32) for own in pairs.counterfactuals]
        self._mlps = [torch.zeros_like(own.mlp, dtype=torch.float32) for own in pairs.counterfactuals]
        self._final = torch.zeros_like(self._mlps[0])
        self._streams: list[list[Tensor]] = [[] for _ in layers]
        self._amounts: list[list[Tensor]] = [[] for _ in layers]
        """For each layer and run, the second term's x, and its [A, 3 × heads] factor."""

    def add(self, run: WholeRun, score: Callable[[Tensor], Tensor]) -> None:
        inputs = [run.final, *(x for own in run.layers for x in (own.projected, own.mlp_stream))]
        with torch.enable_grad():
            final, *found = torch.autograd.grad(score(run.logits).sum(), inputs)
        self._final += final
        for layer, (own, narrow, mlp) in enumerate(zip(run.layers, found[::2], found[1::2], strict=True)):
            norm = self._pairs.wiring.layers[layer].norm
            scale, linear = norm.scale(own.stream), (own.projected - self._biases[layer]).float()
            self._narrow[layer].addcmul_(narrow, scale[..., None])
            self._mlps[layer] += mlp
            self._streams[layer].append(norm.centred(own.stream))
            self._amounts[layer].append((narrow * linear).sum(-1) * scale.square() / own.stream.shape[1])

    def _at_readers(self, layer: int) -> Tensor:
        """[A, 3 × heads + 1, width]."""
        norm, weight = self._pairs.wiring.layers[layer].norm, self._pairs.wiring.reading(layer)[0]
        wide = torch.bmm(self._narrow[layer].transpose(0, 1), norm.centred(weight * norm.gain))
        found = torch.cat([wide.transpose(0, 1), self._mlps[layer][:, None]], 1)
        amounts = torch.nn.functional.pad(torch.stack(self._amounts[layer], 2), (0, 0, 0, 1))
        return found.baddbmm_(amounts, torch.stack(self._streams[layer], 1), alpha=-1)

    def scores(self, changes: Tensor) -> Tensor:
        """[writers, A, width] changes → [B, writers, readers]."""
        pairs, graph, by_token = self._pairs, self._pairs.wiring.graph, changes.transpose(0, 1)
        scores = changes.new_zeros(len(pairs.batch.examples), *graph.real.shape)
        for layer in range(graph.n_layers):
            earlier = graph.writers_of(layer).stop - 1
            products = torch.bmm(by_token[:, :earlier], self._at_readers(layer).mT)
            scores[:, :earlier, graph.readers_of(layer)] = pairs.by_prompt(products)
        scores[..., -1] = pairs.by_prompt(torch.bmm(by_token, self._final[..., None])[..., 0])
        return scores * torch.from_numpy(graph.real).to(scores)


def integrated(clean: WholeRun, score: Callable[[Tensor], Tensor], shares: Sequence[float]) -> Tensor:
    """[B, writers, readers] with the mean gradient of the runs whose embeddings lie at these shares."""
    gradients = ReaderGradients(clean.pairs)
    for share in shares:
        gradients.add(WholeRun(clean.pairs, share, tracked=True), score)
    return gradients.scores(clean.changes()) / len(shares)


def attributed(run: WholeRun, score: Callable[[Tensor], Tensor]) -> Tensor:
    """[B, writers, readers] the slope of the score in each edge's mask, at a tracked run."""
    gradients = ReaderGradients(run.pairs)
    gradients.add(run, score)
    return gradients.scores(run.changes())
