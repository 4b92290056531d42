"""The fast forward pass: the model's own modules on a flat batch, resumed from any layer and position."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.engine import temporary
from lesion.engine.devices import all_devices, free_memory, returning
from lesion.engine.forward.experts import mixture
from lesion.engine.forward.kernels import fast_kernels, without_hub_kernels
from lesion.engine.model.anatomy import SHARED, Anatomy, as_rows, first, from_rows, with_first
from lesion.engine.model.model import Model
from lesion.engine.model.recurrences import on_sequences
from lesion.engine.model.weights import refetching
from lesion.engine.packing.attention import Attention, Route, per_query_head
from lesion.engine.packing.interface import Rule, call_flat, flat_attention
from lesion.engine.packing.positions import position_ids
from lesion.engine.packing.prefix_tree import Batch, View
from lesion.errors import LesionError, quote
from lesion.units import HookPoint, Kind

Forward = Callable[..., Any]
Hook = Callable[[Tensor, Tensor | None], Tensor]
"""([A, ...] values, their [A] nodes or None for all) → the values to use. It must not change its argument."""
START = HookPoint(-1, Kind.RESID_PRE)
_CPU_BUDGET = 640 * 2**20


@dataclass
class Hooks:
    """What a pass does besides running the model."""

    edits: dict[HookPoint, list[Hook]] = field(default_factory=partial(defaultdict, list))
    routes: dict[int, list[Route]] = field(default_factory=partial(defaultdict, list))
    watchers: dict[HookPoint, Callable[[Any], object]] = field(default_factory=dict)
    """Each gets a point's [A, ...] values after its edits. A route's watcher gets the `Attention`."""
    pinned: set[int] = field(default_factory=set)
    """Layers where an edit overwrites every head at every token, so that attention need not run."""

    def touch(self, point: HookPoint) -> bool:
        return point in self.edits or point in self.watchers

    def record(self, points: Iterable[HookPoint], rows: Tensor | None = None) -> dict[HookPoint, Any]:
        """A dict that the pass will fill with each point's values, or with these rows of them."""
        seen: dict[HookPoint, Any] = {}

        def keep(point: HookPoint, values: Any) -> None:
            seen[point] = values if rows is None else values[rows]

        self.watchers |= {point: partial(keep, point) for point in points}
        return seen


@dataclass
class ActivationCache:
    """What a pass keeps, by layer, so that another can resume from it."""

    residuals: dict[int, Tensor] = field(default_factory=dict)
    """[N, width] the block's input, before the layer's edits."""
    heads: dict[int, Tensor] = field(default_factory=dict)
    """[N, heads, head width], before the edits to them."""
    keys_values: dict[HookPoint, Tensor] | None = None
    """[N, KV heads or heads, width], after their edits. Only passes over part of a batch need them."""
    shared: dict[object, list[Tensor]] = field(default_factory=dict)
    """[N, KV heads, width] the keys and values that layers have left for later ones, in a model that does."""

    def fork(self) -> "ActivationCache":
        """A cache that whole passes can update without changing this one."""
        stored = None if self.keys_values is None else dict(self.keys_values)
        return ActivationCache(dict(self.residuals), dict(self.heads), stored, dict(self.shared))


class _FinishedError(Exception):
    """Nothing further is wanted of the pass."""


