"""Find a model's parts by watching tiny passes, not by their names."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lesion.data.tokens.examples import Example
from lesion.engine import temporary
from lesion.engine.model.anatomy import Anatomy, Layer, Query, UnknownAnatomyError, first, with_first
from lesion.engine.packing.attention import Attention
from lesion.engine.packing.interface import Handler, Rule, call_flat, flat_attention
from lesion.engine.packing.prefix_tree import Batch, View, pack, unshared


def _kept(values: Tensor) -> Tensor:
    """A copy, since some models work in place, with the batch's axis, which some drop around their MLPs."""
    return (values[None] if values.ndim == 2 else values).to("cpu", copy=True)


@dataclass
class _Seen:
    """What went into and came out of each module, in the order that they finished."""

    inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    outputs: dict[nn.Module, Any] = field(default_factory=dict)
    batched: set[nn.Module] = field(default_factory=set)
    """Those whose input had the batch's axis."""
    heads: dict[nn.Module, Tensor] = field(default_factory=dict)
    keys: dict[nn.Module, Tensor] = field(default_factory=dict)

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(given := args[0] if args else kwargs.get("hidden_states"), Tensor):
            self.inputs[module] = _kept(given)
            self.batched |= {module} if given.ndim == 3 else set()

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
    """Raises `UnknownAnatomyError` unless each block holds an attention or a recurrence, and an MLP."""
    seen, batch = _Seen(), pack([Example(0, (1, 2, 3))], device)

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if module in seen.heads:
            raise UnknownAnatomyError("it runs one attention several times")
        if rule.sees(batch.positions[:, None], batch.positions).triu(1).any():
            raise UnknownAnatomyError("its attention is not causal")
        seen.keys[module], seen.heads[module] = key, Attention(View(batch), query, key, value, rule).outputs()
        return seen.heads[module]

    with ExitStack() as stack, temporary.frozen(model), flat_attention(model), torch.no_grad():
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(seen.before, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(seen.after))
        try:
            logits = call_flat(model, batch.tokens, batch.positions, batch.reads, attend)
        except (AttributeError, KeyError, TypeError) as error:
            raise UnknownAnatomyError("it does not use transformers' attention interface") from error
    if not seen.heads:
        raise UnknownAnatomyError("it does not use transformers' attention interface")

    layers = tuple(_find_layer(block, seen) for block in _find_blocks(model, seen))
    _check_positions(model, layers[0].block, device)
    queries = _find_queries(model, batch, list(seen.heads))
    layers = tuple(replace(layer, query=queries.get(layer.attention)) for layer in layers)
    shapes = {(*seen.heads[m].shape[1:], *seen.keys[m].shape[1:]) for m in seen.heads}
    if len(shapes) > 1:
        raise UnknownAnatomyError("its layers differ in the number or the width of their heads")
    n_heads, head_width, n_kv_heads, key_width = shapes.pop()
    unembedded = seen.inputs.get(model.get_output_embeddings(), logits.cpu())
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
        gated=_is_gated(model, batch, layers, seen),
    )


def _check_positions(model: Any, block: nn.Module, device: torch.device) -> None:
    """The self-check would see this too, but not through the rounding of half precision."""
    batch, seen = pack([Example(0, (1,)), Example(1, (1,))], device, unshared), _Seen()
    _watch(model, batch, block, seen, _no_attention)
    one, other = seen.inputs[block][0].float()
    if (one - other).norm() > 0.01 * one.norm():
        raise UnknownAnatomyError("its position embeddings ignore the positions that it is given")


def _no_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    return value.new_zeros(*query.shape[:2], value.shape[2])


def _find_blocks(model: nn.Module, seen: _Seen) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            found = [[m for m in block.modules() if m in seen.heads] for block in module]
            called = all(block in seen.outputs for block in module)
            if called and [*filter(None, found)] == [[attention] for attention in seen.heads]:
                return module
    raise UnknownAnatomyError("it is not one stack of blocks with at most one attention each")


