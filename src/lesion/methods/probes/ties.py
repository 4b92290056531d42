"""What else the target goes along with, and whether the prompts can tell it from that."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse, stats
from scipy.sparse.linalg import splu

from lesion.data.prompts.prompt import Prompt
from lesion.methods.probes.split import Subset
from lesion.methods.probes.variables import ANSWERS, MOST_CLASSES, Labels, Variable, columns_of
from lesion.stats.bootstrap import Floats
from lesion.stats.erasure import sampling_error
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream

ANSWER = "answer"
FEWEST = 8
"""A contrast of the target must rest on this many prompts, or groups, to be told from its ties."""
# A column is tied to the target if chance would link them so closely less often than this.
_TIED = 0.001


class Separation:
    """Fits the target's direction among prompts that agree in the tied columns.

    It regresses the values on what those columns leave of the target (Frisch-Waugh). Only the contrasts
    of the target that enough prompts support are kept: the others get no direction.
    """

    def __init__(self, target: Variable, tied: Sequence[Variable], free: Floats, fitted: Subset) -> None:
        """`free` is [prompts, k] more covariates."""
        rows, self._groups = fitted.rows, fitted.groups
        dense = np.column_stack([free, *(column.codes for column in tied if column.numbers is not None)])
        blocks = [*(_one_hot(column.levels[rows]) for column in tied), sparse.csc_matrix(dense[rows])]
        self._design = sparse.hstack(blocks, "csc")
        # The columns overlap, so the normal equations need a ridge too small to matter.
        ridge = 1e-9 * sparse.identity(self._design.shape[1])
        self._solve = splu(sparse.csc_matrix(self._design.T @ self._design + ridge)).solve
        left, sizes, contrasts = np.linalg.svd(self._less(target.codes[rows]), full_matrices=False)
        # Kish's effective number: a contrast that rests on k groups equally has k.
        counts = (sizes > 1e-4) / ((_one_hot(fitted.groups).T @ left**2) ** 2).sum(0)
        kept = counts >= FEWEST
        self.count = float(counts[kept].min() if kept.any() else counts.max())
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


class Ties:
    def __init__(
        self,
        prompts: Sequence[Prompt],
        said: Indices | None,
        target: Variable,
        fitted: Subset,
        group_by: str | None,
    ) -> None:
        """`said` is [prompts] the model's likeliest tokens, which stand in where the prompts have no answers.

        `group_by` is no tie, since every test is on groups that the fit has not met.
        """
        names = [n for n in columns_of(prompts) if n != target.name and (n != group_by or n == ANSWER)]
        columns = [column for name in names if (column := _column(Labels(prompts, name)))]
        if said is not None:
            columns.append(Variable(ANSWER, np.unique(said, return_inverse=True)[1]))
        free, tied, room = [], [], len(fitted.rows) // 4
        for column in sorted(columns, key=lambda column: (column.size, column.name)):
            linked = _chance(target.codes[fitted.rows], column, fitted.rows) <= _TIED
            if not linked and 0 < column.size <= min(room, MOST_CLASSES):
                free.append(column)
                room -= column.size
            # Answers that seldom repeat can hide a link from the test.
            elif linked or (column.name == ANSWER and column.size):
                tied.append(column)
        # What goes along with the answer is no rival to the claim that the answer's direction moves it.
        tied = [] if target.name == ANSWER else tied
        self.tied = [column.name for column in tied]
        """Columns that the target goes along with. Its direction holds theirs, unless they are held fixed."""
        self.codes = np.column_stack([np.zeros((len(prompts), 0)), *(column.codes for column in free)])
        """[prompts, k] of columns that only chance links to it. Holding them fixed keeps that chance out."""
        found = Separation(target, tied, self.codes, fitted) if tied else None
        self.separation = found if found and found.count >= FEWEST else None
        """None if there is nothing to tell the target from, or no way to."""
        self.summary = {
            "held_fixed": [c.name for c in free],
            "tied": self.tied,
            "n_apart": found and found.count,
        }


def _column(labels: Labels) -> Variable | None:
    """None for a column that names single rows. A gap is a class, and a rare number's levels are ranges."""
    name, numbers, levels = labels.name, labels.numbers, labels.levels
    count = int(levels.max()) + 1
    if name in ANSWERS or count <= 10:
        return Variable(name, levels)
    if not labels.finite.all():
        return Variable(name, levels) if count <= len(levels) / 2 else None
    if count == len(levels) and np.ptp(np.diff(np.sort(numbers))) == 0:
        return None
    ranges = levels if count <= len(levels) / 4 else levels * round(len(levels) ** 0.5) // count
    return Variable(name, ranges, numbers)


def _one_hot(levels: Indices) -> sparse.csc_matrix:
    classes = np.unique(levels, return_inverse=True)[1]
    return sparse.csc_matrix((np.ones(len(classes)), (np.arange(len(classes)), classes)))


def _chance(codes: Floats, column: Variable, rows: Indices) -> float:
    """The p-value of no link to the [rows, r] codes: with the column's classes, or along its number."""
    basis, classes = linalg.orth(codes - codes.mean(0), 1e-9), _one_hot(column.levels[rows])
    sizes, (n, rank) = np.asarray(classes.sum(0)).T, basis.shape
    found = [_pillai(((classes.T @ basis) ** 2 / sizes).sum(), n, rank, len(sizes) - 1)]
    if column.numbers is not None:
        line = linalg.orth(column.codes[rows] - column.codes[rows].mean(), 1e-9)
        found.append(_pillai(((line.T @ basis) ** 2).sum(), n, rank, line.shape[1]))
    return min(found)


def _pillai(trace: float, n: int, p: int, q: int) -> float:
    """The p-value of Pillai's trace between p and q dimensions of n rows."""
    fewer, spare = min(p, q), n - 1 - max(p, q)
    return float(stats.beta.sf(trace / fewer, p * q / 2, fewer * spare / 2)) if fewer and spare > 0 else 1.0
