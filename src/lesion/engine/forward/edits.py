"""Edits are frozen data: a target, and what replaces its values. Methods compose them and never hook."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.data.tokens.slots import Slots
from lesion.units import HookPoint, Kind, Target


@dataclass(frozen=True)
class Zero:
    """Replace the values by zeros. A route is cut, and the query's other routes take up its weight."""


@dataclass(frozen=True, eq=False)
class Mean:
    """Replace the values by their mean over the tokens of reference prompts that play the same part."""

    tables: Mapping[HookPoint, Tensor]
    """[slots, ...] for each point."""
    slots: Slots


@dataclass(frozen=True)
class Resample:
    """Replace the values by the intact model's on the example's donor."""


@dataclass(frozen=True)
class From:
    """Replace the values by those that the same example has under other edits."""

    edits: "Edits"


@dataclass(frozen=True, eq=False)
class Affine:
    """Replace the values by `factor · values + offset`. The offset broadcasts to one token's values."""

    factor: float
    offset: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        scaled = values * self.factor if self.factor else torch.zeros_like(values)
        return scaled if self.offset is None else scaled + self.offset.to(values)


@dataclass(frozen=True, eq=False)
class Function:
    """Replace [tokens, ...] values by a function of them that treats each token alone."""

    function: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Linear:
    """Replace all of a point's values, side by side, by `values @ matrix + offset`."""

    matrix: Tensor
    offset: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        mapped = torch.addmm(self.offset, values.flatten(1).float(), self.matrix)
        return mapped.view(values.shape).to(values.dtype)


@dataclass(frozen=True, eq=False)
class PerRow:
    """Replace the values by `factor · values + offset`, with an offset for each example or each token."""

    factor: float
    offsets: Tensor
    """[n, ...] one token's values each."""
    slots: Mapping[int, Sequence[int]]
    """An example's row → each position's place in `offsets`. The last repeats, and −1 is no edit."""

    @classmethod
    def of(cls, factor: float, offsets: "Tensor | NDArray[np.floating]", rows: Iterable[int]) -> "PerRow":
        """With one offset for each row."""
        return cls(factor, torch.as_tensor(offsets).float(), {row: (slot,) for slot, row in enumerate(rows)})

    def slots_of(self, example: Example) -> list[int]:
        slots = self.slots[example.row]
        return [*slots, *[slots[-1]] * example.length][: example.length]


@dataclass(frozen=True, eq=False)
class Subspace:
    basis: Tensor
    """[one unit's values side by side, rank], orthonormal."""

    def part_of(self, values: Tensor) -> Tensor:
        basis, rows = self.basis.to(values.device), values.reshape(-1, len(self.basis)).float()
        return (rows @ basis @ basis.T).view(values.shape).to(values.dtype)


Replacement = Zero | Mean | Resample | From | Affine | Linear | PerRow | Function


@dataclass(frozen=True)
class UnitEdit:
    target: Target
    replacement: Replacement
    order: int = 0
    """Edits that overlap apply from the lowest to the highest."""
    within: Subspace | None = None
    """Only this part of the values is replaced."""

    @property
    def points(self) -> list[HookPoint]:
        """The hook points whose values it replaces."""
        return value_points([self.target.point])


def value_points(points: Iterable[HookPoint]) -> list[HookPoint]:
    """The points, with each route replaced by its keys and values."""
    return [
        HookPoint(layer, part)
        for layer, kind in points
        for part in ((Kind.K, Kind.V) if kind is Kind.ROUTE else (kind,))
    ]


Edits = frozenset[UnitEdit]
INTACT: Edits = frozenset()
CLEAN = From(INTACT)


@dataclass(frozen=True)
class Intervention:
    """Run the model under `base` and `edits` together, and compare it with `base` alone."""

    edits: Edits
    base: Edits = INTACT

    @property
    def all_edits(self) -> Edits:
        return self.base | self.edits


def ablate(units: Sequence[Target], replacement: Replacement) -> Edits:
    return frozenset(UnitEdit(unit, replacement) for unit in units)


def nudge(dtype: torch.dtype) -> Edits:
    """Changes the last bit of the embeddings, so that everything after them rounds differently."""
    return ablate([Target(0, Kind.RESID_PRE)], Affine(1 + torch.finfo(dtype).eps))


def walk(edits: Iterable[UnitEdit]) -> Iterator[UnitEdit]:
    """The edits, and those of the runs that they take values from."""
    for edit in edits:
        yield edit
        if isinstance(edit.replacement, From):
            yield from walk(edit.replacement.edits)


def points_with(edits: Iterable[UnitEdit], kind: type[Replacement]) -> set[HookPoint]:
    """The points at which this kind of replacement is used."""
    return {point for edit in edits if isinstance(edit.replacement, kind) for point in edit.points}
