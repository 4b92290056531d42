"""Lets the plain twin inside attention, which remains the model's own eager code under its own mask."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from lesion.engine import temporary
from lesion.engine.model.model import Model
from lesion.engine.packing import older
from lesion.engine.packing.interface import switched

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""[T, heads, width] queries, keys and values, and [T, heads] hidden keys → outputs, [T, heads, T] weights."""
Visitor = Callable[[int, Attend, Tensor, Tensor, Tensor], Tensor]

_NAME = "lesion_plain"
_visit: ContextVar[Callable[[nn.Module, Attend, Tensor, Tensor, Tensor], Tensor]] = ContextVar("visit")


def _through(
    eager: Callable[..., Any], module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """`eager` maps [1, heads, T, width] tensors and a mask to [1, T, heads, width] outputs and weights."""

    def attend(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        bias = mask.masked_fill(hidden.T[None, :, None], torch.finfo(mask.dtype).min)
        with temporary.attribute(module, "num_key_value_groups", 1):
            heads, weights = eager(*(x.transpose(0, 1)[None] for x in (query, key, value)), bias)
        # With every key hidden, the softmax spreads over them all.
        blind = (weights * (bias != 0)).sum(-1)[0].T[..., None] > 0
        return heads[0].masked_fill(blind, 0), weights[0].transpose(0, 1).masked_fill(blind, 0)

    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    heads = _visit.get()(module, attend, *(x[0].transpose(0, 1) for x in (query, key, value)))
    return heads[None].contiguous()


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    # MPT's mask is boolean, and MiniMax M3 makes one only for transformers' own attentions.
    if attention_mask is None or "slopes" in kwargs:
        size, lowest = key.shape[2], torch.finfo(query.dtype).min
        attention_mask = query.new_full((1, 1, size, size), lowest).triu(1)
    eager = (
        _eager if older.forward_of(module) else sys.modules[type(module).__module__].eager_attention_forward
    )
    return _through(partial(eager, module, **kwargs), module, query, key, value, attention_mask), None


def _eager(
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float,
    slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The older models have no function for this step alone."""
    bias = 0 if slopes is None else slopes[:, None, None] * torch.arange(key.shape[2], device=key.device)
    weights = (query @ key.mT * scaling + bias + mask).softmax(-1).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights


def _attend_as_method(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, None]:
    def eager(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        heads, weights = type(module)._attn(module, *arguments)
        return heads.transpose(1, 2), weights

    if hasattr(module, "bias"):  # So that a key outside the window counts as hidden.
        size = key.shape[2]
        mask = mask.masked_fill(~module.bias[..., :size, :size], torch.finfo(mask.dtype).min / 4)
    return _through(eager, module, query, key, value, mask).transpose(1, 2), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, eager_mask)


@contextmanager
def rerouted(model: Model, visitor: Visitor) -> Iterator[None]:
    """`visitor(layer, attend, queries, keys, values)` gives each layer's [T, heads, width] outputs."""
    layers = {layer.attention: index for index, layer in enumerate(model.anatomy.layers)}
    before = _visit.set(lambda module, *arguments: visitor(layers[module], *arguments))
    try:
        with switched(model.hf_model, _NAME, _attend_as_method):
            yield
    finally:
        _visit.reset(before)
