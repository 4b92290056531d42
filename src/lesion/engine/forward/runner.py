"""The fast forward pass: the model's own modules on a flat batch, resumed from any layer and position."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.engine import temporary
from lesion.engine.forward.kernels import fast_kernels
from lesion.engine.model.anatomy import Features, Query, first, with_first
from lesion.engine.model.model import Model
from lesion.engine.model.weights import refetching
from lesion.engine.packing.attention import Attention, Route, per_query_head
from lesion.engine.packing.interface import Rule, call_flat, flat_attention
from lesion.engine.packing.prefix_tree import Batch, View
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

    def record(self, points: Iterable[HookPoint]) -> dict[HookPoint, Any]:
        """A dict that the pass will fill."""
        values: dict[HookPoint, Any] = {}
        self.watchers |= {point: partial(values.__setitem__, point) for point in points}
        return values


@dataclass
class ActivationCache:
    """What a pass keeps, by layer, so that another can resume from it."""

    residuals: dict[int, Tensor] = field(default_factory=dict)
    """[N, width] the block's input, before the layer's edits."""
    heads: dict[int, Tensor] = field(default_factory=dict)
    """[N, heads, head width], before the edits to them."""
    keys_values: dict[HookPoint, Tensor] | None = None
    """[N, KV heads or heads, width], after their edits. Only passes over part of a batch need them."""

    def fork(self) -> "ActivationCache":
        """A cache that whole passes can update without changing this one."""
        stored = None if self.keys_values is None else dict(self.keys_values)
        return ActivationCache(dict(self.residuals), dict(self.heads), stored)


@dataclass
class _Pass:
    view: View
    hooks: Hooks
    cache: ActivationCache
    keep: bool
    start: HookPoint
    needed: Tensor | None
    """The rows that the last layer must finish. None is all."""
    direct: bool
    last_layer: int
    rows: Tensor | None = None
    """The rows that the running module was narrowed to."""
    residual: Tensor | None = None
    features: Features | None = None
    """The model's, if the pass edits or watches them."""
    source: Tensor | None = None
    """What a transcoder's features are computed from."""


class _FinishedError(Exception):
    """Nothing further is wanted of the pass."""


