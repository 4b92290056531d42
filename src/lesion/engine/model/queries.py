"""Find where each attention's queries are made, by following their gradient back to a projection."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.engine import temporary
from lesion.engine.packing.interface import Rule, call_flat, flat_attention
from lesion.engine.packing.prefix_tree import Batch


@dataclass(frozen=True, eq=False)
class Query:
    module: nn.Module
    columns: Tensor
    """[heads, width] the queries' places in the module's output, which may hold keys and values too."""

    def edited(self, output: Tensor, edit: Callable[[Tensor], Tensor]) -> Tensor:
        """The module's [1, tokens, all columns] output, with its [tokens, heads, width] queries edited."""
        columns = self.columns.to(output.device)
        return output.index_copy(2, columns.flatten(), edit(output[0][:, columns]).flatten(1)[None])


def find_queries(model: Any, batch: Batch, attentions: Sequence[nn.Module]) -> dict[nn.Module, Query]:
    """By attention module. One whose queries are not found is left out."""
    leaves: dict[nn.Module, dict[nn.Module, Tensor]] = {attention: {} for attention in attentions}
    found = {}

    def cut(attention: nn.Module, module: nn.Module, args: Any, output: Any) -> Any:
        if attention not in leaves or not isinstance(output, Tensor) or output.ndim != 3:
            return output
        leaves[attention][module] = output.detach().requires_grad_()
        return leaves[attention][module].clone()

    def attend(attention: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        own = leaves.pop(attention)
        weights = torch.rand(query.shape, generator=torch.Generator().manual_seed(0)).to(query) + 1
        slopes = torch.autograd.grad(query, list(own.values()), weights, allow_unused=True)
        used = [(module, slope) for module, slope in zip(own, slopes, strict=True) if slope is not None]
        columns = used[0][1][0].any(0).nonzero()[:, 0].cpu() if len(used) == 1 else torch.zeros(0)
        if len(columns) == query[0].numel():
            found[attention] = Query(used[0][0], columns.view(query.shape[1:]))
        return value.new_zeros(*query.shape[:2], value.shape[2])

    with ExitStack() as stack, temporary.frozen(model), flat_attention(model):
        for attention in attentions:
            for module in attention.children():
                if any(parameter.ndim > 1 for parameter in module.parameters()):
                    stack.enter_context(module.register_forward_hook(partial(cut, attention)))
        # A model whose queries have no gradient can still do everything else.
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError, ValueError):
            tokens, positions, reads = (x.clone() for x in (batch.tokens, batch.positions, batch.reads))
            call_flat(model, tokens, positions, reads, attend)
    return found
