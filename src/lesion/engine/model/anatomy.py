"""Find a model's parts by watching one tiny pass, not by their names."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lesion.data.tokens.examples import Example
from lesion.engine import temporary
from lesion.engine.packing.attention import Attention
from lesion.engine.packing.interface import Rule, call_flat, flat_attention
from lesion.engine.packing.prefix_tree import Batch, View, pack, unshared
from lesion.units import HookPoint, Kind


class UnknownAnatomyError(Exception):
    """The model is not built as the engine needs. The message completes "…, because"."""


@dataclass(frozen=True, eq=False)
class Features:
    """A dictionary's features, as units of the model.

    Editing a feature adds its change times its direction to the site, so the dictionary's error is kept.
    The first token has no features: dictionaries are rarely trained on its outlying values.
    """

    site: HookPoint
    """The features are edited before the site itself is."""
    source: HookPoint
    """What they are computed from: the site, or for a transcoder the stream before the MLP."""
    encode: Callable[[Tensor], Tensor]
    """[N, ...] values at the source → [N, features] in float32."""
    directions: Tensor
    """[features, the site's values side by side]."""
    identity: object = None
    """Data that decides all of the above."""

    @property
    def point(self) -> HookPoint:
        return HookPoint(self.site.layer, Kind.FEATURES)

    def edited(
        self, values: Tensor, source: Tensor, positions: Tensor, edit: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The site's [N, ...] values once `edit` has acted on the [N, features] activations."""
        later = (positions > 0)[:, None]
        before = self.encode(source).where(later, 0)
        if (after := edit(before)) is before:
            return values
        change, directions = (after - before).where(later, 0), self.directions
        if not change.requires_grad:
            moved = change.any(0)
            change, directions = change[:, moved], directions[moved]
        return values + (change @ directions).view(values.shape).to(values.dtype)


@dataclass(frozen=True, eq=False)
class Query:
    """Where an attention's queries are made."""

    module: nn.Module
    columns: Tensor
    """[heads, width] the queries' places in the module's output, which may hold keys and values too."""

    def edited(self, output: Tensor, edit: Callable[[Tensor], Tensor]) -> Tensor:
        """The module's [1, tokens, all columns] output, with its [tokens, heads, width] queries edited."""
        columns = self.columns.to(output.device)
        return output.index_copy(2, columns.flatten(), edit(output[0][:, columns]).flatten(1)[None])


@dataclass(frozen=True)
class Layer:
    block: nn.Module
    attention: nn.Module
    projection: nn.Module
    """The attention's output projection. Its input is the heads' outputs, side by side."""
    mlp: nn.Module
    """Where a block holds the MLP's two projections itself, as in OPT, this is the last of them."""
    down: nn.Module | None
    """The MLP's last projection. Its input is the neurons."""
    n_neurons: int
    writers: tuple[nn.Module, nn.Module] | None
    """The two modules whose outputs join the residual stream: attention and MLP, or the norms after them."""
    parallel: bool
    """Whether the MLP reads the stream before attention has written to it."""
    returns_tuple: bool
    mlp_norm: nn.Module | None
    """What turns the stream into the MLP's input: a norm, or an identity. None if it is neither."""
    query: Query | None = None

    @property
    def outputs(self) -> dict[Kind, nn.Module]:
        """The sites that are some module's output."""
        written = dict(zip((Kind.ATTN_OUT, Kind.MLP_OUT), self.writers or (), strict=False))
        return written | {Kind.RESID_POST: self.block}


@dataclass(frozen=True)
class Anatomy:
    layers: tuple[Layer, ...]
    final_norm: nn.Module | None
    """None unless the last block, this norm and the unembedding follow each other directly."""
    n_heads: int
    n_kv_heads: int
    head_width: int
    key_width: int
    width: int
    """Of the residual stream."""
    inner_width: int
    """Of the widest activation in a block."""
    vocabulary: int
    features: Features | None = None
    """Those of a dictionary, where a method has attached one."""

    @property
    def layer_weights(self) -> int:
        """About how many multiply-adds one token takes in one layer."""
        return self.width * (4 * self.width + 3 * self.inner_width)

    def shape(self, point: HookPoint) -> tuple[int, ...]:
        """Of one token's values."""
        return {
            Kind.Q_RAW: (self.n_heads, self.key_width),
            Kind.Q: (self.n_heads, self.key_width),
            Kind.K: (self.n_kv_heads, self.key_width),
            Kind.V: (self.n_kv_heads, self.head_width),
            Kind.ROUTE: (self.n_heads,),
            Kind.HEADS: (self.n_heads, self.head_width),
            Kind.NEURONS: (self.layers[point.layer].n_neurons,),
            Kind.FEATURES: (len(self.features.directions) if self.features else 0,),
        }.get(point.kind, (self.width,))

    def obstacle(self, point: HookPoint) -> str | None:
        """Why the model has no such activation, if it has none."""
        layer = self.layers[point.layer]
        if point.kind is Kind.FEATURES and not (self.features and self.features.point == point):
            return "no dictionary was given for that layer"
        if point.kind is Kind.NEURONS and layer.down is None:
            return "its MLPs have no single row of neurons (a mixture of experts has none)"
        if point.kind is Kind.Q_RAW and layer.query is None:
            return "its queries are not a slice of one projection's output"
        if point.kind in (Kind.ATTN_OUT, Kind.RESID_MID, Kind.MLP_OUT) and layer.writers is None:
            return "its blocks do not simply add their attention and MLP to the residual stream"
        if point.kind is Kind.RESID_MID and layer.parallel:
            return "its attention and MLP run in parallel"
        return None


def first(output: Any) -> Any:
    """The hidden states, from a module that may return more."""
    return output[0] if isinstance(output, tuple) else output


def with_first(output: Any, hidden: Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _kept(values: Tensor) -> Tensor:
    """A copy, since some models work in place, with the batch's axis, which some drop around their MLPs."""
    return (values[None] if values.ndim == 2 else values).clone()


@dataclass
class _Seen:
    """What went into and came out of each module, in the order that they finished."""

    inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    outputs: dict[nn.Module, Any] = field(default_factory=dict)
    heads: dict[nn.Module, Tensor] = field(default_factory=dict)
    keys: dict[nn.Module, Tensor] = field(default_factory=dict)

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            self.inputs[module] = _kept(args[0])

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(first(output), Tensor):
            self.outputs[module] = with_first(output, _kept(first(output)))

    def output(self, module: nn.Module) -> Tensor:
        hidden: Tensor = first(self.outputs[module])
        return hidden

    def readers(self, value: Tensor, among: Iterable[nn.Module]) -> list[nn.Module]:
        """Those modules that were called on this value."""
        chosen = set(among)
        return [m for m in self.outputs if m in chosen and m in self.inputs and self.inputs[m].equal(value)]


def find_anatomy(model: Any, device: torch.device) -> Anatomy:
    """Raises `UnknownAnatomyError` unless the model is a stack of like attention-and-MLP blocks."""
    seen, batch = _Seen(), pack([Example(0, (1, 2, 3))], device)

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        seen.keys[module], seen.heads[module] = key, Attention(View(batch), query, key, value, rule).outputs()
        return seen.heads[module]

    with ExitStack() as stack, temporary.frozen(model), flat_attention(model), torch.no_grad():
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(seen.before, prepend=True))
            stack.enter_context(module.register_forward_hook(seen.after))
        try:
            logits = call_flat(model, batch.tokens, batch.positions, batch.reads, attend)
        except (AttributeError, KeyError, TypeError) as error:
            raise UnknownAnatomyError("it does not use transformers' attention interface") from error
    if not seen.heads:
        raise UnknownAnatomyError("it does not use transformers' attention interface")

    layers = tuple(_find_layer(block, seen) for block in _find_blocks(model, seen))
    _check_positions(model, layers[0].block, device)
    queries = _find_queries(model, batch, [layer.attention for layer in layers])
    layers = tuple(replace(layer, query=queries.get(layer.attention)) for layer in layers)
    shapes = {(*seen.heads[m].shape[1:], *seen.keys[m].shape[1:]) for m in seen.heads}
    if len(shapes) > 1:
        raise UnknownAnatomyError("its layers differ in the number or the width of their heads")
    n_heads, head_width, n_kv_heads, key_width = shapes.pop()
    unembedded = seen.inputs.get(model.get_output_embeddings(), logits)
    norms = seen.readers(seen.output(layers[-1].block), model.modules())
    return Anatomy(
        layers=layers,
        final_norm=next((m for m in norms if seen.output(m)[:, -1:].equal(unembedded)), None),
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_width=head_width,
        key_width=key_width,
        width=seen.inputs[layers[0].block].shape[-1],
        inner_width=max(seen.inputs[m].shape[-1] for m in layers[-1].block.modules() if m in seen.inputs),
        vocabulary=logits.shape[-1],
    )


def _check_positions(model: Any, block: nn.Module, device: torch.device) -> None:
    """The self-check would see this too, but not through the rounding of half precision."""
    batch, seen = pack([Example(0, (1,)), Example(1, (1,))], device, unshared), _Seen()
    hook = block.register_forward_pre_hook(seen.before, prepend=True)
    with hook, temporary.frozen(model), flat_attention(model), torch.no_grad():
        call_flat(model, batch.tokens, batch.positions, batch.reads, _no_attention)
    one, other = seen.inputs[block][0].float()
    if (one - other).norm() > 0.01 * one.norm():
        raise UnknownAnatomyError("its position embeddings ignore the positions that it is given")


def _no_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    return value.new_zeros(*query.shape[:2], value.shape[2])


def _find_blocks(model: nn.Module, seen: _Seen) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            found = [[m for m in block.modules() if m in seen.heads] for block in module]
            if found == [[attention] for attention in seen.heads]:
                return module
    raise UnknownAnatomyError("it is not one stack of blocks with one attention each")


def _find_layer(block: nn.Module, seen: _Seen) -> Layer:
    attention = next(m for m in block.modules() if m in seen.heads)
    projections = seen.readers(
        seen.heads[attention].flatten(1)[None], filter(_has_matrix, attention.children())
    )
    if not projections:
        raise UnknownAnatomyError("its heads do not feed an output projection directly")
    entry, mlp, down = _find_mlp(block, attention, seen)
    writers = _find_writers(block, attention, mlp, seen)
    middle = seen.inputs[block] + seen.output(writers[0]) if writers else seen.inputs[block]
    parallel = not seen.readers(middle, block.children())
    return Layer(
        block=block,
        attention=attention,
        # Inputs can coincide by chance when they are all zero; the projection is the last to be called.
        projection=projections[-1],
        mlp=mlp,
        down=down,
        n_neurons=seen.inputs[down].shape[-1] if down else 0,
        writers=writers,
        parallel=parallel,
        returns_tuple=isinstance(seen.outputs[block], tuple),
        mlp_norm=_find_mlp_norm(block, entry, seen.inputs[block] if parallel else middle, seen),
    )


def _find_mlp(
    block: nn.Module, attention: nn.Module, seen: _Seen
) -> tuple[nn.Module, nn.Module, nn.Module | None]:
    """The modules that take the MLP's input, that give its output, and that take its neurons."""
    called = [
        m for m in seen.outputs if m in block.children() and _has_matrix(m) and attention not in m.modules()
    ]
    if len(called) == 2 and all(_is_linear(m) and m in seen.inputs for m in called):
        return called[0], called[1], called[1]
    if len(called) != 1:
        raise UnknownAnatomyError("its blocks do not hold exactly one MLP module")
    (mlp,) = called
    downs = [m for m in mlp.children() if _is_linear(m) and m in seen.inputs and m in seen.outputs]
    return mlp, mlp, next((m for m in downs if seen.output(m).equal(seen.output(mlp))), None)


def _find_mlp_norm(block: nn.Module, mlp: nn.Module, stream: Tensor, seen: _Seen) -> nn.Module | None:
    if mlp not in seen.inputs:
        return None
    if seen.inputs[mlp].equal(stream):
        return nn.Identity()
    norms = seen.readers(stream, (m for m in block.children() if not _has_matrix(m)))
    # Untrained norms are all alike. The MLP's is the last to be called.
    return next((m for m in reversed(norms) if seen.output(m).equal(seen.inputs[mlp])), None)


def _find_writers(
    block: nn.Module, attention: nn.Module, mlp: nn.Module, seen: _Seen
) -> tuple[nn.Module, nn.Module] | None:
    """Names mislead here: `post_attention_layernorm` is a writer in Gemma and the MLP's input in Llama."""
    before, after = seen.inputs[block], seen.output(block)
    norms = [m for m in block.children() if not _has_matrix(m)]
    for pair in product(
        *([branch, *seen.readers(seen.output(branch), norms)] for branch in (attention, mlp))
    ):
        a, b = map(seen.output, pair)
        if a.shape == b.shape == after.shape and (after.equal(before + a + b) or after.equal(a + b + before)):
            return pair[0], pair[1]
    return None


def _find_queries(model: Any, batch: Batch, attentions: Sequence[nn.Module]) -> dict[nn.Module, Query]:
    """Follow the gradient of each attention's queries back to a projection. Leaves out any not found."""
    leaves: dict[nn.Module, dict[nn.Module, Tensor]] = {attention: {} for attention in attentions}
    found = {}

    def cut(attention: nn.Module, module: nn.Module, args: Any, output: Any) -> Any:
        if attention not in leaves or not isinstance(output, Tensor) or output.ndim != 3:
            return output
        leaves[attention][module] = output.detach().requires_grad_()
        return leaves[attention][module].clone()

    def attend(attention: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        outputs = leaves.pop(attention)
        weights = torch.rand(query.shape, generator=torch.Generator().manual_seed(0)).to(query) + 1
        slopes = torch.autograd.grad(query, list(outputs.values()), weights, allow_unused=True)
        used = [(module, slope) for module, slope in zip(outputs, slopes, strict=True) if slope is not None]
        columns = used[0][1][0].any(0).nonzero()[:, 0].cpu() if len(used) == 1 else torch.zeros(0)
        if len(columns) == query[0].numel():
            found[attention] = Query(used[0][0], columns.view(query.shape[1:]))
        return _no_attention(attention, query, key, value, rule)

    with ExitStack() as stack, temporary.frozen(model), flat_attention(model):
        for attention in attentions:
            for module in attention.children():
                if _has_matrix(module):
                    stack.enter_context(module.register_forward_hook(partial(cut, attention)))
        # A model whose queries have no gradient can still do everything else.
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError, ValueError):
            tokens, positions, reads = (x.clone() for x in (batch.tokens, batch.positions, batch.reads))
            call_flat(model, tokens, positions, reads, attend)
    return found


def _is_linear(module: nn.Module) -> bool:
    """A layer with one matrix of its own, also under an adapter. A bank of experts is not."""
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2 or hasattr(module, "in_features")


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())
