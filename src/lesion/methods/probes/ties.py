"""What else the target goes along with, and whether the prompts can tell it from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse, stats
from scipy.sparse.linalg import splu

from lesion.data.prompts.prompt import Prompt
from lesion.methods.probes import variables
from lesion.methods.probes.split import Subset
from lesion.methods.probes.variables import Variable
from lesion.stats.bootstrap import Floats
from lesion.stats.erasure import sampling_error
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream

ANSWER = "answer"
FEWEST = 8
"""A contrast of the target must rest on this many prompts, or groups, to be told from its ties."""
# A column is tied to the target if chance would link them so closely less often than this.
_TIED = 0.001


@dataclass(frozen=True)
class Column:
    name: str
    levels: Indices
    """[prompts] its classes. A number that seldom repeats is cut into ranges."""
    number: Floats | None = None
    """[prompts, 1] standardised, for a number with many values."""

    @property
    def size(self) -> int:
        return int(self.levels.max()) if self.number is None else 1

    @property
    def codes(self) -> Floats:
        """[prompts, size]."""
        return variables.categorical(self.name, self.levels).codes if self.number is None else self.number


class Separation:
    """Fits the target's direction among prompts that agree in the tied columns.

    It regresses the values on what those columns leave of the target (Frisch-Waugh). Only the contrasts
    of the target that enough prompts support are kept: the others get no direction.
    """

    def __init__(self, target: Variable, tied: Sequence[Column], free: Floats, fitted: Subset) -> None:
        """`free` is [prompts, k] more covariates."""
        rows, self._groups = fitted.rows, fitted.groups
        dense = np.column_stack([free, *(column.number for column in tied if column.number is not None)])
        blocks = [*(_one_hot(column.levels[rows]) for column in tied), sparse.csc_matrix(dense[rows])]
        self._design = sparse.hstack(blocks, "csc")
        # The columns overlap, so the normal equations need a ridge too small to matter.
        ridge = 1e-9 * sparse.identity(self._design.shape[1])
        self._solve = splu(sparse.csc_matrix(self._design.T @ self._design + ridge)).solve
        left, sizes, contrasts = np.linalg.svd(self._less(target.codes[rows]), full_matrices=False)
        # Kish's effective number: a contrast that rests on k groups equally has k.
        counts = (sizes > 1e-4) / ((_one_hot(fitted.groups).T @ left**2) ** 2).sum(0)
        kept = counts >= FEWEST
        self.possible = bool(kept.any())
        self.count = float(counts[kept].min() if self.possible else counts.max())
        """The effective number of prompts, or groups, in which the target parts from the tied columns."""
        self._basis = left[:, kept]
        self._solver = contrasts[kept].T @ (self._basis / sizes[kept]).T

    def changes(self, values: Floats, amounts: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """[fitted, width] values and [m, r] amounts → [m, width] twice: `Eraser.change` and its `chance`."""
        noise = self._unexplained(values)
        # Each fitted coefficient takes its share of the noise with it.
        noise /= np.sqrt(np.mean(self._unexplained(stream(0, "ties").normal(size=(len(values), 32))) ** 2))
        chance = sampling_error(amounts, self._solver, noise, self._groups, rng)
        return amounts @ (self._solver @ self._less(values)), chance

    def _less(self, values: Floats) -> Floats:
        """The residuals of a regression on the tied columns and the covariates."""
        left: Floats = values - self._design @ self._solve(self._design.T @ values)
        return left

    def _unexplained(self, values: Floats) -> Floats:
        left = self._less(values)
        left -= self._basis @ (self._basis.T @ left)
        return left


@dataclass(frozen=True)
class Ties:
    free: list[str]
    """Columns that only chance links to the target. Holding them fixed keeps that out of its direction."""
    codes: Floats
    """[prompts, k] theirs."""
    tied: list[str]
    """Columns that the target goes along with. Its direction holds theirs, unless they are held fixed."""
    separation: Separation | None
    """None if nothing is tied."""

    def summary(self) -> dict[str, Any]:
        return {
            "held_fixed": self.free,
            "tied": self.tied,
            "n_apart": self.separation and self.separation.count,
        }


def find(
    prompts: Sequence[Prompt], said: Indices | None, target: Variable, fitted: Subset, group_by: str | None
) -> Ties:
    """`said` is [prompts] the model's likeliest tokens, which stand in where the prompts have no answers.

    `group_by` is no tie, since every test is on groups that the fit has not met.
    """
    names = [n for n in variables.columns_of(prompts) if n != target.name and (n != group_by or n == ANSWER)]
    columns = [column for name in names if (column := _column(prompts, name))]
    if said is not None:
        columns.append(Column(ANSWER, np.unique(said, return_inverse=True)[1]))
    free, tied, room = list[Column](), [], len(fitted.rows) // 4
    for column in sorted(columns, key=lambda column: (column.size, column.name)):
        linked = _chance(target.codes[fitted.rows], column, fitted.rows) <= _TIED
        if not linked and 0 < column.size <= min(room, variables.MOST_CLASSES):
            free.append(column)
            room -= column.size
        # Answers that seldom repeat can hide a link from the test.
        elif linked or (column.name == ANSWER and column.size):
            tied.append(column)
    # What goes along with the answer is no rival to the claim that the answer's direction moves it.
    tied = [] if target.name == ANSWER else tied
    codes = np.column_stack([np.zeros((len(prompts), 0)), *(column.codes for column in free)])
    separation = Separation(target, tied, codes, fitted) if tied else None
    return Ties([column.name for column in free], codes, [column.name for column in tied], separation)


def _column(prompts: Sequence[Prompt], name: str) -> Column | None:
    """None for a column that names single rows. A gap is a class."""
    texts = variables.texts_of(prompts, name)
    numbers, levels = variables.numbers_in(texts), variables.ranks(texts)
    count = int(levels.max()) + 1
    if name in (ANSWER, "wrong_answer") or count <= 10:
        return Column(name, levels)
    if not np.isfinite(numbers).all():
        return Column(name, levels) if count <= len(levels) / 2 else None
    if count == len(levels) and np.ptp(np.diff(np.sort(numbers))) == 0:
        return None
    ranges = levels if count <= len(levels) / 4 else levels * round(len(levels) ** 0.5) // count
    return Column(name, ranges, variables.numeric(name, numbers, levels).codes)


def _one_hot(levels: Indices) -> sparse.csc_matrix:
    classes = np.unique(levels, return_inverse=True)[1]
    return sparse.csc_matrix((np.ones(len(classes)), (np.arange(len(classes)), classes)))


def _chance(codes: Floats, column: Column, rows: Indices) -> float:
    """The p-value of no link to the [rows, r] codes: with the column's classes, or along its number."""
    basis, classes = linalg.orth(codes - codes.mean(0), 1e-9), _one_hot(column.levels[rows])
    sizes, (n, rank) = np.asarray(classes.sum(0)).T, basis.shape
    found = [_pillai(((classes.T @ basis) ** 2 / sizes).sum(), n, rank, len(sizes) - 1)]
    if column.number is not None:
        line = linalg.orth(column.number[rows] - column.number[rows].mean(), 1e-9)
        found.append(_pillai(((line.T @ basis) ** 2).sum(), n, rank, line.shape[1]))
    return min(found)


def _pillai(trace: float, n: int, p: int, q: int) -> float:
    """The p-value of Pillai's trace between p and q dimensions of n rows."""
    fewer, spare = min(p, q), n - 1 - max(p, q)
    return float(stats.beta.sf(trace / fewer, p * q / 2, fewer * spare / 2)) if fewer and spare > 0 else 1.0
