"""Take over a model's attention, through transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lesion.engine import temporary
from lesion.engine.packing import older, sparse
from lesion.engine.packing.positions import short_rope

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
    slopes: Tensor | None = None
    """[heads] what a score loses for each token from key to query."""

    @classmethod
    def of(cls, query: Tensor, sees: Visibility, kwargs: dict[str, Any]) -> "Rule":
        """From what a model passes to its attention function."""
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        by_head = (x if x is None else x.to(query.device) for x in map(kwargs.get, ("s_aux", "slopes")))
        return cls(sees, scale, kwargs.get("softcap"), *by_head)

    @property
    def is_plain(self) -> bool:
        """Whether torch's fused attention can follow it."""
        return not self.softcap and self.sinks is None and self.slopes is None


Handler = Callable[[nn.Module, Tensor, Tensor, Tensor, Rule], Tensor]
"""(module, [A, heads, width] queries, [A, KV heads, width] keys and values, rule) → [A, heads, width]."""


class _Row(NamedTuple):
    """What the running pass knows and the model does not."""

    handler: Handler
    positions: Tensor
    """[A] true positions, on the handler's device."""
    length: int
    """Of the longest sequence, whose last tokens need not be in the row."""


_row: ContextVar[_Row] = ContextVar("row")


class _MaskRule:
    def __init__(self, *, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self._function = mask_function

    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self._function(keys.new_zeros(()), keys.new_zeros(()), queries, keys)

    def to(self, _: object) -> "_MaskRule":
        """MPT casts its mask."""
        return self


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Visibility, **kwargs: Any
) -> tuple[Tensor, None]:
    (handler, positions, _), own = _row.get(), query.device
    query, key, value = (x[0].transpose(0, 1).to(positions.device) for x in (query, key, value))
    # Llama 4 sharpens its attention in steps along the text, which `flat_attention` leaves to this.
    if not getattr(module, "use_rope", True) and getattr(module.config, "attn_temperature_tuning", False):
        sharper = 1 + module.attn_scale * ((positions + 1) // module.floor_scale).log1p()
        query = (query * sharper[:, None, None]).to(query.dtype)
    sees = torch.ge if sparse.is_indexed(module) else attention_mask
    heads = handler(module, query, key, value, Rule.of(query, sees, kwargs))
    return heads[None].contiguous().to(own), None


def _attend_as_method(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Visibility
) -> tuple[Tensor, None]:
    """GPT-Neo and its kin predate the interface. They attend in a method, and keep windows in a buffer."""
    table = getattr(module, "bias", None)
    sees = partial(_looked_up, table) if isinstance(table, Tensor) else attention_mask
    scaling = older.scaling(module)
    heads, _ = _attend(module, query.to(value.dtype), key.to(value.dtype), value, sees, scaling=scaling)
    return heads.transpose(1, 2), None


def _looked_up(table: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    return table[0, 0, queries.to(table.device), keys.to(table.device)].to(keys.device)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _MaskRule)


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
            if port := older.forward_of(module):
                stack.enter_context(_forwarding(module, partial(port, ALL_ATTENTION_FUNCTIONS[name], module)))
        yield


def _forwarding(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """accelerate's wrapper, which moves the inputs, stays around the new `forward`."""
    return temporary.attribute(
        module, "_old_forward" if "_old_forward" in vars(module) else "forward", forward
    )


def _rotary(
    forward: Callable[..., Any], values: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """LongRoPE chooses its table by the last position that it is given."""
    longer = functional.pad(position_ids, (0, 1), value=_row.get().length - 1)
    return tuple(table[:, :-1] for table in forward(values, longer, *args, **kwargs))


def _true_positions(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """BART's decoder and its kin number the tokens of the row themselves."""
    given = kwargs.get("position_ids")
    return (
        (args, kwargs | {"position_ids": _row.get().positions.view_as(given).to(given)})
        if given is not None
        else None
    )


@contextmanager
def flat_attention(model: nn.Module) -> Iterator[None]:
    """Switch a model to flat attention. Call it through `call_flat` meanwhile."""
    with switched(model, _NAME, _attend_as_method), ExitStack() as stack:
        long_rope, text = short_rope(model), cast(Any, model).config.get_text_config()
        # Gemma 4 would look for images among the tokens of the row, by positions that may lie past its end.
        if getattr(text, "use_bidirectional_attention", None) == "vision":
            stack.enter_context(temporary.attribute(text, "use_bidirectional_attention", None))
        for module in filter(sparse.is_indexed, model.modules()):
            # A layer that has no indexer gets one, since a resumed pass skips the layer that it borrows from.
            instead, indexer = partial(sparse.no_choice, module), module._modules.get("indexer")
            stack.enter_context(
                _forwarding(indexer, instead) if indexer else temporary.attribute(module, "indexer", instead)
            )
        for module in model.modules():
            if long_rope and hasattr(module, "rope_type"):
                own = vars(module).get("_old_forward", module.forward)
                stack.enter_context(_forwarding(module, partial(_rotary, own)))
            if type(module).__name__.endswith("PositionalEmbedding"):
                stack.enter_context(module.register_forward_pre_hook(_true_positions, with_kwargs=True))
            if getattr(module, "attn_temperature_tuning", False):
                stack.enter_context(temporary.attribute(module, "attn_temperature_tuning", False))
        yield


@contextmanager
def handling(handler: Handler, positions: Tensor, length: int = 1) -> Iterator[None]:
    """Send what flat attention is given to this. See `_Row`."""
    before = _row.set(_Row(handler, positions, length))
    try:
        yield
    finally:
        _row.reset(before)


def call_flat(
    model: nn.Module, tokens: Tensor, positions: Tensor, reads: Tensor, handler: Handler, length: int = 1
) -> Tensor:
    """Run the model's own `forward` on a row of [A] tokens. Gives float32 logits at the rows `reads`."""
    with handling(handler, positions, length):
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
