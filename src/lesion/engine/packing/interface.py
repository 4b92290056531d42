"""Take over a model's attention, through transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from lesion.engine import temporary

_NAME = "lesion_flat"
Visibility = Callable[[Tensor, Tensor], Tensor]
"""Whether a query sees a key, from their true positions, which broadcast. It stands in for a mask."""


@dataclass(frozen=True)
class Rule:
    """How a layer turns queries and keys into attention weights."""

    sees: Visibility
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] scores of a key that has no value."""

    @classmethod
    def of(cls, query: Tensor, sees: Visibility, kwargs: dict[str, Any]) -> "Rule":
        """From what a model passes to its attention function."""
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        sinks = kwargs.get("s_aux")
        return cls(sees, scale, kwargs.get("softcap"), None if sinks is None else sinks.to(query.device))


Handler = Callable[[nn.Module, Tensor, Tensor, Tensor, Rule], Tensor]
"""(module, [A, heads, width] queries, [A, KV heads, width] keys and values, rule) → [A, heads, width]."""

_handler: ContextVar[tuple[Handler, torch.device]] = ContextVar("handler")


def _build_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Visibility:
    return lambda queries, keys: mask_function(keys.new_zeros(()), keys.new_zeros(()), queries, keys)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Visibility, **kwargs: Any
) -> tuple[Tensor, None]:
    (handler, device), own = _handler.get(), query.device
    query, key, value = (x[0].transpose(0, 1).to(device) for x in (query, key, value))
    heads = handler(module, query, key, value, Rule.of(query, attention_mask, kwargs))
    return heads[None].contiguous().to(own), None


def _attend_as_method(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Visibility
) -> tuple[Tensor, None]:
    """GPT-Neo and its kin predate the interface. They attend in a method, and keep windows in a buffer."""
    table = getattr(module, "bias", None)
    sees = partial(_looked_up, table) if isinstance(table, Tensor) else attention_mask
    scaling = 1 / float(getattr(module, "scale_attn", 1))
    heads, _ = _attend(module, query.to(value.dtype), key.to(value.dtype), value, sees, scaling=scaling)
    return heads.transpose(1, 2), None


def _looked_up(table: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    return table[0, 0, queries.to(table.device), keys.to(table.device)].to(keys.device)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _build_mask)


@contextmanager
def switched(model: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Use a registered attention, or `method(module, ...)` in modules that have their own."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                # The public setter also overwrites sub-configs, which could then not be restored.
                stack.enter_context(temporary.attribute(config, "_attn_implementation_internal", name))
            if hasattr(type(module), "_attn"):
                stack.enter_context(temporary.attribute(module, "_attn", partial(method, module)))
        yield


@contextmanager
def flat_attention(model: nn.Module) -> Iterator[None]:
    """Switch a model to flat attention. Call it through `call_flat` meanwhile."""
    with switched(model, _NAME, _attend_as_method), ExitStack() as stack:
        for module in model.modules():
            # Llama 4 would take it from a token's place in the row. Up to `Model.max_tokens` it is 1.
            if getattr(module, "attn_temperature_tuning", False):
                stack.enter_context(temporary.attribute(module, "attn_temperature_tuning", False))
        yield


@contextmanager
def handling(handler: Handler, device: torch.device) -> Iterator[None]:
    """Send what flat attention is given to this, on this device."""
    before = _handler.set((handler, device))
    try:
        yield
    finally:
        _handler.reset(before)


def call_flat(model: nn.Module, tokens: Tensor, positions: Tensor, reads: Tensor, handler: Handler) -> Tensor:
    """Run the model's own `forward` on a row of [A] tokens. Gives float32 logits at the rows `reads`."""
    with handling(handler, tokens.device):
        output = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            # Without a mask, gaps in the positions would be read as borders between packed sequences.
            attention_mask=torch.ones_like(tokens[None]),
            use_cache=False,
            return_dict=True,
            logits_to_keep=reads,
        )
    logits: Tensor = output.logits[0]
    return logits.float()
