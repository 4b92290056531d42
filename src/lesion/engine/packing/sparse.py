"""Sparse attention, as in DeepSeek V3.2 and Qwen4: an indexer picks which earlier tokens a query may see.

In a text within its budget it picks them all, and attention is causal as usual. lesion runs only such texts.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_indexed(module: nn.Module) -> bool:
    """Whether it is an attention that follows an indexer, its own or an earlier layer's."""
    follows = "indexer" in module._modules or vars(module).get("skip_topk", False)
    return follows and hasattr(sys.modules[type(module).__module__], "build_attention_mask_from_topk")


def no_choice(attention: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    """Stands in for an indexer, which would take the flat row for one text."""
    # The model makes a mask of these, which is ignored. With one row, that costs next to nothing.
    indices = hidden_states.new_zeros(1, 1, 1, dtype=torch.long)
    return (None, indices) if hasattr(attention.config, "index_topk_blocks") else indices


def budget(model: Any) -> int | None:
    """The longest text of which a sparse model sees all."""
    if not any(map(is_indexed, model.modules())):
        return None
    config = model.config.get_text_config()
    if hasattr(config, "index_topk_blocks"):
        return int(config.index_topk_blocks * config.index_block_size)
    return int(config.index_topk if hasattr(config, "index_topk") else config.indexer_budget)
