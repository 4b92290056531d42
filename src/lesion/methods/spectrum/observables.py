"""The dictionary of observables Ψ, which lifts a token's residual stream to a short vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.engine.forward.kernels import linear

Array = NDArray[np.floating]
Map = Callable[[Tensor], Tensor]


def on_device(array: Array, device: torch.device) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device=device)


def affine(centre: Array, matrix: Array, device: torch.device) -> Map:
    """values → (values − centre) @ matrix, in float32."""
    shift, weight = on_device(centre, device), on_device(matrix.T, device)
    return lambda values: linear(values.float() - shift, weight)


class Codes(Protocol):
    """Some of an SAE's features."""

    def on(self, device: torch.device) -> Map: ...

    def arrays(self) -> dict[str, NDArray[Any]]: ...


@dataclass(frozen=True, eq=False)
class Observables:
    """Ψ(x) = (φ(x) − mean) @ whitening, where φ is `(x − centre) @ directions`, or else the codes.

    The last coordinates of φ, one for each phase, go through a cosine.
    """

    centre: Array
    """[width]."""
    directions: Array
    """[width, k]."""
    phases: Array
    mean: Array
    """[k]."""
    whitening: Array
    """[k, size]."""
    codes: Codes | None = None

    @property
    def size(self) -> int:
        return int(self.whitening.shape[1])

    def on(self, device: torch.device) -> Map:
        """[tokens, width] → [tokens, size] float32."""
        project, whiten = (
            affine(self.centre, self.directions, device),
            affine(self.mean, self.whitening, device),
        )
        project = project if self.codes is None else self.codes.on(device)
        phases, plain = on_device(self.phases, device), len(self.mean) - len(self.phases)

        def lift(values: Tensor) -> Tensor:
            raw = project(values)
            return whiten(torch.cat([raw[:, :plain], (raw[:, plain:] + phases).cos()], dim=1))

        return lift

    def __call__(self, values: Array) -> NDArray[np.float64]:
        cpu = torch.device("cpu")
        return self.on(cpu)(on_device(values, cpu)).double().numpy()
