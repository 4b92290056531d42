"""Changes to a user's model that are undone on the way out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

from torch import nn

_REPACKS = "support_avx512bf16_for_cpu"
STATES = ("recurrent_states", "conv1d_state")
"""Where RecurrentGemma's modules keep what its last pass left."""


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute, then restore it or remove it again."""
    attributes = vars(owner)
    had, before = name in attributes, attributes.get(name)
    try:
        attributes[name] = value
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            attributes.pop(name, None)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No dropout, and no activations kept for the sake of parameter gradients."""
    modules = list(model.modules())
    training = [module for module in modules if module.training]
    # By name, since offloading puts a new object there on each call.
    trainable = [
        (module._parameters, name)
        for module in modules
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.requires_grad
    ]

    def switch(on: bool) -> None:
        for module in training:
            module.training = on
        for parameters, name in trainable:
            cast(nn.Parameter, parameters[name]).requires_grad_(on)

    with ExitStack() as stack:
        # On some CPUs, bitsandbytes would repack its weights for good, in a form that has no gradient.
        for module in (own for own in modules if vars(own).get(_REPACKS)):
            stack.enter_context(attribute(module, _REPACKS, False))
        for module, name in ((own, name) for own in modules for name in STATES if name in vars(own)):
            stack.enter_context(attribute(module, name, None))
        stack.callback(switch, True)
        switch(False)
        yield
