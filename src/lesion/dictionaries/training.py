"""Train a dictionary on stored activations, with Adam."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lesion.dictionaries.codes import Values
from lesion.dictionaries.dictionary import Activation, Dictionary
from lesion.dictionaries.invariance import REFIT_STEPS, Invariance
from lesion.engine.forward.kernels import linear
from lesion.errors import LesionError
from lesion.stats.seeds import stream

_TRAINED = ("encoder", "encoder_bias", "decoder", "bias")
_SAMPLE = 4096
# How fast the L1 penalty follows the number of active features.
_STEERING = 0.01


@dataclass(frozen=True)
class Recipe:
    features: int
    activation: Activation = "topk"
    k: int = 32
    """Features that fire on a token: exactly for topk, and on average for the others."""
    epochs: int = 4
    learning_rate: float = 0.2
    """Adam's peak step, as a share of the typical size of each weight."""
    tilt: float = 0.0
    """Above 0, badly reconstructed tokens count for more (TERM)."""
    batch: int = 512
    seed: int = 0
    invariance: float = 0.0
    """The weight of the penalty in `dictionaries.invariance`."""


class Trainer:
    """Learns to give [N, width] `targets` from [N, input width] `inputs`. Both may be mapped from disk."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Values,
        targets: Values,
        device: torch.device,
        start: Dictionary | None = None,
        invariance: Invariance | None = None,
    ) -> None:
        self._invariance = invariance
        self._recipe, self._inputs, self._targets, self._device = recipe, inputs, targets, device
        self._per_epoch = math.ceil(len(inputs) / recipe.batch)
        self.step, self.steps = 0, recipe.epochs * self._per_epoch
        self.history = torch.zeros(self.steps, 2)
        """Each batch's unexplained variance, and its features a token."""
        x, y = self._rows(
            stream(recipe.seed, "sample").permutation(len(inputs))[: max(_SAMPLE, recipe.features)]
        )
        self._variance = float(y.var(0).sum())
        if not self._variance > 0 or not x.var(0).sum() > 0:
            raise LesionError("The activations do not vary on this text, so there is nothing to learn.")
        # Around the mean input, the encoder's weights and biases do not pull against each other.
        start = _initial(recipe, x, y) if start is None else start.to(device).with_offset(x.mean(0))
        self._weights = {name: start.tensors[name].clone().requires_grad_() for name in _TRAINED}
        self._live = replace(start, **dict[str, Any](self._weights))
        self._lengths, self._penalty = start.decoder.norm(dim=1, keepdim=True), torch.tensor(0.05)
        encoder, decoder = (float(matrix.square().mean().sqrt()) for matrix in (start.encoder, start.decoder))
        sizes = encoder, encoder * float(x.var(0).sum().sqrt()), decoder, (self._variance / y.shape[1]) ** 0.5
        self._peaks = [recipe.learning_rate * size for size in sizes]
        groups = [{"params": [weight]} for weight in self._weights.values()]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        self._order = -1, np.zeros(0, np.int64)

    @property
    def dictionary(self) -> Dictionary:
        return self._live.to(self._device)

    def advance(self) -> None:
        """One step. Its batch depends on the seed and its number alone."""
        epoch, place = divmod(self.step, self._per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, stream(self._recipe.seed, "epoch", epoch).permutation(len(self._inputs))
        rows = self._order[1][place :: self._per_epoch]
        # Features move too fast at first for a fit to keep up, and a stale one kills them.
        since = self.step - self.steps // 5
        invariance = self._invariance if since >= 0 else None
        if invariance and since % REFIT_STEPS == 0:
            invariance.refit(self._live, self._recipe.seed, self.step)
        with torch.enable_grad():
            self._loss(rows, invariance).backward()
        # A short rise, a plateau, and a fall to zero over the second half.
        share = min((self.step + 1) / (0.05 * self.steps), 1, 2 * (1 - self.step / self.steps))
        for group, peak in zip(self._optimiser.param_groups, self._peaks, strict=True):
            group["lr"] = share * peak
        self._optimiser.step()
        self._optimiser.zero_grad()
        with torch.no_grad():
            decoder = self._weights["decoder"]
            decoder *= self._lengths / decoder.norm(dim=1, keepdim=True).clamp(min=1e-12)
        self.step += 1

    def _encode(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """[B, features] codes, or for topk [B, k] codes and their features."""
        live = self._live
        if live.activation != "topk":
            return live.encode(inputs), None
        assert live.offset is not None
        largest: Any = _Largest.apply
        before, chosen = largest(live.encoder, live.encoder_bias, inputs - live.offset, live.k)
        return before.relu(), chosen

    def _loss(self, rows: "np.ndarray[Any, Any]", invariance: Invariance | None) -> Tensor:
        inputs, targets = self._rows(rows)
        live, sparsity, (codes, chosen) = self._live, inputs.new_zeros(()), self._encode(inputs)
        errors = (_times(codes, chosen, live.decoder) + live.bias - targets).square().sum(1) / self._variance
        active = float((codes != 0).sum()) / len(codes)
        self.history[self.step] = torch.tensor([float(errors.detach().mean()), active])
        if not self.history[self.step].isfinite().all():
            raise LesionError(f"Training diverged at step {self.step:,}. Lower --learning-rate.")
        if not live.k:
            self._penalty *= math.exp(_STEERING * float(np.clip(active / self._recipe.k - 1, -1, 1)))
            sparsity = float(self._penalty) * (codes @ self._lengths).mean() / self._variance**0.5
        tilt = self._recipe.tilt
        loss: Tensor = ((tilt * errors).logsumexp(0) / tilt if tilt else errors.mean()) + sparsity
        if invariance:
            controls, outputs = invariance.rows(rows)
            carried, (later, places) = _times(codes, chosen, invariance.transition), self._encode(outputs)
            later = later if places is None else torch.zeros_like(carried).scatter(1, places, later)
            loss = loss + self._recipe.invariance * invariance.loss(carried, controls, later)
        return loss

    def _rows(self, rows: "np.ndarray[Any, Any]") -> tuple[Tensor, Tensor]:
        inputs = torch.from_numpy(self._inputs[rows]).to(self._device)
        same = self._targets is self._inputs
        return inputs, inputs if same else torch.from_numpy(self._targets[rows]).to(self._device)

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs to go on exactly. At least one step must have been taken."""
        state = {"step": torch.tensor(self.step), "history": self.history, "penalty": self._penalty}
        if self._invariance:
            state["invariance"] = self._invariance.coefficients
        for name, weight in self._weights.items():
            state[name] = weight
            state |= {f"{name}/{key}": moment for key, moment in self._optimiser.state[weight].items()}
        return {name: tensor.detach().cpu() for name, tensor in state.items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        self.step = int(state["step"])
        self.history = state["history"].clone()
        self._penalty = state["penalty"].clone()
        if self._invariance:
            self._invariance.coefficients.copy_(state["invariance"])
        for name, weight in self._weights.items():
            weight.copy_(state[name])
            keys = ("step", "exp_avg", "exp_avg_sq")
            self._optimiser.state[weight] = {
                key: state[f"{name}/{key}"].to(self._device, copy=True) for key in keys
            }


def _times(codes: Tensor, chosen: Tensor | None, matrix: Tensor) -> Tensor:
    if chosen is None:
        return codes @ matrix
    return functional.embedding_bag(chosen, matrix, mode="sum", per_sample_weights=codes)


def _initial(recipe: Recipe, inputs: Tensor, targets: Tensor) -> Dictionary:
    """Each feature starts near one token's input and target, so that few are dead from the start."""
    rng, (mean, bias) = stream(recipe.seed, "initial features"), (inputs.mean(0), targets.mean(0))
    rows = torch.arange(recipe.features) % len(inputs)
    noise = torch.from_numpy(rng.standard_normal((recipe.features, inputs.shape[1]), np.float32)).to(inputs)
    noise = functional.normalize(noise)
    encoder = functional.normalize(functional.normalize(inputs[rows] - mean) + noise)
    decoder = functional.normalize(functional.normalize(targets[rows] - bias) + noise)
    inputs, targets = inputs[:512], targets[:512]
    before = linear(inputs - mean, encoder)
    levels = before.flatten().kthvalue(max(1, before.numel() - recipe.k * len(before))).values
    k, encoder_bias = (recipe.k, 0 * levels) if recipe.activation == "topk" else (0, -levels)
    initial = Dictionary(
        encoder, encoder_bias.repeat(recipe.features), decoder, bias, recipe.activation, k, mean
    )
    written = initial.encode(inputs) @ decoder
    scale = 0.5 * (targets - bias).norm() / written.norm().clamp(min=1e-12)
    return replace(initial, encoder=encoder * scale, encoder_bias=initial.encoder_bias * scale)


class _Largest(torch.autograd.Function):
    """The k largest outputs of a linear map, and their places. Only those send gradients back."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, inputs: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, chosen = linear(inputs, weight, bias).topk(k, sorted=False)
        ctx.save_for_backward(inputs, chosen)
        ctx.features = len(weight)
        ctx.mark_non_differentiable(chosen)
        return values, chosen

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs, chosen = ctx.saved_tensors
        features, order = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(features, torch.arange(ctx.features, device=features.device))
        weights, tokens = gradient.flatten()[order], order // chosen.shape[1]
        summed, counted = (
            functional.embedding_bag(tokens, rows, starts, mode="sum", per_sample_weights=weights)
            for rows in (inputs, torch.ones_like(inputs[:, :1]))
        )
        return summed, counted[:, 0], None, None
