"""Hash, check and fetch a network's weights, also where they are offloaded."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lesion.engine import temporary
from lesion.engine.devices import placing_hooks
from lesion.engine.jobs import job
from lesion.engine.jobs.digests import digest, raw
from lesion.errors import LesionError, quote

_WORDS, _SCRAMBLER = 2**23, 0x5851F42D4C957F2D
_hashed = WeakKeyDictionary[Any, tuple[object, str]]()


def hashes(network: Any) -> tuple[str, str]:
    """SHA-256 of the parameters, whether or not they are offloaded, and of the configuration and buffers.

    A job computes them once. Between jobs, the weights can change unnoticed.
    """
    known, writes = job.current().hashes, [parameter._version for parameter in network.parameters()]
    if network not in known or known[network][0] != writes:
        buffers = [buffer for buffer in network.buffers() if not buffer.is_meta]
        rest = digest([network.config.to_json_string(), buffers])
        known[network] = writes, (_hash_of_weights(network), rest)
    return known[network][1]


def _hash_of_weights(network: Any) -> str:
    """Copying and hashing takes a second a gigabyte, so an accelerator first checks if anything changed."""
    on_device = not any(weight.is_cpu or weight.is_meta for weight in network.parameters())
    checksums = [_checksum(weight) for weight in network.parameters()] if on_device else None
    if checksums is None or network not in _hashed or _hashed[network][0] != checksums:
        hashed = hashlib.sha256()
        for _, values in named_weights(network):
            hashed.update(raw(values))
        _hashed[network] = checksums, hashed.hexdigest()
    return _hashed[network][1]


def _checksum(weight: Tensor) -> list[int]:
    """Sums of its bits, each word times a factor of its own, so that even a permutation changes them."""
    bits = weight.detach().contiguous().flatten().view(torch.uint8)
    parts = (bits if len(bits) % 4 else bits.view(torch.int32)).split(_WORDS)
    factors = torch.arange(1, 2 * len(parts[0]), 2, device=bits.device) * _SCRAMBLER
    factors ^= factors >> 29 << 1
    return torch.stack([(part * factors[: len(part)]).sum() for part in parts]).tolist()


@torch.no_grad()
def check_weights(network: Any, name: str) -> None:
    """Refuse NaN or infinity in any weight. A test pass would miss it in a rare token's embedding."""
    for weight, values in named_weights(network):
        # A sum needs no memory, and is finite only if every term is.
        if not values.is_floating_point() or values.element_size() == 1 or values.sum().isfinite():
            continue
        if count := int((~values.isfinite()).sum()):
            what = "NaN" if values.isnan().any() else "infinity"
            overflow = what == "infinity" and values.dtype == torch.float16
            raise LesionError(
                f"The weights of {quote(name, 200)} are not all finite, first in {weight}, which holds "
                f"{what} ({count:,} of its {values.numel():,} values). "
                f"{'Use --dtype float32, or check' if overflow else 'Check'} the checkpoint."
            ) from None


def named_weights(network: Any) -> Iterator[tuple[str, Tensor]]:
    """As `named_parameters`, with offloaded ones fetched one at a time."""
    output = network.get_output_embeddings()
    tied = getattr(network.config, "tie_word_embeddings", False)
    for name, parameter in network.named_parameters():
        owner, _, attribute = name.rpartition(".")
        module = network.get_submodule(owner)
        if not parameter.is_meta:
            yield name, parameter
        # Offloading unties the unembedding, which would then count twice.
        elif store(module) is not None and not (tied and module is output and attribute == "weight"):
            yield name, fetch(module, attribute)


def fetch(module: nn.Module, name: str) -> Tensor:
    """One of a module's own parameters, from wherever accelerate has put it."""
    parameter = module.get_parameter(name)
    if not parameter.is_meta:
        return parameter.detach()
    values: Tensor = store(module)[name].to(parameter.dtype)
    return values


def store(module: nn.Module) -> Any:
    """The mapping that holds a module's own parameters if they are offloaded, or else None."""
    return next((hook.weights_map for hook in placing_hooks(module) if hook.offload), None)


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
    for name, weight in module.named_parameters(recurse=False):
        plain = type(weight) is nn.Parameter and weight.is_contiguous() and weight.dtype == saved.dtype
        if plain and (weight.data_ptr(), weight.numel()) == (saved.data_ptr(), saved.numel()):
            device, layout = saved.device, (saved.shape, saved.stride())  # Holding `saved` would keep it.
            return lambda: fetch(module, name).to(device).contiguous().as_strided(*layout)
    return saved.detach().detach