class Runner:
    """Runs passes on a model whose modules `running` has rerouted. Between passes they act as usual."""

    def __init__(self, model: Model, memory: int) -> None:
        self.model = model
        self.memory = memory
        """Bytes that the activations of one batch of prompts may take."""
        self._state: _Pass | None = None
        self._layers = {layer.attention: index for index, layer in enumerate(model.anatomy.layers)}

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
        last_layer: int | None = None,
    ) -> Tensor:
        """The [R, vocabulary] float32 logits at the nodes `reads`, by default the batch's.

        What comes before `start` is taken from the cache. So are the keys and values of all but `nodes`,
        which rise and include the reads. With `keep`, the pass updates the cache: all of it, or with
        `nodes` its keys and values alone. With `direct`, gradients skip every attention and MLP.
        """
        view, hooks, last = View(batch, nodes), hooks or Hooks(), self.model.n_layers - 1
        reads = batch.reads if reads is None else reads
        reads = reads if nodes is None else torch.searchsorted(nodes, reads)
        late = any(point > (last, Kind.HEADS) or point == (last, Kind.FEATURES) for point in hooks.watchers)
        needed, features = None if late else reads.unique(), self.model.anatomy.features
        keep = keep and cache is not None
        self._state = _Pass(
            view,
            hooks,
            cache or ActivationCache(),
            keep,
            start,
            needed,
            direct,
            last if last_layer is None else last_layer,
            features=features if features and hooks.touch(features.point) else None,
        )
        try:
            tokens, positions = view.rows(batch.tokens), view.rows(batch.positions)
            attend = partial(self._attend, self._state)
            return call_flat(self.model.hf_model, tokens, positions, reads, attend)
        finally:
            self._state = None

    def watch(self, batch: Batch, hooks: Hooks, **options: Any) -> None:
        """A pass that only reads activations. It ends after the last watcher's layer, and keeps nothing."""
        last_layer = max(point.layer for point in hooks.watchers)
        nodes = options.get("nodes")
        with suppress(_FinishedError):
            reads = batch.reads[:1] if nodes is None else nodes[:1]
            self.forward(batch, hooks, reads=reads, keep=False, last_layer=last_layer, **options)

    def _hook(self, state: _Pass, point: HookPoint, values: Tensor) -> Tensor:
        nodes = state.view.nodes
        if state.rows is not None:
            nodes = state.rows if nodes is None else nodes[state.rows]
        features = state.features
        if features and point == features.site:
            source = values if point == features.source else state.source
            positions = state.view.batch.positions
            assert source is not None
            edit = partial(self._hook, state, features.point)
            values = features.edited(values, source, positions if nodes is None else positions[nodes], edit)
        for hook in state.hooks.edits.get(point, ()):
            values = hook(values, nodes)
        if features and point == features.source:
            state.source = values
        if point in state.hooks.watchers:
            state.hooks.watchers[point](values)
        return values

    def _block(self, layer: int, forward: Forward, residual: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (state := self._state) is None:
            return forward(residual, *args, **kwargs)
        if layer > state.last_layer:
            raise _FinishedError
        if layer < state.start.layer:
            return (residual, None) if self.model.anatomy.layers[layer].returns_tuple else residual
        rows = residual[0]
        if layer == state.start.layer:
            rows = state.view.rows(state.cache.residuals[layer])
        elif state.keep and state.view.nodes is None:
            state.cache.residuals[layer] = rows
        state.residual = self._hook(state, HookPoint(layer, Kind.RESID_PRE), rows)
        return forward(state.residual[None], *args, **kwargs)

    def _attention(self, layer: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if (state := self._state) is None:
            return forward(*args, **kwargs)
        watched = any(point.layer == layer and point.kind < Kind.HEADS for point in state.hooks.watchers)
        unused = layer in state.hooks.pinned and not state.keep and not watched
        if state.start < (layer, Kind.HEADS) and not unused:
            return forward(*args, **kwargs)
        # The heads' real outputs come from the cache or from the edit, inside the projection.
        anatomy, residual = self.model.anatomy, state.residual
        assert residual is not None
        blank = residual.new_zeros(1, len(residual), anatomy.n_heads * anatomy.head_width)
        return anatomy.layers[layer].projection(blank), None

    def _query(self, layer: int, query: Query, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        point, state = HookPoint(layer, Kind.Q_RAW), self._state
        if state is None or not state.hooks.touch(point):
            return output
        return query.edited(output, partial(self._hook, state, point))

    def _attend(
        self, state: _Pass, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule
    ) -> Tensor:
        layer = self._layers[module]
        attention = Attention(
            state.view,
            self._hook(state, HookPoint(layer, Kind.Q), query),
            self._for_all_nodes(state, HookPoint(layer, Kind.K), key),
            self._for_all_nodes(state, HookPoint(layer, Kind.V), value),
            rule,
            state.hooks.routes.get(layer, ()),
        )
        if watcher := state.hooks.watchers.get(HookPoint(layer, Kind.ROUTE)):
            watcher(attention)
        return attention.outputs()

    def _for_all_nodes(self, state: _Pass, point: HookPoint, values: Tensor) -> Tensor:
        """[A, ...] new keys or values → [N, ...], with the cache's for the other nodes."""
        values, stored, nodes = self._hook(state, point, values), state.cache.keys_values, state.view.nodes
        if stored is None:
            return values
        if nodes is None:
            if state.keep:
                stored[point] = values.contiguous()  # A slice would keep the fused queries alive.
            return values
        if not state.keep:
            return per_query_head(stored[point], values.shape[1]).index_copy(0, nodes, values)
        if point not in stored:
            stored[point] = values.new_zeros(len(state.view.batch.tokens), *values.shape[1:])
        return stored[point].index_copy_(0, nodes, values)

    def _projection(self, layer: int, forward: Forward, inputs: Tensor) -> Any:
        if (state := self._state) is None:
            return forward(inputs)
        heads = inputs[0].unflatten(1, (self.model.n_heads, -1))
        if state.start >= (layer, Kind.HEADS):
            heads = state.view.rows(state.cache.heads[layer])
        heads = heads.detach() if state.direct else heads
        if state.keep and state.view.nodes is None:
            state.cache.heads[layer] = heads
        heads = self._hook(state, HookPoint(layer, Kind.HEADS), heads)
        return self._where_needed(state, layer, forward, heads.flatten(1)[None])

    def _mlp(self, layer: int, forward: Forward, inputs: Tensor) -> Any:
        if (state := self._state) is None:
            return forward(inputs)
        return self._where_needed(state, layer, forward, inputs.detach() if state.direct else inputs)

    def _neurons(self, layer: int, forward: Forward, inputs: Tensor) -> Any:
        if (state := self._state) is None:
            return forward(inputs)
        return forward(self._hook(state, HookPoint(layer, Kind.NEURONS), inputs[0])[None])

    def _where_needed(self, state: _Pass, layer: int, forward: Forward, inputs: Tensor) -> Any:
        """After the last attention no token affects another, so only those that are read need work."""
        if layer < self.model.n_layers - 1 or state.needed is None:
            return forward(inputs)
        state.rows = state.needed
        output = forward(inputs.index_select(1, state.needed))
        state.rows = None
        rows = first(output)
        whole = rows.new_zeros(1, inputs.shape[1], rows.shape[2]).index_copy_(1, state.needed, rows)
        return with_first(output, whole)

    def _output(self, point: HookPoint, module: nn.Module, args: Any, output: Any) -> Any:
        if (state := self._state) is None or point.layer < state.start.layer:
            return output
        values = self._hook(state, point, first(output)[0])
        middle = HookPoint(point.layer, Kind.RESID_MID)
        wanted = state.hooks.touch(middle) or (state.features and state.features.source == middle)
        if point.kind is Kind.ATTN_OUT and wanted:
            # No module yields the middle of the stream, so attention's output makes up the difference.
            assert state.residual is not None
            old = state.residual + values
            new = self._hook(state, middle, old)
            # A mask's gate at zero changes no value, but its gradient must get through.
            unchanged = values + (new - old) if new.requires_grad else values
            values = unchanged.where(new == old, new - state.residual)
        return with_first(output, values[None])


def default_budget(device: torch.device) -> int:
    """Bytes for one batch's activations."""
    if device.type != "cuda":
        return _CPU_BUDGET
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    third = (torch.cuda.mem_get_info(device)[0] + cached) // 3
    # Rounded down to three binary digits, so that a resumed run cuts the same batches.
    spare = max(third.bit_length() - 3, 0)
    return third >> spare << spare


@contextmanager
def running(model: Model, memory: int | None = None) -> Iterator[Runner]:
    """Prepare a model for fast passes, and leave it as it was, also after an exception."""
    runner = Runner(model, memory or model.budget or default_budget(model.device))
    with ExitStack() as stack:
        # Tensors made in a caller's inference mode could not take part in the gradient screen.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(temporary.frozen(model.hf_model))
        stack.enter_context(refetching(model.hf_model))
        stack.enter_context(flat_attention(model.hf_model))
        stack.enter_context(fast_kernels(model.hf_model))
        for index, layer in enumerate(model.anatomy.layers):
            for module, wrapper in (
                (layer.block, runner._block),
                (layer.attention, runner._attention),
                (layer.projection, runner._projection),
                (layer.mlp, runner._mlp),
                (layer.down, runner._neurons),
            ):
                if module is not None:
                    stack.enter_context(temporary.around(module, partial(wrapper, index)))
            if query := layer.query:
                stack.enter_context(query.module.register_forward_hook(partial(runner._query, index, query)))
            for kind, module in layer.outputs.items():
                hook = partial(runner._output, HookPoint(index, kind))
                stack.enter_context(module.register_forward_hook(hook))
        yield runner