def _find_layer(block: nn.Module, seen: _Seen) -> Layer:
    attention, projection = _find_attention(block, seen)
    entry, mlp, down = _find_mlp(block, attention, seen)
    writers = _find_writers(block, attention, mlp, seen)
    middle = seen.inputs[block] + seen.output(writers[0]) if writers else seen.inputs[block]
    parallel = not seen.readers(middle, block.children())
    norms = seen.readers(seen.inputs[block], (m for m in block.children() if not _has_matrix(m)))
    fed = seen.inputs.get(attention, torch.empty(0))
    return Layer(
        block=block,
        attention=attention,
        heads_out=projection,
        mlp=mlp,
        down=down,
        n_neurons=seen.inputs[down].shape[-1] if down else 0,
        writers=writers,
        parallel=parallel,
        returns_tuple=isinstance(seen.outputs[block], tuple),
        mlp_norm=_find_mlp_norm(block, entry, seen.inputs[block] if parallel else middle, seen),
        attention_norm=next((m for m in norms if seen.output(m).equal(fed)), None),
        before_mlp=() if entry is mlp else (entry, *seen.readers(seen.output(entry), block.children())),
    )


def _find_attention(block: nn.Module, seen: _Seen) -> tuple[nn.Module, nn.Module | None]:
    """With its output projection. Without attention, the first module with weights mixes the tokens."""
    if (attention := next((m for m in block.modules() if m in seen.heads), None)) is None:
        called = [m for m in seen.outputs if m in block.children() and _has_matrix(m)]
        if len(called) != 2 or called[0] not in seen.inputs:
            raise UnknownAnatomyError("its blocks without attention are not a recurrence and an MLP")
        return called[0], None
    shape = seen.heads[attention].flatten(1)[None].shape
    linear = (m for m in seen.outputs if m in attention.children() and _has_matrix(m) and m in seen.inputs)
    last = [*linear][-1:]
    if not last or seen.inputs[last[0]].shape != shape:
        raise UnknownAnatomyError("its heads do not feed an output projection")
    return attention, last[0]


def _is_gated(model: Any, batch: Batch, layers: Sequence[Layer], seen: _Seen) -> bool:
    """Gates and norms only scale each coordinate, so flipping some signs before them flips the same after."""
    attending = [layer for layer in layers if not layer.recurrent]
    changed = [
        own
        for own in attending
        if not seen.inputs[own.projection][0].equal(seen.heads[own.attention].flatten(1).cpu())
    ]
    if not changed:
        return False
    layer, again = changed[0], _Seen()
    heads = seen.heads[layer.attention]
    signs = torch.randn(heads.shape, generator=torch.Generator().manual_seed(0)).sign().to(heads.dtype)

    def attend(module: nn.Module, *_: Any) -> Tensor:
        return heads * signs.to(heads) if module is layer.attention else seen.heads[module]

    _watch(model, batch, layer.projection, again, attend)
    if not again.inputs[layer.projection].allclose(seen.inputs[layer.projection] * signs.flatten(1), 0.02, 0):
        raise UnknownAnatomyError("its heads are mixed before the output projection")
    return True


def _watch(model: Any, batch: Batch, module: nn.Module, seen: _Seen, attend: Handler) -> None:
    """Record one module's input in one pass."""
    hook = module.register_forward_pre_hook(seen.before, prepend=True, with_kwargs=True)
    with hook, temporary.frozen(model), flat_attention(model), torch.no_grad():
        call_flat(model, batch.tokens, batch.positions, batch.reads, attend)


def _find_mlp(
    block: nn.Module, attention: nn.Module, seen: _Seen
) -> tuple[nn.Module, nn.Module, nn.Module | None]:
    """The modules that take the MLP's input, that give its output, and that take its neurons."""
    called = [
        m for m in seen.outputs if m in block.children() and _has_matrix(m) and attention not in m.modules()
    ]
    if len(called) == 2 and all(hasattr(m, "in_features") and m in seen.inputs for m in called):
        return called[0], called[1], called[1]
    if len(called) != 1:
        raise UnknownAnatomyError("its blocks do not hold exactly one MLP module")
    (mlp,) = called
    # Experts are called on a flat batch, and a projection is not.
    downs = [m for m in mlp.children() if _has_matrix(m) and m in seen.batched and m in seen.outputs]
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


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())
