"""Changes to a user's model that are undone on the way out."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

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


def around(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route a module's calls through `wrapper(forward, *args, **kwargs)`. Its hooks still fire."""
    return attribute(module, "forward", partial(wrapper, module.forward))


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No dropout, and no activations kept for the sake of parameter gradients."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attribute(module, "training", False))
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    stack.callback(_thaw, module, name)
        model.requires_grad_(False)  # Only now, since modules can share a parameter.
        yield


def _thaw(module: nn.Module, name: str) -> None:
    """By name, since offloading puts a new object there on each call."""
    module.get_parameter(name).requires_grad_(True)
