"""A penalty on codes that the next layer does not move linearly (Dhor and Chen, arXiv 2608.10172).

It is ‖z' − Az − Bu − c‖² over the variance of z'. Here z is the code of the layer's input, z' that of its
output, and u the attention's write. The ridge fit of A, B and c and the division by the variance are ours.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.dictionaries.codes import Values
from lesion.dictionaries.dictionary import Dictionary
from lesion.engine.forward.kernels import linear
from lesion.stats.seeds import stream

# A is features × features.
MOST_FEATURES = 16_384
# A batch has fewer tokens than there are features, so the fit draws more of them, now and then.
REFIT_STEPS = 50
_TOKENS_A_REGRESSOR, _ROWS = 4, 2048
_RIDGE = 0.02


class Invariance:
    def __init__(self, inputs: Values, steps: Values, features: int, device: torch.device) -> None:
        """`steps` is [N, 2 × width]: for each row of `inputs`, u and the layer's output side by side."""
        self._inputs, self._steps, self._features, self._device = inputs, steps, features, device
        self.coefficients = torch.zeros(features + inputs.shape[1] + 1, features, device=device)
        """Aᵀ, Bᵀ and c, stacked."""

    @property
    def transition(self) -> Tensor:
        return self.coefficients[: self._features]

    def rows(self, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """[rows, width + 1] u and a constant, and the [rows, width] outputs."""
        writes, outputs = torch.from_numpy(self._steps[rows]).to(self._device).chunk(2, dim=1)
        return torch.cat([writes, torch.ones_like(writes[:, :1])], dim=1), outputs

    def loss(self, carried: Tensor, controls: Tensor, later: Tensor) -> Tensor:
        """`carried` is [B, features] Az, and `later` is z'. Gradients reach both."""
        errors = later - carried - linear(controls, self.coefficients[self._features :].T)
        # With a gradient through the variance, training would inflate a few predictable codes.
        spread = (later.detach() - later.detach().mean(0)).square().sum()
        return errors.square().sum() / spread.clamp(min=1e-12)

    @torch.no_grad()
    def refit(self, dictionary: Dictionary, seed: int, step: int) -> None:
        size, features = len(self.coefficients), self._features
        chosen = stream(seed, "invariance", step).permutation(len(self._inputs))[
            : max(_ROWS, _TOKENS_A_REGRESSOR * size)
        ]
        sums = self.coefficients.new_zeros(size, size + features)
        for start in range(0, len(chosen), _ROWS):
            rows = np.sort(chosen[start : start + _ROWS])
            controls, outputs = self.rows(rows)
            codes = dictionary.encode(torch.from_numpy(self._inputs[rows]).to(self._device))
            every = torch.cat([codes, controls, dictionary.encode(outputs)], dim=1)
            sums[:features].addmm_(codes.to_sparse().T, every)
            sums[features:] += linear(controls.T, every.T)
        # Centred, so that the constant is not shrunk.
        means = sums[-1] / len(chosen)
        moments = sums[:-1].addr_(sums[:-1, size - 1].clone(), means, alpha=-1)
        gram, cross = moments[:, : size - 1], moments[:, size:]
        # Features that never fire, and writes that never vary, need some ridge too.
        gram.diagonal().add_(1e-4 * len(chosen) * means[: size - 1].square() + 1e-12)
        for variances in gram.diagonal().split([features, size - 1 - features]):
            variances += _RIDGE * (variances + variances.mean())
        self.coefficients[:-1] = torch.linalg.solve(gram, cross)
        self.coefficients[-1] = means[size:] - means[: size - 1] @ self.coefficients[:-1]
