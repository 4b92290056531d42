"""A batch of prompts beside their counterfactuals, and one layer's steps on the tokens where they differ."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.data.tokens.examples import Example
from lesion.engine.edges.calls import Calls
from lesion.engine.edges.wiring import Wiring
from lesion.engine.forward.edits import Replacement, Resample
from lesion.engine.forward.replacements import Replacer, as_donor
from lesion.engine.forward.runner import Hooks
from lesion.engine.model.anatomy import first
from lesion.engine.packing.attention import Attention, per_query_head
from lesion.engine.packing.prefix_tree import View, pack
from lesion.units import HookPoint, Kind

RESAMPLE = Resample()


def first_difference(example: Example, replacement: Replacement) -> int:
    """Before this position, every run gives the counterfactual's values. The last token always counts."""
    if replacement != RESAMPLE:
        return 0
    pairs = zip(example.context[:-1], example.donor or (), example.donor_positions(), strict=False)
    same = [a == b and there == here for here, (a, b, there) in enumerate(pairs)]
    return [*same, False].index(False)


def _tags(replacement: Replacement, example: Example) -> Sequence[Hashable]:
    start = first_difference(example, replacement)
    return [None] * start + [example.row] * (len(example.context) - start)


def _side_by_side(turns: Sequence[Tensor]) -> Tensor:
    """Each turn's [A, KV heads, width] → [A, heads, width]."""
    return torch.stack(list(turns), 2).flatten(1, 2) if turns[1:] else turns[0]


@dataclass(frozen=True)
class Counterfactual:
    """One layer's values on the counterfactuals."""

    stream: Tensor
    """[A, width] the block's input."""
    projected: Tensor
    """[A, 3 × heads, head width] queries, keys and values, before any norm or rotation."""
    keys: Tensor
    """[N, KV heads, head width] at every node, and so are the values."""
    values: Tensor
    heads: Tensor
    """[A, heads, head width]."""
    attended: Tensor
    """[A, width] what the attention adds to the stream, and next the same for the MLP."""
    mlp: Tensor