class Runner:
    """Runs passes on a model whose modules `running` has rerouted. Between passes they act as usual."""

    def __init__(self, model: Model, memory: int) -> None:
        self.model = model
        self.memory = memory
        """Bytes that the activations of one batch of prompts may take."""
        self._pass: _Pass | None = None

    def forward(
        self,
        batch: Batch,
        hooks: Hooks | None = None,
        *,
        cache: ActivationCache | None = None,
        start: HookPoint = START,
        nodes: Tensor | None = None,
        reads: Tensor | None = None,
        keep: bool = True,
        direct: bool = False,
        last_layer: int = sys.maxsize,
    ) -> Tensor:
        """The [R, vocabulary] float32 logits at the nodes `reads`, by default the batch's.

        What comes before `start` is taken from the cache. So are the keys and values of all but `nodes`,
        which rise and include the reads. With `keep`, the pass updates the cache: all of it, or with
        `nodes` its keys and values alone. With `direct`, gradients skip every attention and MLP.
        """
        if torch.is_grad_enabled() and not self.model.anatomy.differentiable:
            raise LesionError(
                f"The layers of {quote(self.model.name, 200)} pass no gradient, which this needs. Use other "
                "quantised weights, such as bitsandbytes', or pass --exact where there is that choice."
            )
        if (limit := self.model.dense_tokens) and batch.grid.shape[1] > limit:
            raise LesionError(
                f"The attention of {quote(self.model.name, 200)} turns sparse past {limit:,} tokens, "
                "which lesion cannot follow. Shorten the prompts or the replies."
            )
        view, reads = View(batch, nodes), batch.reads if reads is None else reads
        reads = reads if nodes is None else torch.searchsorted(nodes, reads)
        keep, cache = keep and cache is not None, cache or ActivationCache()
        hooks = hooks or Hooks()
        self._pass = _Pass(self.model.anatomy, view, hooks, cache, start, reads, keep, direct, last_layer)
        try:
            tokens, positions = view.rows(batch.tokens), view.rows(position_ids(self.model.hf_model, batch))
            return call_flat(
                self.model.hf_model, tokens, positions, reads, self._pass.attend, batch.grid.shape[1]
            )
        finally:
            self._pass = None

    def watch(self, batch: Batch, hooks: Hooks, *, keep: bool = False, **options: Any) -> None:
        """A pass that only reads activations. It ends after the last watcher's layer."""
        last_layer = max(point.layer for point in hooks.watchers)
        nodes = options.get("nodes")
        with suppress(_FinishedError):
            reads = batch.reads[:1] if nodes is None else nodes[:1]
            self.forward(batch, hooks, reads=reads, keep=keep, last_layer=last_layer, **options)

    def _instead(self, method: Forward, layer: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        return method(self._pass, layer, forward, *args, **kwargs) if self._pass else forward(*args, **kwargs)

    def _after(self, method: Forward, point: HookPoint, module: nn.Module, args: Any, output: Any) -> Any:
        return method(self._pass, point, output) if self._pass else output


@dataclass
class _Pass:
    """One call of `Runner.forward`. Its public methods stand in for the model's modules, or follow them.

    Around its MLP, a model may drop the batch's axis of length one. In a split model, values come to the
    batch's device only where they are edited, watched or attended to.
    """

    anatomy: Anatomy
    view: View
    hooks: Hooks
    cache: ActivationCache
    start: HookPoint
    reads: Tensor
    keep: bool
    direct: bool
    last_layer: int

    def __post_init__(self) -> None:
        last, features, watched = len(self.anatomy.layers) - 1, self.anatomy.features, self.hooks.watchers
        late = any(point > (last, Kind.HEADS) or point == (last, Kind.FEATURES) for point in watched)
        # A repeated row would get its gradient twice. Finding repeats makes the host wait for the device.
        needed = self.reads.unique() if self.reads.is_cpu or torch.is_grad_enabled() else self.reads
        self._needed = None if late else needed
        """The rows that the last layer must finish. None is all."""
        self._nodes = self.view.nodes
        """Those that the running module works on."""
        self._features = features if features and self.hooks.touch(features.point) else None
        self._layer: int | None = None
        """That of the running attention, or None if its heads are not wanted."""
        # The running block's input, and what a transcoder's features are computed from.
        self._residual = self._source = torch.empty(0)

    def _hook(self, point: HookPoint, values: Tensor) -> Tensor:
        nodes, features, own = self._nodes, self._features, values.device
        if not features and not self.hooks.touch(point):
            return values
        values = values.to(self.reads.device)
        if features and point == features.site:
            source, positions = (
                values if point == features.source else self._source,
                self.view.batch.positions,
            )
            edit = partial(self._hook, features.point)
            values = features.edited(values, source, positions if nodes is None else positions[nodes], edit)
        for hook in self.hooks.edits.get(point, ()):
            values = hook(values, nodes)
        if features and point == features.source:
            self._source = values
        if point in self.hooks.watchers:
            self.hooks.watchers[point](values)
        return values.to(own)

    def block(self, layer: int, forward: Forward, residual: Tensor, *args: Any, **kwargs: Any) -> Any:
        if layer > self.last_layer:
            raise _FinishedError
        if layer < self.start.layer:
            return (residual, None) if self.anatomy.layers[layer].returns_tuple else residual
        rows, shared, whole = as_rows(residual), kwargs.get(SHARED), self.keep and self.view.nodes is None
        if layer == self.start.layer:
            rows = self.view.rows(self.cache.residuals[layer])
            for name, pair in self.cache.shared.items():
                kwargs[SHARED][name] = tuple(self.view.rows(own).transpose(0, 1)[None] for own in pair)
        elif whole:
            self.cache.residuals[layer] = rows
        self._residual = self._hook(HookPoint(layer, Kind.RESID_PRE), rows)
        output = forward(from_rows(self._residual, residual), *args, **kwargs)
        if whole and shared:
            self.cache.shared |= {
                name: [own[0].transpose(0, 1) for own in pair] for name, pair in shared.items()
            }
        return output

    def attention(self, layer: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        watched = any(point.layer == layer and point.kind < Kind.HEADS for point in self.hooks.watchers)
        unused = layer in self.hooks.pinned and not self.keep and not watched
        # Otherwise the heads' real outputs come from the cache or from the edit, inside the projection.
        self._layer = layer if self.start < (layer, Kind.HEADS) and not unused else None
        if self._layer is not None or not self.anatomy.layers[layer].skippable:
            return forward(*args, **kwargs)
        inputs = args[0] if args else kwargs["hidden_states"]
        width = math.prod(self.anatomy.shape(HookPoint(layer, Kind.HEADS)))
        return self.anatomy.layers[layer].projection(inputs.new_zeros(1, len(self._residual), width)), None

    def recurrence(self, layer: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        """It runs on whole sequences. Its inputs at the other nodes are cached beside the keys, as routes."""
        given = args[0] if args else kwargs["hidden_states"]
        inputs = given[0].to(self.reads.device)
        inputs = self._for_all_nodes(HookPoint(layer, Kind.ROUTE), inputs.detach() if self.direct else inputs)
        output = on_sequences(forward, self.view.keys(inputs), args, kwargs)
        return with_first(output, self.view.at_nodes(first(output))[None].to(given.device))

    def query(self, point: HookPoint, output: Tensor) -> Tensor:
        query = self.anatomy.layers[point.layer].query
        return (
            query.edited(output, partial(self._hook, point)) if query and self.hooks.touch(point) else output
        )

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if (layer := self._layer) is None:
            return value.new_zeros(*query.shape[:2], value.shape[2])
        query = self._hook(HookPoint(layer, Kind.Q), query)
        key, value = (
            self._for_all_nodes(point, self._hook(point, values))
            for point, values in ((HookPoint(layer, Kind.K), key), (HookPoint(layer, Kind.V), value))
        )
        attention = Attention(self.view, query, key, value, rule, self.hooks.routes.get(layer, ()))
        if watcher := self.hooks.watchers.get(HookPoint(layer, Kind.ROUTE)):
            watcher(attention)
        return attention.outputs()

    def _for_all_nodes(self, point: HookPoint, values: Tensor) -> Tensor:
        """[A, ...] new keys or values → [N, ...], with the cache's for the other nodes."""
        stored, nodes = self.cache.keys_values, self.view.nodes
        if stored is None:
            return values
        if nodes is None:
            if self.keep:
                stored[point] = values.contiguous()  # A slice would keep the fused queries alive.
            return values
        if not self.keep:
            return per_query_head(stored[point], values.shape[1]).index_copy(0, nodes, values)
        if point not in stored:
            stored[point] = values.new_zeros(len(self.view.batch.tokens), *values.shape[1:])
        return stored[point].index_copy_(0, nodes, values)

    def projection(self, layer: int, forward: Forward, inputs: Tensor, *_: None) -> Any:
        heads = inputs[0].unflatten(1, (self.anatomy.n_heads, -1))
        if self.start >= (layer, Kind.HEADS):
            heads = self.view.rows(self.cache.heads[layer])
        heads = heads.detach() if self.direct else heads
        if self.keep and self.view.nodes is None:
            self.cache.heads[layer] = heads
        heads = self._hook(HookPoint(layer, Kind.HEADS), heads)
        return self._where_needed(layer, forward, heads.flatten(1)[None])

    def mlp(self, layer: int, forward: Forward, inputs: Tensor) -> Any:
        return self._where_needed(layer, forward, inputs.detach() if self.direct else inputs)

    def neurons(self, layer: int, forward: Forward, inputs: Tensor) -> Any:
        return forward(
            self._hook(HookPoint(layer, Kind.NEURONS), inputs.flatten(0, -2)).reshape(inputs.shape)
        )

    def experts(self, layer: int, forward: Forward, *routed: Tensor) -> Any:
        if not self.hooks.touch(point := HookPoint(layer, Kind.EXPERTS)):
            return forward(*routed)
        parts = self.anatomy.layers[layer]
        assert parts.experts
        # A user's backward pass calls it again, after `running` has ended.
        return mixture(
            temporary.frozen(parts.experts)(forward), parts.n_experts, partial(self._hook, point), *routed
        )

    def _where_needed(self, layer: int, forward: Forward, inputs: Tensor) -> Any:
        """After the last attention no token affects another, so only those that are read need work."""
        needed, nodes = self._needed, self.view.nodes
        if layer < len(self.anatomy.layers) - 1 or needed is None:
            return forward(inputs)
        self._nodes = needed if nodes is None else nodes[needed]
        output = forward(inputs.index_select(-2, needed := needed.to(inputs.device)))
        self._nodes, rows = nodes, first(output)
        whole = rows.new_zeros(*rows.shape[:-2], inputs.shape[-2], rows.shape[-1])
        return with_first(output, whole.index_copy_(-2, needed, rows))

    def output(self, point: HookPoint, output: Any) -> Any:
        if point.layer < self.start.layer:
            return output
        values = self._hook(point, as_rows(first(output)))
        middle = HookPoint(point.layer, Kind.RESID_MID)
        wanted = self.hooks.touch(middle) or (self._features and self._features.source == middle)
        if point.kind is Kind.ATTN_OUT and wanted:
            # No module yields the middle of the stream, so attention's output makes up the difference.
            old = (residual := self._residual.to(values.device)) + values
            new = self._hook(middle, old)
            # A mask's gate at zero changes no value, but its gradient must get through.
            unchanged = values + (new - old) if new.requires_grad else values
            values = unchanged.where(new == old, new - residual)
        # Falcon adds to this output in place, which must not reach what a hook has kept.
        values = values.clone() if self.hooks.touch(point) else values
        return with_first(output, from_rows(values, first(output)))


def default_budget(devices: list[torch.device]) -> int:
    """Bytes for one batch's activations."""
    if devices[0].type == "cpu":
        return _CPU_BUDGET
    third = max(min(map(free_memory, devices)) // 3, 1)
    # Rounded down to three binary digits, so that a resumed run cuts the same batches.
    spare = max(third.bit_length() - 3, 0)
    return third >> spare << spare


@contextmanager
def running(model: Model, memory: int | None = None, *, tokens: float = math.inf) -> Iterator[Runner]:
    """Prepare a model for fast passes, and leave it as it was, also after an exception.

    `tokens` is about how many the passes will compute in all. A few are not worth much preparation.
    """
    runner = Runner(model, memory or model.budget or default_budget(all_devices(model.hf_model)))
    with ExitStack() as stack:
        # Tensors made in a caller's inference mode could not take part in the gradient screen.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_hub_kernels(model.hf_model))
        stack.enter_context(temporary.frozen(model.hf_model))
        stack.enter_context(refetching(model.hf_model))
        stack.enter_context(returning(model.hf_model))
        stack.enter_context(flat_attention(model.hf_model))
        stack.enter_context(fast_kernels(model.hf_model, tokens))
        for index, layer in enumerate(model.anatomy.layers):
            for module, method in (
                (layer.block, _Pass.block),
                (layer.attention, _Pass.attention),
                (layer.recurrence, _Pass.recurrence),
                (layer.heads_out, _Pass.projection),
                (layer.experts, _Pass.experts),
                (layer.down, _Pass.neurons),
                (layer.mlp, _Pass.mlp),  # It may be that same module, and must then act first.
            ):
                if module is not None:
                    rerouted = partial(runner._instead, method, index, module.forward)
                    stack.enter_context(temporary.attribute(module, "forward", rerouted))
            if layer.query:
                hook = partial(runner._after, _Pass.query, HookPoint(index, Kind.Q_RAW))
                stack.enter_context(layer.query.module.register_forward_hook(hook))
            for kind, module in layer.outputs.items():
                hook = partial(runner._after, _Pass.output, HookPoint(index, kind))
                stack.enter_context(module.register_forward_hook(hook))
        yield runner
