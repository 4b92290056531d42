"""Attention for models that predate transformers' interface. Their projections remain their own.

In BLOOM and MPT, ALiBi (Press et al. 2021) lowers a score by the head's slope times the distance to the key.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Attend = Callable[..., tuple[Tensor, None]]
"""A function of transformers' attention interface."""


def _bloom(
    attend: Attend, module: Any, hidden: Tensor, residual: Tensor, attention_mask: Any, **_: Any
) -> tuple[Tensor, None]:
    # The table that the model passes in covers the flat row, and is rounded to its precision.
    table = sys.modules[type(module).__module__].build_alibi_tensor
    slopes = table(hidden.new_ones(1, 2), module.num_heads, torch.float32)[:, 0, 1]
    parts = module._reshape(module.query_key_value(hidden))
    heads, _weights = attend(module, *parts, attention_mask, scaling=module.inv_norm_factor, slopes=slopes)
    return residual + module.dense(heads.flatten(2)), None


def _mpt(
    attend: Attend, module: Any, hidden: Tensor, position_bias: Tensor, attention_mask: Any, **_: Any
) -> tuple[Tensor, None]:
    mixed, slopes = module.Wqkv(hidden), position_bias[:, 0, -1] - position_bias[:, 0, -2]
    mixed = mixed.clamp(-module.clip_qkv, module.clip_qkv) if module.clip_qkv else mixed
    parts = mixed.unflatten(2, (3, module.n_heads, -1)).permute(2, 0, 3, 1, 4)
    heads, _weights = attend(module, *parts, attention_mask, scaling=module.softmax_scale, slopes=slopes)
    return module.out_proj(heads.flatten(2)), None


def _xglm(
    attend: Attend, module: Any, hidden_states: Tensor, attention_mask: Any, **_: Any
) -> tuple[Tensor, None]:
    projected = (own(hidden_states) for own in (module.q_proj, module.k_proj, module.v_proj))
    parts = (own.unflatten(2, (-1, module.head_dim)).transpose(1, 2) for own in projected)
    heads, _weights = attend(module, *parts, attention_mask, scaling=module.scaling)
    return module.out_proj(heads.flatten(2)), None


def scaling(module: Any) -> float:
    """Of the scores, in a module that attends in a method of its own."""
    return 1 / float(getattr(module, "scale_attn", getattr(module, "norm_factor", 1)))


def forward_of(module: object) -> Attend | None:
    """What stands in for this module's `forward`, if it is one of those."""
    forwards: dict[str, Any] = {"BloomAttention": _bloom, "MptAttention": _mpt, "XGLMAttention": _xglm}
    return (
        forwards.get(type(module).__name__) if type(module).__module__.startswith("transformers.") else None
    )
