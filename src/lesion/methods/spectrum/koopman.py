"""One layer of a spectrum: its matrices, its modes, edits of them, and a reduced model."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lesion.data.prompts.sources import PromptsLike
from lesion.data.tokens.examples import Scorer
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import check_finite, read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.methods.interventions.edit import Edit
from lesion.methods.spectrum import shifts
from lesion.methods.spectrum.observables import on_device
from lesion.methods.spectrum.system import System
from lesion.results.result import Result
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman import modes as algebra
from lesion.stats.koopman.reduction import balance
from lesion.units import Kind, Place, Target, join, parse_place, spell_place

Modes = int | Iterable[int]


@dataclass(frozen=True, eq=False)
class Reduced:
    """What `Koopman.reduce` gives: `z' = A z + B u` and `x ≈ C z`, for departures from the means."""

    A: Floats = field(repr=False)
    B: Floats = field(repr=False)
    C: Floats = field(repr=False)
    n_unstable: int
    """The first this many coordinates are the modes that do not decay, kept exactly."""
    hankel_values: Floats = field(repr=False)
    """Those of the other modes, weighted by the writes' covariance, falling."""
    bound: float
    """The certificate: the output's largest root-mean-square error for each unit of whitened write."""
    unweighted_bound: float
    """What truncation to the same order would certify if it knew only the writes' largest variance."""


