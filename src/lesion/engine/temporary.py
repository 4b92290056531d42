"""Changes to a user's model that are undone on the way out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from torch import nn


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

    try:
        switch(False)
        yield
    finally:
        switch(True)
