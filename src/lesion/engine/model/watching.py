"""Record what goes into and comes out of a model's modules in a tiny pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lesion.engine.model.anatomy import SHARED, first, with_first


def _kept(values: Tensor) -> Tensor:
    """A copy, since some models work in place, with the batch's axis, which some drop around their MLPs."""
    return (values[None] if values.ndim == 2 else values).to("cpu", copy=True)


@dataclass
class Seen:
    """What went into and came out of each module, in the order that they finished."""

    inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    outputs: dict[nn.Module, Any] = field(default_factory=dict)
    batched: set[nn.Module] = field(default_factory=set)
    """Those whose input had the batch's axis."""
    others: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """The tensors that followed the input."""
    heads: dict[nn.Module, Tensor] = field(default_factory=dict)
    keys: dict[nn.Module, Tensor] = field(default_factory=dict)
    shares_keys: bool = False

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.shares_keys |= bool(kwargs.get(SHARED))
        if isinstance(given := args[0] if args else kwargs.get("hidden_states"), Tensor):
            self.inputs[module] = _kept(given)
            self.others[module] = [more for more in args[1:] if isinstance(more, Tensor)]
            self.batched |= {module} if given.ndim == 3 else set()

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(first(output), Tensor):
            self.outputs[module] = with_first(output, _kept(first(output)))

    def output(self, module: nn.Module) -> Tensor:
        hidden: Tensor = first(self.outputs[module])
        return hidden

    def readers(self, value: Tensor, among: Iterable[nn.Module]) -> list[nn.Module]:
        """Those modules that were called on this value."""
        chosen = set(among)
        return [m for m in self.outputs if m in chosen and m in self.inputs and self.inputs[m].equal(value)]


def has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())
