"""Call a hybrid model's recurrence on whole sequences, and learn how much memory that takes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# Chunked scans pad a sequence to whole chunks of up to 256 tokens. The longer trial starts one more.
_SHORT, _LONG = 4, 260


def on_sequences(forward: Callable[..., Any], inputs: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call that was meant for the flat row, made on [S, T, width] inputs that are padded on the right."""
    # Masks and positions describe the flat row. These sequences need no mask.
    rest, others = tree_map_only(Tensor, lambda _: None, (args[1:], kwargs))
    others.pop("hidden_states", None)
    if "position_ids" in others:
        positions = torch.arange(inputs.shape[1], device=kwargs["position_ids"].device)
        others["position_ids"] = positions.expand(len(inputs), -1)
    return forward(inputs, *rest, **others)


def memory(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[int, int]:
    """The bytes that it takes for each sequence, and on top for each token, by what it saves for backward."""
    like = args[0] if args else kwargs["hidden_states"]

    def saved(length: int) -> int:
        sizes: list[int] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes * x.requires_grad), torch.as_tensor
        )
        # Kernels that have no gradient are fused, and need little.
        with torch.inference_mode(False), torch.enable_grad(), hooks, suppress(RuntimeError):
            inputs = torch.ones(1, length, like.shape[-1], dtype=like.dtype, device=like.device)
            on_sequences(forward, inputs.requires_grad_(), args, kwargs)
        return sum(sizes)

    short, long = saved(_SHORT), saved(_LONG)
    return short, max(long - short, 0) // (_LONG - _SHORT)
