"""Tell one network's weights from another's, wherever they are kept."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lesion.engine import job
from lesion.engine.digests import digest, raw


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
