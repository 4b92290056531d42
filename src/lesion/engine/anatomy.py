"""Find a model's parts by watching one tiny pass, not by their names."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lesion.data.examples import Example
from lesion.engine import temporary
from lesion.engine.attention import call_flat, flat_attention
from lesion.engine.layout import pack


class UnknownAnatomyError(Exception):
    """The model is not built as the engine needs. The message completes "…, because"."""


@dataclass(frozen=True)
class Layer:
    block: nn.Module
    attention: nn.Module
    projection: nn.Module
    """The attention's output projection. Its input is the heads' outputs, side by side."""
    mlp: nn.Module


@dataclass(frozen=True)
class Anatomy:
    layers: tuple[Layer, ...]
    n_heads: int
    head_width: int
    width: int
    """Of the residual stream."""
    inner_width: int
    """Of the widest activation in a block."""
    vocabulary: int


def find_anatomy(model: nn.Module, device: torch.device) -> Anatomy:
    """Raises `UnknownAnatomyError` unless the model is a stack of like attention-and-MLP blocks."""
    outputs: dict[nn.Module, Tensor] = {}
    inputs: dict[nn.Module, Tensor] = {}

    def note_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            inputs[module] = args[0]

    with ExitStack() as stack, temporary.frozen(model), flat_attention(model), torch.no_grad():
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(note_input, prepend=True))
        block = pack([Example(0, (1, 2, 3))], device)
        try:
            logits = call_flat(model, block, lesion_observer=outputs.__setitem__)
        except (AttributeError, KeyError, TypeError) as error:
            raise UnknownAnatomyError("it does not use transformers' attention interface") from error
    if not outputs:
        raise UnknownAnatomyError("it does not use transformers' attention interface")

    layers = tuple(_find_layer(block, outputs, inputs) for block in _find_blocks(model, outputs))
    shapes = {heads.shape[2:] for heads in outputs.values()}
    if len(shapes) > 1:
        raise UnknownAnatomyError("its layers differ in the number or the width of their heads")
    n_heads, head_width = shapes.pop()
    return Anatomy(
        layers=layers,
        n_heads=n_heads,
        head_width=head_width,
        width=inputs[layers[0].block].shape[-1],
        inner_width=max(inputs[m].shape[-1] for m in layers[-1].block.modules() if m in inputs),
        vocabulary=logits.shape[-1],
    )


def _find_blocks(model: nn.Module, outputs: dict[nn.Module, Tensor]) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            found = [[m for m in block.modules() if m in outputs] for block in module]
            if found == [[attention] for attention in outputs]:
                return module
    raise UnknownAnatomyError("it is not one stack of blocks with one attention each")


def _find_layer(block: nn.Module, outputs: dict[nn.Module, Tensor], inputs: dict[nn.Module, Tensor]) -> Layer:
    attention = next(m for m in block.modules() if m in outputs)
    heads = outputs[attention].flatten(2)
    projections = [
        m for m in attention.children() if _has_matrix(m) and m in inputs and inputs[m].equal(heads)
    ]
    if not projections:
        raise UnknownAnatomyError("its heads do not feed an output projection directly")
    mlps = [m for m in block.children() if _has_matrix(m) and attention not in m.modules()]
    if len(mlps) != 1:
        raise UnknownAnatomyError("its blocks do not hold exactly one MLP module")
    # Inputs can coincide by chance when they are all zero; the projection is the last to be called.
    return Layer(block, attention, max(projections, key=list(inputs).index), mlps[0])


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())
