"""Faster kernels for the same arithmetic, swapped in while the engine runs."""

import math
import platform
from collections import Counter
from collections.abc import Callable, Iterator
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
# Packing takes about as long as it saves on this many tokens.
_PACKED_TOKENS = 1024
# Below this many weights a product costs less than setting oneDNN up for it.
_MIN_WEIGHTS = 2**16
# With AVX-512, oneDNN is as fast as torch's product on Intel processors, and up to twice as fast on AMD's.
# Without, it is faster only on few rows, and its GELU is slower.
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 128
# These feed `c_fc` straight into `act`, and use its output for nothing else.
_PLAIN_MLPS = {
    "transformers.models.gpt2.modeling_gpt2.GPT2MLP",
    "transformers.models.gpt_neo.modeling_gpt_neo.GPTNeoMLP",
}


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`functional.linear` by oneDNN, in full float32. A GELU acts on each tile in the cache, almost free."""
    after, variant = ("gelu", "tanh") if gelu else ("none", "")
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, after, [], variant))


def _gelu(values: Tensor) -> Tensor:
    return functional.gelu(values, approximate="tanh")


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
        packed, small = onednn_pack(weight), weight / 50 - 0.1
        fused = onednn_linear(small, packed, gelu=True).allclose(_gelu(small @ weight.T), atol=1e-6)
        return fused and onednn_linear(weight, packed).equal(weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False


def _product(inputs: Tensor, weight: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """By the faster library. The choice is not timed, so a run always rounds alike."""
    if _AVX512 or inputs.shape[:-1].numel() <= _FEW_ROWS:
        return onednn_linear(inputs, packed, bias)
    return functional.linear(inputs, weight, bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for [N, in] float32 inputs, by oneDNN where that is possible and worth it."""
    tracked = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (inputs, weight, bias)
    )
    if tracked or not inputs.is_cpu or not len(inputs) or weight.numel() < _MIN_WEIGHTS or not onednn_works():
        return functional.linear(inputs, weight, bias)
    return _product(inputs, weight, weight, bias)


class _FrozenLinear(torch.autograd.Function):
    """A linear map with a gradient for its input alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(inputs, weight, packed, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _product(gradient, ctx.weight.T, ctx.weight.T, None), None, None, None


def _linear(weight: Tensor, packed: Tensor, bias: Tensor | None, gelu: bool, inputs: Tensor) -> Tensor:
    if gelu and _AVX512 and not inputs.requires_grad:
        return onednn_linear(inputs, packed, bias, gelu=True)
    product: Callable[..., Tensor] = _FrozenLinear.apply if inputs.requires_grad else _product
    output = product(inputs, weight, packed, bias)
    return _gelu(output) if gelu else output


def _gelu_after(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """By a linear layer, the GELU that takes its output, where no hook could see the values between them."""
    pairs = {}
    for mlp in model.modules():
        if f"{type(mlp).__module__}.{type(mlp).__name__}" in _PLAIN_MLPS:
            up, gelu = mlp.get_submodule("c_fc"), mlp.get_submodule("act")
            watched = up._forward_hooks or gelu._forward_pre_hooks or gelu._forward_hooks
            replaced = "forward" in vars(mlp) or "forward" in vars(gelu)
            if type(gelu) is NewGELUActivation and not watched and not replaced:
                pairs[up] = gelu
    # A GELU that several layers share must go on working for all of them.
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return {up: gelu for up, gelu in pairs.items() if uses[up] == uses[gelu] == 1}


def _plain_matrix(module: nn.Module) -> Tensor | None:
    """The [out, in] weight of an ordinary float32 layer on the CPU. Subclasses may be quantised."""
    weight = getattr(module, "weight", None)
    if type(module) not in (nn.Linear, Conv1D) or type(weight) is not nn.Parameter:
        return None
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.numel() < _MIN_WEIGHTS:
        return None
    return weight.detach().T if isinstance(module, Conv1D) else weight.detach()


@contextmanager
def without_hub_kernels(model: Any) -> Iterator[None]:
    """On a GPU, transformers swaps in kernels for inference, some of which pass no gradient on."""
    with ExitStack() as stack:
        if getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels"):
            stack.callback(model.set_use_kernels, True, mode=model.kernels_mode)
            model.reset_kernels()
        yield


@contextmanager
def fast_kernels(model: nn.Module, tokens: float = math.inf) -> Iterator[None]:
    """Fuse GPT-2's GELU, and send float32 products on a CPU to oneDNN where it is faster."""
    room, gelu_after = _PACKED_BYTES * (tokens >= _PACKED_TOKENS), _gelu_after(model)
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for module in model.modules():
        if "forward" in vars(module):  # The user's, or accelerate's for offloading.
            continue
        if type(module) is NewGELUActivation:
            forwards.setdefault(module, _gelu)
        elif (weight := _plain_matrix(module)) is not None and onednn_works():
            room -= weight.nbytes
            packed, bias = onednn_pack(weight) if room >= 0 else weight, cast(Tensor | None, module.bias)
            forwards[module] = partial(_linear, weight, packed, bias, module in gelu_after)
            if module in gelu_after:
                forwards[gelu_after[module]] = lambda values: values
    with ExitStack() as stack:
        # cuDNN's attention makes a new plan for each new shape, and batches seldom repeat one.
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        for module, forward in forwards.items():
            stack.enter_context(temporary.attribute(module, "forward", forward))
        yield
