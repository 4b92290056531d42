"""Edit a mixture of experts. An expert's activation is its routing weight, or zero where it is not chosen."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""([A, width] inputs, [A, k] chosen experts, their [A, k] weights) → [A, width] the weighted sum."""


def mixture(
    experts: Experts,
    count: int,
    edit: Callable[[Tensor], Tensor],
    inputs: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """The output once `edit` has acted on the [A, count] weights. The others are not scaled up."""
    before = weights.new_zeros(len(weights), count).scatter(1, chosen, weights)
    if (after := edit(before)) is before:
        return experts(inputs, chosen, weights)
    output, others = experts(inputs, chosen, after.gather(1, chosen)), after.scatter(1, chosen, 0)
    # An edit can wake an expert that was not chosen, and a gradient asks what each would add.
    idle = torch.zeros_like(others).scatter_(1, chosen, 1) if after.requires_grad else (others == 0).int()
    if woken := int((idle == 0).sum(1).max()):
        for group in idle.argsort(dim=1, stable=True)[:, :woken].split(chosen.shape[1], 1):
            # The graph keeps none of these, or it would grow by the ratio of all experts to the chosen.
            output = output + checkpoint(
                experts, inputs, group.contiguous(), others.gather(1, group), use_reentrant=False
            )
    return output
