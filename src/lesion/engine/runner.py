"""The fast forward pass: the model's own modules on a flat block, resumed from any layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lesion.engine import temporary
from lesion.engine.attention import call_flat, flat_attention
from lesion.engine.kernels import fast_kernels
from lesion.engine.layout import Block
from lesion.engine.model import Model

Forward = Callable[..., Any]
Rewrite = Callable[[int, Tensor], Tensor]
"""(layer, [N, heads, head width] outputs) → the outputs to use. It must not change its argument."""


def unchanged(layer: int, heads: Tensor) -> Tensor:
    return heads


@dataclass
class Trace:
    """What a pass keeps so that another can resume from it. Both are taken before the layer's edits."""

    residuals: dict[int, Tensor] = field(default_factory=dict)
    """Layer → [1, N, width], the block's input."""
    heads: dict[int, Tensor] = field(default_factory=dict)
    """Layer → [N, heads, head width]."""


@dataclass
class _Pass:
    rewrite: Rewrite
    trace: Trace
    start: int
    needed: Tensor
    direct: bool


class Runner:
    """Runs passes on a model whose modules `running` has rerouted."""

    _pass: _Pass

    def __init__(self, model: Model, memory: int) -> None:
        self.model = model
        self.memory = memory
        """Bytes that the activations of one block of prompts may take."""

    def forward(
        self,
        block: Block,
        rewrite: Rewrite = unchanged,
        *,
        trace: Trace | None = None,
        start: int = -1,
        direct: bool = False,
    ) -> Tensor:
        """The [R, vocabulary] float32 logits at `block.reads`.

        The pass writes into `trace`. With `start`, it takes that layer's input and head outputs from
        the trace and computes only what follows. With `direct`, gradients skip every attention and MLP.
        """
        self._pass = _Pass(rewrite, trace or Trace(), start, block.reads.unique(), direct)
        try:
            return call_flat(self.model.hf_model, block)
        finally:
            del self._pass

    def _block(self, layer: int, forward: Forward, residual: Tensor, *args: Any, **kwargs: Any) -> Any:
        state = self._pass
        if layer < state.start:
            return residual
        if layer > state.start:
            state.trace.residuals[layer] = residual
        return forward(state.trace.residuals[layer], *args, **kwargs)

    def _attention(self, layer: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if layer != self._pass.start:
            return forward(*args, **kwargs)
        return self.model.anatomy.layers[layer].projection(
            self._pass.trace.heads[layer].flatten(1)[None]
        ), None

    def _projection(self, layer: int, forward: Forward, inputs: Tensor) -> Tensor:
        state = self._pass
        if layer > state.start:
            heads = inputs[0].unflatten(1, (self.model.n_heads, -1))
            state.trace.heads[layer] = heads.detach() if state.direct else heads
        heads = state.rewrite(layer, state.trace.heads[layer])
        return self._where_needed(layer, forward, heads.flatten(1)[None])

    def _mlp(self, layer: int, forward: Forward, inputs: Tensor) -> Tensor:
        return self._where_needed(layer, forward, inputs.detach() if self._pass.direct else inputs)

    def _where_needed(self, layer: int, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """After the last attention no token affects another, so only those that are read need work."""
        if layer < self.model.n_layers - 1:
            return forward(inputs)
        needed = self._pass.needed
        output = forward(inputs.index_select(1, needed))
        return output.new_zeros(1, inputs.shape[1], output.shape[2]).index_copy_(1, needed, output)


@contextmanager
def running(model: Model, memory: int | None = None) -> Iterator[Runner]:
    """Prepare a model for fast passes, and leave it as it was, also after an exception."""
    runner = Runner(model, memory or _default_memory(model.device))
    with ExitStack() as stack:
        # Tensors made in a caller's inference mode could not take part in the gradient screen.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(temporary.frozen(model.hf_model))
        stack.enter_context(flat_attention(model.hf_model))
        stack.enter_context(fast_kernels(model.hf_model))
        for index, layer in enumerate(model.anatomy.layers):
            stack.enter_context(temporary.around(layer.block, partial(runner._block, index)))
            stack.enter_context(temporary.around(layer.attention, partial(runner._attention, index)))
            stack.enter_context(temporary.around(layer.projection, partial(runner._projection, index)))
            stack.enter_context(temporary.around(layer.mlp, partial(runner._mlp, index)))
        yield runner


def _default_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 3
    return 640 * 2**20
