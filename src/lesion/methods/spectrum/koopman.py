"""One layer of a spectrum: its matrices, its modes, edits of them, and a reduced model."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from lesion.data.prompts.sources import PromptsLike
from lesion.data.tokens.examples import Scorer
from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common.options import PromptOptions
from lesion.methods.interventions.edit import Edit
from lesion.methods.spectrum import shifts
from lesion.methods.spectrum.observables import Map, Observables
from lesion.results.result import Result
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman import modes as algebra
from lesion.stats.koopman.reduction import balance
from lesion.units import Kind, Target, join, parse_place

Modes = int | Iterable[int]
_ARRAYS = ("A", "B", "C", "K", "offset", "mean", "drive", "write_scale", "components", "values", "vectors")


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
        if not result.arrays:
            raise LesionError(
                "This spectrum was fitted with --no-text (keep_text=False), which leaves out its matrices, "
                "since they give away the text's words. Fit it again without that."
            )
        try:
            self._observables = Observables.read(result, self.layer)
            self._arrays = arrays = {
                name: np.array(result.arrays[f"{self.layer}.{name}"]) for name in _ARRAYS
            }
        except KeyError as error:
            raise LesionError(f"The result lacks the array {error}. Fit the spectrum again.") from None
        self.A, self.B, self.C, self.K = (arrays[name] for name in "ABCK")
        self.offset, self.mean, self.components = arrays["offset"], arrays["mean"], arrays["components"]
        self.eigenvalues, self.modes = arrays["values"] @ [1, 1j], self.C @ (arrays["vectors"] @ [1, 1j])
        self._control, self._model = result.settings["control"], result.provenance["model"]

    def lift(self, x: Any) -> Floats:
        """Ψ: [..., width] values of the residual stream, as an array or a tensor, → [..., size]."""
        try:
            values = x.detach().float().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x, np.float32)
        except (TypeError, ValueError):
            raise LesionError(f"{quote(x)} is not an array. Join a list of tensors with torch.cat.") from None
        self._check_width(values.shape[-1] if values.ndim else 0)
        return self._observables(values.reshape(-1, len(self.C))).reshape(*values.shape[:-1], len(self.A))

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
            return values + shifts.times(gain, self._observables.on(values.device)(values))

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
        if attention not in ("live", "frozen"):
            raise LesionError(f"There is no attention {quote(attention)}. Use one of: live, frozen.")
        part, lift = (_checked(factor) - 1) * self.projector(modes), self._observables.on(model.device)
        # Frozen attention is the raw convention, and attention that answers as usual is the residual one.
        response = self.B @ self.K * ((attention == "live") - (self._control == "residual"))
        gains = self.C @ part, self.C @ (self.A + response) @ part
        target, frozen = Target(self.layer, Kind.RESID_PRE, at=parse_place(at)), attention == "frozen"
        shift = shifts.Shift(target, lift, gains, bool(patch), frozen, self._receiver(to, model))
        return shifts.outcomes(model, options, shift)

    def reduce(self, order: int) -> Reduced:
        """A model with at most `order` coordinates, and a bound on its error.

        The bound is against this linear model, applied again and again, and not against the transformer.
        """
        weighted = balance(self.A, self._arrays["drive"], self.C)
        if not isinstance(order, Integral) or not max(weighted.n_unstable, 1) <= order <= len(self.A):
            raise LesionError(
                f"The order is {quote(order)}. Give one from {max(weighted.n_unstable, 1)} to {len(self.A)}: "
                f"{weighted.n_unstable} of the {len(self.A)} modes do not decay, and must be kept."
            )
        left, right = weighted.left[:order], weighted.right[:, :order]
        unweighted = balance(self.A, self.B @ self.B.T, self.C).bound(order)
        unweighted *= self._arrays["write_scale"].item()
        matrices = left @ self.A @ right, left @ self.B, self.C @ right
        return Reduced(*matrices, weighted.n_unstable, weighted.hankel, weighted.bound(order), unweighted)

    def _receiver(self, to: Any, model: Model) -> tuple[int, Map, Floats] | None:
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
        return later.layer, later._observables.on(model.device), later.C @ later.projector(modes)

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
