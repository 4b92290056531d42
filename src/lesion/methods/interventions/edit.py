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
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.units import Kind, Target, parse_targets

Units = str | tuple[int, int] | Iterable[str | tuple[int, int]]


@dataclass(frozen=True, eq=False)
class PendingMean:
    """A mean that is worked out once the model is known."""

    over: PromptSet | None


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to some activations, for `run`, `capture` and `generate`. Make one with a class method.

    Each takes one unit or several, such as `"L9H9"`, `"L3N120@-1"` or `["6.resid_pre@subject", "L3MLP"]`.
    Without `@`, an edit applies to every token, generated ones too. Edits of one activation apply in the
    order of their list. Routes take `zero`, `mean`, `resample` and `freeze`.
    """

    _verb: str
    _targets: tuple[Target, ...]
    _replacement: Replacement | PendingMean

    @classmethod
    def zero(cls, units: Units) -> "Edit":
        """Replace by zeros. A route is cut before the softmax, so the other routes take its weight."""
        return cls._of("zero", units, Zero())

    @classmethod
    def mean(cls, units: Units, *, over: PromptsLike | None = None) -> "Edit":
        """Replace by the mean at the same distance from the prompt's end.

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
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise LesionError(f"The factor is {quote(factor)}. Give a finite number.")
        return cls._of("scale", units, Affine(float(factor)))

    @classmethod
    def add(cls, units: Units, vector: Any) -> "Edit":
        """Steer: add a number, or a vector with the shape of one token's values."""
        return cls._of("add", units, Affine(1, _tensor(vector)))

    @classmethod
    def set(cls, units: Units, value: Any) -> "Edit":
        """Replace by a number, or by a vector with the shape of one token's values."""
        return cls._of("set", units, Affine(0, _tensor(value)))

    @classmethod
    def apply(cls, units: Units, function: Callable[[Tensor], Tensor]) -> "Edit":
        """Replace [tokens, ...] values by `function(values)`.

        The tokens come from any prompts, in any order and in several calls, so treat each by itself.
        """
        if not callable(function):
            raise LesionError(f"Edit.apply takes a function of a tensor, not {quote(function)}.")
        return cls._of("apply", units, Function(function))

    @classmethod
    def _of(cls, verb: str, units: Units, replacement: Replacement | PendingMean) -> "Edit":
        targets = tuple(dict.fromkeys(parse_targets(units).values()))
        for target in targets:
            if target.kind is Kind.ROUTE and isinstance(replacement, Affine | Function):
                raise LesionError(
                    f"Edit.{verb} cannot take the route {target}. Use zero, mean, resample or freeze."
                )
        return cls(verb, targets, replacement)

    def _check(self, model: Model) -> None:
        for target in self._targets:
            model.check_target(target)
            shape = model.anatomy.shape(target.point)[target.index is not None :]
            offset = self._replacement.offset if isinstance(self._replacement, Affine) else None
            # What `capture` gives for one token has a leading axis of size one.
            if offset is not None and offset.shape not in ((), shape, (1, *shape)):
                raise LesionError(
                    f"The vector for {target} has shape {list(offset.shape)}, but one token's values there "
                    f"have shape {list(shape)}."
                )

    def __repr__(self) -> str:
        return f"<lesion.Edit {self._verb} {', '.join(map(str, self._targets))}>"


def _tensor(value: Any) -> Tensor:
    """A copy, so that the edit stays as it was made."""
    try:
        captured = isinstance(value, list) and value and isinstance(value[0], Tensor) and value[0].ndim
        tensor = (torch.cat(value) if captured else torch.as_tensor(value)).detach().clone()
    except (TypeError, ValueError, RuntimeError):
        raise LesionError(f"{quote(value)} is not a number, an array or a tensor.") from None
    if not tensor.isfinite().all():
        raise LesionError("The vector holds values that are not finite.")
    return tensor
