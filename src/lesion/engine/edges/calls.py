"""Call a model's attention from outside its forward pass."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.engine import temporary
from lesion.engine.model.model import Model
from lesion.engine.packing.interface import Rule, call_flat, handling

Rotated = tuple[Tensor, Tensor, Tensor, Rule]
"""[A, heads, width] queries and [A, KV heads, width] keys and values, as attention takes them."""


class _ReachedError(Exception):
    """Its arguments are what was wanted of the call."""


def _reach(*args: Any, **kwargs: Any) -> Any:
    raise _ReachedError(args, kwargs)


def _arguments(call: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those with which `call` reaches `_reach`."""
    try:
        call()
    except _ReachedError as reached:
        return reached.args[0], reached.args[1]
    raise AssertionError("the module was never called")


class Calls:
    """Holds what the model passes to each attention for a flat row of A tokens, such as rotary tables."""

    def __init__(self, model: Model, tokens: Tensor, positions: Tensor) -> None:
        self._model, self._positions = model, positions
        self._arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.embeddings = torch.empty(0)
        """[A, width] the first block's input."""
        with ExitStack() as stack, suppress(_ReachedError):
            for index, layer in enumerate(model.anatomy.layers):
                record = partial(self._record, index, layer.block.forward)
                stack.enter_context(temporary.attribute(layer.block, "forward", record))
                stack.enter_context(temporary.attribute(layer.attention, "forward", _reach))
            call_flat(model.hf_model, tokens, positions, positions[:0], _reach)

    def _record(
        self, layer: int, forward: Callable[..., Any], stream: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        self.embeddings = self.embeddings if layer else stream[0]
        self._arguments.append(_arguments(partial(forward, stream, *args, **kwargs)))
        if layer == self._model.n_layers - 1:
            raise _ReachedError
        return (stream, None) if self._model.anatomy.layers[layer].returns_tuple else stream

    def rotated(self, layer: int, outputs: Mapping[nn.Module, Tensor]) -> Rotated:
        """What the attention makes of these [A, columns] outputs of its projections."""
        (args, kwargs), attention = self._arguments[layer], self._model.anatomy.layers[layer].attention
        assert attention
        with ExitStack() as stack, handling(_reach, self._positions):
            for module, output in outputs.items():  # Each goes where its input is, as in a split model.
                stack.enter_context(temporary.attribute(module, "forward", output[None].to))
            _, query, key, value, rule = _arguments(partial(attention, *args, **kwargs))[0]
        return query, key, value, rule
