"""Tell one network's weights from another's, wherever they are kept."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lesion.engine.jobs import job
from lesion.engine.jobs.digests import digest, raw
from lesion.errors import LesionError, quote


@dataclass(frozen=True)
class Hashes:
    weights: str
    """SHA-256 of the parameters, the same whether or not they are offloaded."""
    rest: str
    """Of the configuration and the buffers."""


def hashes(network: Any) -> Hashes:
    """A command computes them once. From Python, the weights can change between calls and leave no trace."""
    known, writes = job.current().hashes, [parameter._version for parameter in network.parameters()]
    if network not in known or known[network][0] != writes:
        hashed = hashlib.sha256()
        for _, values in named_weights(network):
            hashed.update(raw(values))
        buffers = [buffer for buffer in network.buffers() if not buffer.is_meta]
        known[network] = (
            writes,
            Hashes(hashed.hexdigest(), digest([network.config.to_json_string(), buffers])),
        )
    found: Hashes = known[network][1]
    return found


@torch.no_grad()
def check_weights(network: Any, name: str) -> None:
    """Refuse NaN or infinity in any weight. A trial pass would miss it in a rare token's embedding."""
    for own, values in named_weights(network):
        # A sum needs no memory, and is finite only if every term is.
        if not values.is_floating_point() or values.element_size() == 1 or values.sum().isfinite():
            continue
        if count := int((~values.isfinite()).sum()):
            what = "NaN" if values.isnan().any() else "infinity"
            overflow = what == "infinity" and values.dtype == torch.float16
            raise LesionError(
                f"The weights of {quote(name, 200)} are not all finite, first in {own}, which holds {what} "
                f"({count:,} of its {values.numel():,} values). "
                f"{'Use --dtype float32, or check' if overflow else 'Check'} the checkpoint."
            ) from None


def named_weights(network: Any) -> Iterator[tuple[str, Tensor]]:
    """As `named_parameters`, with offloaded ones fetched one at a time."""
    output = network.get_output_embeddings()
    tied = getattr(network.config, "tie_word_embeddings", False)
    for name, parameter in network.named_parameters():
        owner, _, own = name.rpartition(".")
        module = network.get_submodule(owner)
        if not parameter.is_meta:
            yield name, parameter
        # Offloading unties the unembedding, which would then count twice.
        elif store(module) is not None and not (tied and module is output and own == "weight"):
            yield name, fetch(module, own)


def fetch(module: nn.Module, name: str) -> Tensor:
    """One of a module's own parameters, from wherever accelerate has put it."""
    parameter = module.get_parameter(name)
    if not parameter.is_meta:
        return parameter.detach()
    values: Tensor = store(module)[name].to(parameter.dtype)
    return values


def store(module: nn.Module) -> Any:
    """The mapping that holds a module's own parameters if they are offloaded, or else None."""
    hook = getattr(module, "_hf_hook", None)
    hooks = getattr(hook, "hooks", [hook])
    return next((own.weights_map for own in hooks if getattr(own, "offload", False)), None)
