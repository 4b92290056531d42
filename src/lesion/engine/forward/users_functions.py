"""Call a user's edit or metric on the model's device, although it may hold tensors that are on the CPU.

All that lesion returns is on the CPU, so a function that adds a captured activation would otherwise work
there and fail on a GPU.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")


def call_on_device(function: Callable[..., T], *tensors: Tensor) -> T:
    if tensors[0].is_cpu:
        return function(*tensors)
    with _Mixing():
        return function(*tensors)


class _Mixing(TorchFunctionMode):
    """Repeats a refused operation with all its tensors on one device."""

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            # What is written to cannot move, and `x += y` arrives here as `add_`.
            in_place = func.__name__ == "__setitem__" or func.__name__.rstrip("_") + "_" == func.__name__
            written = kwargs.get("out", args[0] if in_place else None)
            devices = [
                leaf.device for leaf in tree_leaves((written, args, kwargs)) if isinstance(leaf, Tensor)
            ]
            if len(set(devices)) < 2:
                raise
        device = devices[0] if written is not None else next(own for own in devices if own.type != "cpu")
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return func(*args, **kwargs)
