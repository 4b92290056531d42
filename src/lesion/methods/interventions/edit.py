"""An edit as users write it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lesion.data.prompts.sources import PromptSet, PromptsLike, read_prompts
from lesion.engine.forward.edits import CLEAN, Affine, Function, Replacement, Resample, Zero
from lesion.errors import LesionError, quote
from lesion.methods.interventions.names import Named, editable
from lesion.units import Kind

Units = str | tuple[int, int] | Iterable[str | tuple[int, int]]


@dataclass(frozen=True, eq=False)
class PendingMean:
    """A mean that is worked out once the model is known."""

    over: PromptSet | None


@dataclass(frozen=True, eq=False)
class PendingValues:
    """`factor · values + given`, where what is given is for one token or for each prompt."""

    factor: float
    values: Tensor | list[Tensor]


@dataclass(frozen=True)
class PendingNoise:
    std: float | None


Pending = Replacement | PendingMean | PendingValues | PendingNoise


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to some activations, for `run`, `capture` and `generate`. Make one with a class method.

    Each takes one unit or several, such as `"L9H9"`, `"L3N120@-1"` or `["6.resid_pre@subject", "*.mlp_out"]`.
    Without `@`, an edit applies to every token, generated ones too. Edits of one activation apply in the
    order of their list. Routes take `zero`, `mean`, `resample` and `freeze`. A tensor that requires a
    gradient is not copied, and gets one through `run`.
    """

    _verb: str
    _units: tuple[Named, ...]
    _replacement: Pending
    _directions: Tensor | None = None

    @classmethod
    def zero(cls, units: Units) -> "Edit":
        """Replace by zeros. A route is cut before the softmax, so the other routes take its weight."""
        return cls._of("zero", units, Zero())

    @classmethod
    def mean(cls, units: Units, *, over: PromptsLike | None = None) -> "Edit":
        """Replace by the mean of the tokens that play the same part, such as one place in a template.

        The mean is over the prompts `over`. By default it is over the counterfactuals, or else the prompts.
        """
        return cls._of("mean", units, PendingMean(None if over is None else read_prompts(over)))

    @classmethod
    def resample(cls, units: Units) -> "Edit":
        """Patch in the values from each prompt's counterfactual, or else from another of the prompts."""
        return cls._of("resample", units, Resample())

    @classmethod
    def freeze(cls, units: Units) -> "Edit":
        """Hold at the intact model's values, so that other edits cannot act through these units."""
        return cls._of("freeze", units, CLEAN)

    @classmethod
    def scale(cls, units: Units, factor: float) -> "Edit":
        """Multiply by a number."""
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise LesionError(f"The factor is {quote(factor)}. Give a finite number.")
        return cls._of("scale", units, Affine(float(factor)))

    @classmethod
    def add(cls, units: Units, vector: Any) -> "Edit":
        """Steer: add a number, a vector with the shape of one token's values, or values for each prompt."""
        return cls._of("add", units, PendingValues(1, _values(vector)))

    @classmethod
    def set(cls, units: Units, value: Any) -> "Edit":
        """Replace by a number, a vector, or values for each prompt, such as the list that `capture` gave."""
        return cls._of("set", units, PendingValues(0, _values(value)))

    @classmethod
    def noise(cls, units: Units, std: float | None = None) -> "Edit":
        """Add Gaussian noise, drawn from the call's seed and the row.

        On the embeddings, as in `embed@subject`, `std` is by default 3 times that of those tokens' own.
        """
        edit = cls._of("noise", units, PendingNoise(std))
        if std is None and any(own.layers or own.target.point != (0, Kind.RESID_PRE) for own in edit._units):
            raise LesionError("Only noise on the embeddings has a default size. Give its std.")
        if std is not None and not (isinstance(std, Real) and 0 <= std < math.inf):
            raise LesionError(f"The noise's std is {quote(std)}. Give a finite number, 0 or more.")
        return edit

    @classmethod
    def remove(cls, units: Units, directions: Any, *, toward: Any = 0) -> "Edit":
        """Project out one direction, or the subspace of several rows. The rest of the values stays.

        Along them, the values become those of the vector `toward`.
        """
        return cls._of("remove", units, PendingValues(0, _values(toward)), _tensor(directions))

    @classmethod
    def swap(cls, units: Units, directions: Any) -> "Edit":
        """As `resample`, but only along one direction, or in the subspace of several rows."""
        return cls._of("swap", units, Resample(), _tensor(directions))

    @classmethod
    def apply(cls, units: Units, function: Callable[[Tensor], Tensor]) -> "Edit":
        """Replace [tokens, ...] values by `function(values)`.

        The tokens come from any prompts, in any order and in several calls, so treat each by itself.
        """
        if not callable(function):
            raise LesionError(f"Edit.apply takes a function of a tensor, not {quote(function)}.")
        return cls._of("apply", units, Function(function))

    @classmethod
    def _of(cls, verb: str, units: Units, replacement: Pending, directions: Tensor | None = None) -> "Edit":
        named = editable(units)
        for own in named:
            if own.target.kind is Kind.ROUTE and verb not in ("zero", "mean", "resample", "freeze"):
                raise LesionError(
                    f"Edit.{verb} cannot take the route {own}. Use zero, mean, resample or freeze."
                )
        return cls(verb, named, replacement, directions)

    @property
    def _trainable(self) -> bool:
        values = self._replacement.values if isinstance(self._replacement, PendingValues) else []
        tensors = [self._directions, *(values if isinstance(values, list) else [values])]
        return isinstance(self._replacement, Function) or any(
            x is not None and x.requires_grad for x in tensors
        )

    def __repr__(self) -> str:
        return f"<lesion.Edit {self._verb} {', '.join(map(str, self._units))}>"


def _values(value: Any) -> Tensor | list[Tensor]:
    listed = (
        isinstance(value, list | tuple) and value and all(isinstance(x, Tensor) and x.ndim for x in value)
    )
    return [*map(_tensor, value)] if listed else _tensor(value)


def _tensor(value: Any) -> Tensor:
    """A copy, so that the edit stays as it was made. One that is being trained is meant to change."""
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise LesionError(f"{quote(value)} is not a number, an array or a tensor.") from None
    if not tensor.isfinite().all():
        raise LesionError("The vector holds values that are not finite.")
    return tensor if tensor.requires_grad else tensor.clone()
