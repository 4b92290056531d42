"""Muon (Jordan et al. 2024) in float32. torch's version works in bfloat16, which most CPUs emulate slowly."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        """Matrices are [inputs, outputs], as GPT-2 stores them."""
        super().__init__(sorted(matrices, key=Tensor.size), {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for (inputs, outputs), alike in groupby(group["params"], Tensor.size):
            matrices, updates = list(alike), []
            for matrix in matrices:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                updates.append(matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM))
            rate = group["lr"] * max(1, outputs / inputs) ** 0.5
            for matrix, update in zip(matrices, orthogonalised(torch.stack(updates)), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[count, rows, columns] with every singular value brought near 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
