"""Faster kernels for the same arithmetic, swapped in while the engine runs."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lesion.engine import temporary

# Packed weights are a second copy, so only a small model gets them throughout.
_PACKED_BYTES = 640 * 2**20
# Below this many weights a product costs less than setting oneDNN up for it.
_MIN_WEIGHTS = 2**16


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` in full float32. On AMD processors it is about twice as fast as torch's MKL."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def onednn_pack(weight: Tensor) -> Tensor:
    """An [out, in] matrix in the layout that oneDNN would otherwise make anew on each call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
    return packed


@cache
def onednn_works() -> bool:
    """The two operators are private to torch, so check them before relying on them."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return False
    weight = torch.arange(12, dtype=torch.float32, device="cpu").reshape(4, 3)
    try:
        return onednn_linear(weight, onednn_pack(weight)).equal(weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for [N, in] float32 inputs, by oneDNN where that is possible and worth it."""
    tracked = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (inputs, weight, bias)
    )
    if tracked or not inputs.is_cpu or not len(inputs) or weight.numel() < _MIN_WEIGHTS or not onednn_works():
        return functional.linear(inputs, weight, bias)
    return onednn_linear(inputs, weight, bias)


class _FrozenLinear(torch.autograd.Function):
    """A linear map with a gradient for its input alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(inputs, packed, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return onednn_linear(gradient, ctx.weight.T), None, None, None


def _linear(weight: Tensor, packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if not inputs.requires_grad:
        return onednn_linear(inputs, packed, bias)
    output: Tensor = _FrozenLinear.apply(inputs, weight, packed, bias)  # type: ignore[no-untyped-call]
    return output


def _plain_matrix(module: nn.Module) -> Tensor | None:
    """The [out, in] weight of an ordinary float32 layer on the CPU. Subclasses may be quantised."""
    weight = getattr(module, "weight", None)
    if type(module) not in (nn.Linear, Conv1D) or type(weight) is not nn.Parameter:
        return None
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.numel() < _MIN_WEIGHTS:
        return None
    return weight.detach().T if isinstance(module, Conv1D) else weight.detach()


@contextmanager
def fast_kernels(model: nn.Module) -> Iterator[None]:
    """Fuse GPT-2's GELU, and send float32 products on a CPU to oneDNN."""
    room = _PACKED_BYTES
    with ExitStack() as stack:
        for module in model.modules():
            if "forward" in vars(module):  # The user's, or accelerate's for offloading.
                continue
            if type(module) is NewGELUActivation:
                forward = partial(functional.gelu, approximate="tanh")
            elif (weight := _plain_matrix(module)) is not None and onednn_works():
                room -= weight.nbytes
                forward = partial(
                    _linear,
                    weight,
                    onednn_pack(weight) if room >= 0 else weight,
                    cast(Tensor | None, module.bias),
                )
            else:
                continue
            stack.enter_context(temporary.attribute(module, "forward", forward))
        yield