class Koopman:
    """`Ψ(x') ≈ A Ψ(x) + B u + offset` and `x ≈ C Ψ(x) + mean`, at one layer of a `fit_spectrum` result.

    x is the layer's `resid_pre`, u its `attn_out` and x' its `resid_post`. Under the residual control, u
    stands for `u − K Ψ(x)`. Ψ has zero mean and unit covariance on the fitted text.

    Modes are numbered as in the table `eigenvalues`. A set of modes always takes in their conjugates, and
    any whose eigenvalues are equal to theirs but for rounding.

    Attributes:
        layer: Its number.
        A, B, C, K: [size, size], [size, width], [width, size] and [width, size] NumPy arrays.
        offset, mean: [size] and [width].
        eigenvalues: [size] complex, from the largest modulus.
        modes: [width, size] complex. Column k is `C v_k`, for the unit eigenvector v_k.
        components: [width, at most size] the principal components of x.
    """

    def __init__(self, result: Result, layer: int | None = None) -> None:
        """`layer` may be left out if the result has only one."""
        if not isinstance(result, Result) or result.kind != "spectrum":
            raise LesionError(f"Koopman takes a result of lesion.fit_spectrum, not {quote(result)}.")
        fitted = result.summary["layers"]
        layer = fitted[0] if layer is None and len(fitted) == 1 else layer
        if not isinstance(layer, Integral) or layer not in fitted:
            raise LesionError(f"The layer is {quote(layer)}. Name one that was fitted: {join(fitted)}.")
        self.layer = int(layer)
        try:
            self._system = system = System.read(result.arrays, self.layer, result.summary["dictionary"])
        except KeyError as error:
            raise LesionError(f"The result lacks the array {error}. Fit the spectrum again.") from None
        self.A, self.B, self.C, self.K = system.A, system.B, system.C, system.K
        self.offset, self.mean, self.components = system.offset, system.mean, system.components
        self.eigenvalues = system.eigenvalues
        self.modes = system.C @ system.eigenvectors
        self._control, self._model = result.settings["control"], result.provenance["model"]
        self._lift = system.observables.on

    def lift(self, x: Any) -> Floats:
        """Ψ: [..., width] values of the residual stream, as an array or a tensor, → [..., size]."""
        try:
            values = x.detach().float().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x, np.float32)
        except (TypeError, ValueError):
            raise LesionError(f"{quote(x)} is not an array. Join a list of tensors with torch.cat.") from None
        self._check_width(values.shape[-1] if values.ndim else 0)
        return self._system.observables(values.reshape(-1, len(self.C))).reshape(
            *values.shape[:-1], len(self.A)
        )

    def projector(self, modes: Modes) -> Floats:
        """[size, size] real: onto these modes, along the others. It commutes with A."""
        listed = list(modes) if isinstance(modes, Iterable) and not isinstance(modes, str) else [modes]
        if not listed:
            raise LesionError("The list of modes is empty. Name some, such as [0, 1].")
        for mode in listed:
            if isinstance(mode, bool) or not isinstance(mode, Integral) or not 0 <= int(mode) < len(self.A):
                raise LesionError(f"{quote(mode)} is not a mode. Give numbers from 0 to {len(self.A) - 1}.")
        return algebra.projector(self.A, self.eigenvalues, map(int, listed))

    def edit(self, modes: Modes, factor: float = 0.0, *, at: int | str = -1) -> Edit:
        """An edit of the layer's input that scales these modes about their mean. 0 ablates them."""
        gain = (_checked(factor) - 1) * self.C @ self.projector(modes)

        def scale(values: Tensor) -> Tensor:
            self._check_width(values.shape[1])
            return values + _times(gain, self._lift(values.device)(values))

        return Edit.apply(str(Target(self.layer, Kind.RESID_PRE, at=parse_place(at))), scale)

    def intervene(
        self,
        model: Model,
        prompts: PromptsLike | None = None,
        *,
        modes: Modes,
        task: str | None = None,
        factor: float = 0.0,
        patch: bool = False,
        at: int | str = -1,
        attention: Literal["live", "frozen"] = "live",
        to: "tuple[Koopman, Modes] | None" = None,
        metric: str | Scorer | None = None,
        chat: bool = False,
        bos: bool = False,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Change some modes of the layer's input in the real model, and predict what follows.

        Args:
            model: The one that was fitted.
            modes: Those to change.
            factor: How much of them is left. The rest is replaced by their mean.
            patch: Replace it by their values on the counterfactual, or else on another prompt.
            at: The positions, as in `-1`, `subject` or `all`. The first token is never changed.
            attention: `frozen` holds this layer's attention at its intact write.
            to: A later layer and some of its modes. The change in this layer's output then goes straight
                to those, and to nothing else.
            prompts, task, metric, chat, bos, seed: As in `lesion.run`.

        Returns:
            A row for each prompt. `intact` is its metric, and `measured` the metric after the change.
            `predicted` is the metric if this layer's output moves as the linear model says, and `carried`
            if it moves just as its input did, which is the baseline to beat. `predicted_error` and
            `carried_error` are those two moves' distances from the real one, over its size.
        """
        model = refreshed(model)
        options = PromptOptions(prompts, task=task, metric=metric, chat=chat, bos=bos, seed=seed)
        self._check_model(model)
        shift = self._shift(
            model, modes, factor, parse_place(at), patch, attention, self._receiver(to, model)
        )
        return _outcomes(model, options, shift)

    def reduce(self, order: int) -> Reduced:
        """A model with at most `order` coordinates, and a bound on its error.

        The bound is against this linear model, applied again and again, and not against the transformer.
        """
        weighted = balance(self.A, self._system.drive, self.C)
        if not isinstance(order, Integral) or not max(weighted.n_unstable, 1) <= order <= len(self.A):
            raise LesionError(
                f"The order is {quote(order)}. Give one from {max(weighted.n_unstable, 1)} to {len(self.A)}: "
                f"{weighted.n_unstable} of the {len(self.A)} modes do not decay, and must be kept."
            )
        left, right = weighted.left[:order], weighted.right[:, :order]
        unweighted = balance(self.A, self.B @ self.B.T, self.C).bound(order) * self._system.write_scale.item()
        matrices = left @ self.A @ right, left @ self.B, self.C @ right
        return Reduced(*matrices, weighted.n_unstable, weighted.hankel, weighted.bound(order), unweighted)

    def _shift(
        self, model: Model, modes: Modes, factor: float, at: Place, patch: bool, attention: str, receiver: Any
    ) -> shifts.Shift:
        if attention not in ("live", "frozen"):
            raise LesionError(f"There is no attention {quote(attention)}. Use one of: live, frozen.")
        part = (_checked(factor) - 1) * self.projector(modes)
        # Frozen attention is the raw convention, and attention that answers as usual is the residual one.
        response = self.B @ self.K * ((attention == "live") - (self._control == "residual"))
        inward, outward = self.C @ part, self.C @ (self.A + response) @ part
        lift = self._lift(model.device)

        def change(values: Tensor, donors: Tensor | None) -> tuple[Tensor, Tensor]:
            lifted = lift(values) if donors is None else lift(values) - lift(donors)
            return _times(inward, lifted), _times(outward, lifted)

        return shifts.Shift(self.layer, at, change, bool(patch), attention == "frozen", receiver)

    def _receiver(self, to: Any, model: Model) -> Any:
        if to is None:
            return None
        if not (isinstance(to, tuple | list) and len(to) == 2 and isinstance(to[0], Koopman)):
            raise LesionError(
                f"`to` is {quote(to)}. Give a later layer and its modes, as in (Koopman(result, 9), [0])."
            )
        later, modes = to
        if later.layer <= self.layer:
            raise LesionError(
                f"No path leads from layer {self.layer} to layer {later.layer}. Give a later one."
            )
        later._check_model(model)
        lift, gain = later._lift(model.device), later.C @ later.projector(modes)
        return later.layer, lambda values, change: _times(gain, lift(values + change) - lift(values))

    def _check_width(self, width: int) -> None:
        if width != len(self.C):
            raise LesionError(
                f"The spectrum is of {quote(self._model['name'], 200)}, whose residual stream has width "
                f"{len(self.C)}, but was given one of width {width}."
            )

    def _check_model(self, model: Model) -> None:
        self._check_width(model.anatomy.width)
        model.check_target(Target(self.layer, Kind.ATTN_OUT))
        if model.describe()["weights"] != self._model["weights"]:
            warnings.warn("The spectrum was fitted on other weights, or in another precision.", stacklevel=3)

    def __repr__(self) -> str:
        return f"<lesion.Koopman layer {self.layer}: {len(self.A)} modes, {self._control} control>"


def _checked(factor: object) -> float:
    if not isinstance(factor, Real) or not math.isfinite(factor):
        raise LesionError(f"The factor is {quote(factor)}. Give a finite number.")
    return float(factor)


def _times(matrix: Floats, lifted: Tensor) -> Tensor:
    return torch.matmul(lifted, on_device(matrix.T, lifted.device))


def _outcomes(model: Model, options: PromptOptions, shift: shifts.Shift) -> pd.DataFrame:
    dataset = read_dataset(model, options, every_row=True).split("resample" if shift.patched else "zero")
    dataset.check_target(Target(shift.layer, Kind.RESID_PRE, at=shift.at))
    if not any(any(example.positions(shift.at)) for example in dataset.search):
        raise LesionError(
            f"Position {spell_place(shift.at)} is each prompt's first token, which the fit leaves out."
        )
    for message in dataset.warnings:
        warnings.warn(message, stacklevel=3)
    with running(model) as runner:
        found = shifts.outcomes(runner, dataset.search, shift)
    check_finite(found[:, :4])
    return pd.DataFrame(found, columns=shifts.OUTCOMES)
