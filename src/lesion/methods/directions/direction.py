"""A found direction, as edits."""

import math
import os
from numbers import Real

import torch

from lesion.errors import LesionError, quote
from lesion.methods.directions.files import as_result
from lesion.methods.interventions.edit import Edit
from lesion.results.result import Result
from lesion.units import parse_place, spell_place


class Direction:
    """The direction of a `find_direction` result, or of its folder.

    `site` names the activation, and `basis` is [rank, ...] orthonormal rows. `vector` is what `add` adds at
    strength 1: within the subspace, the mean of the last of the `classes` less that of the others. `at`, in
    each method, takes the place of the positions at which it was tested, as in `at="all"`.
    """

    def __init__(self, result: Result | str | os.PathLike[str]) -> None:
        if (found := as_result(result)) is None:
            raise LesionError(
                f"{quote(result)} is no result of lesion.find_direction, nor the folder of one."
            )
        self._summary, shape = found.summary, found.summary["shape"]
        self.site: str = found.summary["site"]
        self.classes: list[str] = found.summary["classes"]
        self.basis, self._vectors, self._centre = (
            torch.tensor(found.arrays[name]).view(-1, *shape) for name in ("basis", "vectors", "centre")
        )
        self.vector = self._vectors[-1]

    def _unit(self, at: str | int | None, default: str) -> str:
        return f"{self.site}@{self._summary[default] if at is None else spell_place(parse_place(at))}"

    def add(
        self, strength: float | None = None, *, toward: str | None = None, at: str | int | None = None
    ) -> Edit:
        """Steer toward a class, by default the last, and by default at the strength that was tested."""
        strength = self._summary["strength"] if strength is None else strength
        if not isinstance(strength, Real) or not math.isfinite(strength):
            raise LesionError(f"The strength is {quote(strength)}. Give a finite number.")
        if toward is not None and str(toward) not in self.classes:
            raise LesionError(f"There is no class {quote(toward)}. They are {quote(self.classes, 200)}.")
        vector = self.vector if toward is None else self._vectors[self.classes.index(str(toward))]
        return Edit.add(self._unit(at, "steered_at"), float(strength) * vector)

    def remove(self, *, at: str | int | None = None) -> Edit:
        """Within the subspace, replace the values by the mean of the classes."""
        return Edit.remove(self._unit(at, "at"), self.basis, toward=self._centre[0])

    def swap(self, *, at: str | int | None = None) -> Edit:
        """Within the subspace, patch in the values from each prompt's counterfactual."""
        return Edit.swap(self._unit(at, "at"), self.basis)

    def __repr__(self) -> str:
        return f"<lesion.Direction of rank {len(self.basis)} at {self._unit(None, 'at')}>"
