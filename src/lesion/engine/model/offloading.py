"""Keep offloaded weights out of the autograd graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.engine import temporary
from lesion.engine.model.weights import fetch, store


@contextmanager
def refetching(model: nn.Module) -> Iterator[None]:
    """A backward pass fetches each weight again. Otherwise its graph would hold the whole model."""
    with ExitStack() as stack:
        for module in model.modules():
            # accelerate calls `_old_forward` while the module's weights are in place.
            if store(module) is not None and (forward := vars(module).get("_old_forward")):
                stack.enter_context(
                    temporary.attribute(module, "_old_forward", partial(_call, module, forward))
                )
        yield


def _call(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(partial(_pack, module), lambda saved: saved()):
        return forward(*args, **kwargs)


def _pack(module: nn.Module, saved: Tensor) -> Callable[[], Tensor]:
    for name, own in module.named_parameters(recurse=False):
        plain = type(own) is nn.Parameter and own.is_contiguous() and own.dtype == saved.dtype
        if plain and (own.data_ptr(), own.numel()) == (saved.data_ptr(), saved.numel()):
            return partial(_refetch, module, name, saved.device, saved.shape, saved.stride())
    return saved.detach().detach


def _refetch(
    module: nn.Module, name: str, device: torch.device, shape: torch.Size, stride: tuple[int, ...]
) -> Tensor:
    return fetch(module, name).to(device).contiguous().as_strided(shape, stride)