class Pairs:
    """Only the A tokens from each pair's first difference on are computed. No two prompts share one.

    With a mean or zeros as the `replacement`, those stand in for every writer's output on the counterfactual.
    """

    def __init__(
        self, wiring: Wiring, examples: Sequence[Example], replacement: Replacement = RESAMPLE
    ) -> None:
        self.wiring, self.model, self.resampled = wiring, wiring.runner.model, replacement == RESAMPLE
        self.batch = batch = pack(examples, self.model.device, partial(_tags, replacement))
        starts = batch.tokens.new_tensor([first_difference(example, replacement) for example in examples])
        nodes = (batch.positions >= starts[batch.owners]).nonzero()[:, 0]
        self.view, self.owners = View(batch, nodes), batch.owners[nodes]
        self._nodes, self.reads = nodes, torch.searchsorted(nodes, batch.reads)
        self.calls = Calls(self.model, batch.tokens[nodes], batch.positions[nodes])
        self.counterfactuals = self._run_donors() if self.resampled else [*self._standing_in(replacement)]

    def _standing_in(self, replacement: Replacement) -> Iterator[Counterfactual]:
        """Every token is computed, so no key or value is taken from these."""
        replacer, anatomy = Replacer(self.wiring.runner, self.batch), self.model.anatomy

        def values(point: HookPoint) -> Tensor:
            like = self.calls.embeddings.new_empty(len(self._nodes), *anatomy.shape(point))
            return replacer.values(replacement, point, like)

        stream = values(HookPoint(0, Kind.RESID_PRE))
        unused = stream.new_zeros(len(stream), 3 * anatomy.n_heads, anatomy.head_width)
        keys = unused[:, : anatomy.n_heads]
        for layer in range(self.model.n_layers):
            heads, mlp = (values(HookPoint(layer, kind)) for kind in (Kind.HEADS, Kind.MLP_OUT))
            yield Counterfactual(
                stream, unused, keys, keys, heads, attended := self.attended(layer, heads), mlp
            )
            stream = stream + attended + mlp

    def by_prompt(self, values: Tensor) -> Tensor:
        """[A, ...] → [B, ...] sums, in a fixed order, which `index_add_` on a GPU would not keep."""
        owned = nn.functional.one_hot(self.owners, len(self.batch.examples)).T.to(values)
        return (owned @ values.flatten(1)).view(-1, *values.shape[1:])

    def _run_donors(self) -> list[Counterfactual]:
        batch, model, hooks = self.batch, self.model, Hooks()
        donors = pack([as_donor(example) for example in batch.examples], model.device)
        every = donors.grid[batch.sequences, batch.by_node(Example.donor_positions)]
        rows, projected = every[self._nodes], dict[nn.Module, Tensor]()
        kinds = (Kind.RESID_PRE, Kind.HEADS, Kind.ATTN_OUT, Kind.MLP_OUT)
        late = hooks.record([point for kind in kinds for point in model.points(kind)], rows)
        early = hooks.record([*model.points(Kind.K), *model.points(Kind.V)], every)

        def keep(module: nn.Module, _: Any, output: Tensor) -> None:
            projected[module] = output.flatten(0, -2).to(rows.device)[rows]

        with ExitStack() as stack:
            for module in (module for wired in self.wiring.layers for module in wired.projections):
                stack.enter_context(module.register_forward_hook(keep))
            self.wiring.runner.watch(donors, hooks)
        found = []
        for layer, wired in enumerate(self.wiring.layers):
            stream, heads, attended, mlp = (late[HookPoint(layer, kind)] for kind in kinds)
            keys, values = (early[HookPoint(layer, kind)] for kind in (Kind.K, Kind.V))
            by_reader = self._by_reader(layer, [projected.pop(module) for module in wired.projections])
            found.append(Counterfactual(stream, by_reader, keys, values, heads, attended, mlp))
        return found

    def _by_reader(self, layer: int, outputs: Sequence[Tensor]) -> Tensor:
        wired, joined = self.wiring.layers[layer], torch.cat(list(outputs), 1) if outputs[1:] else outputs[0]
        blocks: Tensor = joined.unflatten(1, (-1, self.model.anatomy.head_width))
        return blocks if wired.in_order else blocks.index_select(1, wired.blocks)

    def project(self, layer: int, stream: Tensor) -> Tensor:
        """[A, width] one stream for all readers → [A, 3 × heads, head width]."""
        wired = self.wiring.layers[layer]
        normed = wired.norm(stream.to(self.model.dtype))
        return self._by_reader(layer, [module(normed[None])[0] for module in wired.projections])

    def project_each(self, layer: int, streams: Tensor, readers: Tensor | slice, others: Tensor) -> Tensor:
        """[some readers, A, width] → the same, with the other readers' values from `others`."""
        weight, bias = (values[readers] for values in self.wiring.reading(layer))
        normed = self.wiring.layers[layer].norm.module(streams.to(self.model.dtype))
        found = torch.baddbmm(bias[:, None], normed, weight.mT).transpose(0, 1)
        return found if isinstance(readers, slice) else others.index_copy(1, readers, found)

    def attention(self, layer: int, projected: Tensor) -> Attention:
        """The model rotates one key for a group of heads, so it is called once for each head of a group."""
        wired, before, n_heads = self.wiring.layers[layer], self.counterfactuals[layer], self.model.n_heads
        turns = []
        for readers in wired.turns:
            parts = map(partial(projected.index_select, 1), readers.split(list(wired.projections.values())))
            outputs = {module: part.flatten(1) for module, part in zip(wired.projections, parts, strict=True)}
            turns.append(self.calls.rotated(layer, outputs))
        queries, keys, values, rules = zip(*turns, strict=True)
        key, value = (
            per_query_head(early, n_heads).index_copy(0, self._nodes, _side_by_side(late))
            for early, late in ((before.keys, keys), (before.values, values))
        )
        return Attention(self.view, queries[0], key, value, rules[0])

    def attended(self, layer: int, heads: Tensor) -> Tensor:
        """[A, heads, head width] → [A, width] what they add to the stream together."""
        output: Tensor = self.model.anatomy.layers[layer].projection(heads.flatten(1)[None])[0]
        after = self.wiring.layers[layer].after
        return after(output) if after else output

    def changes(self, layer: int, heads: Tensor, some: Tensor | slice = slice(None)) -> Tensor:
        """[some heads, A, width] what each adds to the stream, less what it adds on the counterfactual."""
        before = self.counterfactuals[layer].heads
        if self.wiring.layers[layer].after:
            return (self._through_norm(layer, heads) - self._through_norm(layer, before))[some]
        return torch.bmm(
            (heads - before)[:, some].transpose(0, 1), self.wiring.writing(layer)[0][some]
        ).float()

    def _through_norm(self, layer: int, heads: Tensor) -> Tensor:
        """Each head's part of the norm's output, at the scale that all of them give it in this run."""
        (weight, bias), norm = self.wiring.writing(layer), self.wiring.layers[layer].after
        assert norm
        parts = torch.baddbmm(bias / len(weight), heads.transpose(0, 1), weight)
        return norm.centred(parts) * (norm.scale(parts.sum(0)) * norm.gain)

    def mlp(self, layer: int, stream: Tensor) -> Tensor:
        """[A, width] → [A, width]. In the last layer, it is zero at the tokens that are not read."""
        parts, last = self.model.anatomy.layers[layer], layer == self.model.n_layers - 1
        assert parts.mlp
        assert parts.mlp_norm
        assert parts.writers
        rows = self.reads.unique() if last else slice(None)
        output: Tensor = parts.mlp_norm(stream[rows][None].to(self.model.dtype))
        for module in dict.fromkeys([*parts.before_mlp, parts.mlp, parts.writers[1]]):
            output = first(module(output))
        output = output.flatten(0, -2)
        return (
            output if isinstance(rows, slice) else output.new_zeros(stream.shape).index_copy(0, rows, output)
        )
