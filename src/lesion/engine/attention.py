"""Attention over a flat row of tokens, plugged in through transformers' attention interface."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lesion.engine import temporary
from lesion.engine.layout import Block

_NAME = "lesion_flat"
# Soft caps and attention sinks: SDPA has neither.
_EAGER_ONLY = ("softcap", "s_aux")


@dataclass
class _Visibility:
    """Stands in for a mask. It keeps the model's rule, which must be applied to true positions."""

    rule: Callable[..., Tensor]
    _masks: dict[torch.device, tuple[Tensor, bool]] = field(default_factory=dict)

    def mask(self, length: int, device: torch.device) -> tuple[Tensor, bool]:
        """[1, 1, T, T], true where a query sees a key; and whether that is the plain causal mask."""
        if device not in self._masks:
            steps = torch.arange(length, device=device)
            seen = self.rule(steps[0], steps[0], steps[:, None], steps[None, :])
            if seen.triu(1).any():
                raise ValueError("its attention is not causal")
            self._masks[device] = seen[None, None], bool(seen.equal(steps[:, None] >= steps[None, :]))
        return self._masks[device]


def _build_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> _Visibility:
    return _Visibility(mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Visibility,
    *,
    lesion_block: Block,
    lesion_observer: Callable[[nn.Module, Tensor], None] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, N, width] queries, keys and values → [1, N, heads, width] head outputs."""
    block = lesion_block
    query, key, value = (block.to_grid(x[0].transpose(0, 1)).transpose(1, 2) for x in (query, key, value))
    # Sequences are padded on the right, where a causal mask already hides the padding.
    mask, causal = attention_mask.mask(query.shape[2], query.device)
    if any(kwargs.get(name) is not None for name in _EAGER_ONLY):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        bias = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        heads, _ = eager(module, query, key, value, bias, **kwargs)
    else:
        heads, _ = sdpa_attention_forward(module, query, key, value, None if causal else mask, **kwargs)
    heads = block.to_flat(heads)[None]
    if lesion_observer is not None:
        lesion_observer(module, heads)
    return heads, None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _build_mask)


@contextmanager
def flat_attention(model: nn.Module) -> Iterator[None]:
    """Switch a model to flat attention. Call it through `call_flat` meanwhile."""
    configs = {id(config): config for m in model.modules() if (config := getattr(m, "config", None))}
    with ExitStack() as stack:
        for config in configs.values():
            if isinstance(config, PreTrainedConfig):
                # The public setter also overwrites sub-configs, which could then not be restored.
                stack.enter_context(temporary.attribute(config, "_attn_implementation_internal", _NAME))
        yield


def call_flat(model: nn.Module, block: Block, **kwargs: Any) -> Tensor:
    """Run the model's own `forward` on a block. Returns [R, vocabulary] logits in float32."""
    tokens = block.tokens[None]
    output = model(
        input_ids=tokens,
        position_ids=block.positions[None],
        # Without a mask, gaps in the positions would be read as borders between packed sequences.
        attention_mask=torch.ones_like(tokens),
        use_cache=False,
        return_dict=True,
        logits_to_keep=block.reads,
        lesion_block=block,
        **kwargs,
    )
    logits: Tensor = output.logits[0]
    return logits.float()
