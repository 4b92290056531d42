"""Find a model's parts by watching tiny passes, not by their names."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.data.tokens.examples import Example
from lesion.engine import temporary
from lesion.engine.model import recurrences
from lesion.engine.model.anatomy import Anatomy, Layer, Query, UnknownAnatomyError, as_rows, from_rows
from lesion.engine.model.blocks import find_layer, weighty
from lesion.engine.model.watching import Seen, has_matrix
from lesion.engine.packing.attention import Attention
from lesion.engine.packing.interface import Handler, Rule, call_flat, flat_attention
from lesion.engine.packing.positions import position_ids
from lesion.engine.packing.prefix_tree import Batch, View, pack, unshared


def find_anatomy(model: Any, device: torch.device) -> Anatomy:
    """Raises `UnknownAnatomyError` unless the model is one stack of attentions, recurrences and MLPs."""
    seen, batch = Seen(), pack([Example(0, (1, 2, 3))], device)

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if module in seen.heads:
            raise UnknownAnatomyError("it runs one attention several times")
        positions = torch.arange(4, device=device)  # One more than the row has, as when a pass is resumed.
        if rule.sees(positions[:, None], positions).expand(4, 4).triu(1).any():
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

    layers = tuple(find_layer(block, seen) for block in _find_blocks(model, seen))
    _check_positions(model, layers[0].block, device)
    _check_tokens_apart(model, batch, layers, seen)
    queries = _find_queries(model, batch, list(seen.heads))
    layers = tuple(
        replace(layer, query=queries.get(layer.attention) if layer.attention else None) for layer in layers
    )
    sizes = [layer.heads for layer in layers if layer.heads]
    if len({heads.n_heads for heads in sizes}) > 1:
        raise UnknownAnatomyError("its layers differ in the number of their heads")
    n_heads, head_width, n_kv_heads, key_width = map(max, zip(*sizes, strict=True))
    unembedded = seen.inputs.get(model.get_output_embeddings(), logits.cpu())
    norms = seen.readers(seen.output(layers[-1].block), model.modules())
    projection = next(layer.projection for layer in layers if layer.heads)
    return Anatomy(
        layers=layers,
        final_norm=next((m for m in norms if seen.output(m)[:, -1:].equal(unembedded)), None),
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_width=head_width,
        key_width=key_width,
        width=as_rows(seen.inputs[layers[0].block]).shape[-1],
        inner_width=max(seen.inputs[m].shape[-1] for m in layers[-1].block.modules() if m in seen.inputs),
        vocabulary=logits.shape[-1],
        gated=_is_gated(model, batch, layers, seen),
        shares_keys=seen.shares_keys,
        differentiable=_has_gradient(model, projection, seen, device),
        remixed=_is_remixed(model, layers[-1].block, projection, seen),
        recurrence_bytes=_recurrence_bytes(model, batch, layers),
    )


def _is_remixed(model: Any, last: nn.Module, projection: nn.Module, seen: Seen) -> bool:
    """Matrices that join several streams into one do not count."""
    order = list(seen.outputs)
    later = set(order[order.index(last) + 1 :]) - {model.get_output_embeddings()}
    one_stream = seen.output(projection).shape == seen.output(last).shape
    return one_stream and any(isinstance(m, nn.Linear) for m in later)


def _recurrence_bytes(model: Any, batch: Batch, layers: Sequence[Layer]) -> tuple[int, int]:
    found = [(0, 0)]

    def measure(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        found.append(recurrences.memory(module.forward, args, kwargs))

    if module := next((own.recurrence for own in layers if own.recurrence), None):
        with module.register_forward_pre_hook(measure, with_kwargs=True):
            _watch(model, batch, module, Seen(), _no_attention)
    return found[-1]


def _check_positions(model: Any, block: nn.Module, device: torch.device) -> None:
    """The self-check would see this too, but not through the rounding of half precision."""
    batch, seen = pack([Example(0, (2,)), Example(1, (2,))], device, unshared), Seen()
    _watch(model, replace(batch, positions=position_ids(model, batch)), block, seen, _no_attention)
    given = as_rows(seen.inputs[block]).float()
    with (
        block.register_forward_pre_hook(seen.before, prepend=True, with_kwargs=True),
        temporary.frozen(model),
        torch.no_grad(),
    ):
        model(input_ids=batch.tokens[None, :1], use_cache=False)
    if (given - as_rows(seen.inputs[block])).norm() > 0.01 * given.norm():
        raise UnknownAnatomyError("its position embeddings do not follow the positions that it is given")


def _check_tokens_apart(model: Any, batch: Batch, layers: Sequence[Layer], seen: Seen) -> None:
    """Only attentions and recurrences may mix tokens. Half precision could hide that from the self-check."""
    known = {module for own in layers if own.recurrence for module in own.recurrence.modules()}
    stray = any(isinstance(m, nn.Conv1d) and m not in known for own in layers for m in own.block.modules())
    rest = [own for own in layers if not own.recurrence]
    crowded = [own.block for own in rest if len(weighty(own.block, seen)) > 2]
    only_mlps = [own.block for own in rest if not own.attention]
    if stray or any(_mixes_tokens(model, batch, block, seen) for block in crowded[:1] + only_mlps[:1]):
        raise UnknownAnatomyError("its blocks mix tokens in a second way, beside attention")


def _mixes_tokens(model: Any, batch: Batch, block: nn.Module, seen: Seen) -> bool:
    """Whether, with attention off, the first token changes what the block writes at the others."""
    inputs, outputs = as_rows(seen.inputs[block]), list[Tensor]()

    def give(rows: Tensor, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return from_rows(rows.to(args[0]), args[0]), *args[1:]

    for rows in (inputs, torch.cat([-inputs[:1], inputs[1:]])):
        with (
            block.register_forward_pre_hook(partial(give, rows)),
            block.register_forward_hook((again := Seen()).after),
        ):
            _watch(model, batch, block, again, _no_attention)
        outputs.append((as_rows(again.output(block)) - rows)[1:].float())
    return bool((outputs[0] - outputs[1]).norm() > 0.02 * outputs[0].norm())


def _has_gradient(model: Any, module: nn.Module, seen: Seen, device: torch.device) -> bool:
    with temporary.frozen(model), torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
        inputs = seen.inputs[module].to(device, copy=True).requires_grad_()
        return torch.autograd.grad(module(inputs).sum(), inputs)[0] is not None
    return False


def _no_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    return value.new_zeros(*query.shape[:2], value.shape[2])


def _find_blocks(model: nn.Module, seen: Seen) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            found = [[m for m in block.modules() if m in seen.heads] for block in module]
            called = all(block in seen.outputs for block in module)
            if called and [*filter(None, found)] == [[attention] for attention in seen.heads]:
                return module
    raise UnknownAnatomyError("it is not one stack of blocks with at most one attention each")


def _is_gated(model: Any, batch: Batch, layers: Sequence[Layer], seen: Seen) -> bool:
    """Gates and norms only scale each coordinate, so flipping some signs before them flips the same after."""
    changed = [
        (own, seen.heads[own.attention])
        for own in layers
        if own.attention
        and not seen.inputs[own.projection][0].equal(seen.heads[own.attention].flatten(1).cpu())
    ]
    if not changed:
        return False
    (layer, heads), again = changed[0], Seen()
    signs = torch.randn(heads.shape, generator=torch.Generator().manual_seed(0)).sign().to(heads.dtype)

    def attend(module: nn.Module, *_: Any) -> Tensor:
        return heads * signs.to(heads) if module is layer.attention else seen.heads[module]

    _watch(model, batch, layer.projection, again, attend)
    if not again.inputs[layer.projection].allclose(seen.inputs[layer.projection] * signs.flatten(1), 0.02, 0):
        raise UnknownAnatomyError("its heads are mixed before the output projection")
    return True


def _watch(model: Any, batch: Batch, module: nn.Module, seen: Seen, attend: Handler) -> None:
    """Record one module's input in one pass."""
    hook = module.register_forward_pre_hook(seen.before, prepend=True, with_kwargs=True)
    with hook, temporary.frozen(model), flat_attention(model), torch.no_grad():
        call_flat(model, batch.tokens, batch.positions, batch.reads, attend)


def _find_queries(model: Any, batch: Batch, attentions: Sequence[nn.Module]) -> dict[nn.Module, Query]:
    """Follow the gradient of each attention's queries back to a projection. Leaves out any not found."""
    leaves: dict[nn.Module, dict[nn.Module, Tensor]] = {attention: {} for attention in attentions}
    found = {}

    def cut(attention: nn.Module, module: nn.Module, args: Any, output: Any) -> Any:
        projected = isinstance(output, Tensor) and output.ndim == 3 and output.is_floating_point()
        if attention not in leaves or not projected:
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
                if has_matrix(module):
                    stack.enter_context(module.register_forward_hook(partial(cut, attention)))
        # A model whose queries have no gradient can still do everything else.
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError, ValueError):
            tokens, positions, reads = (x.clone() for x in (batch.tokens, batch.positions, batch.reads))
            call_flat(model, tokens, positions, reads, attend)
    return found
