"""Ridge problems on sparse, centred codes: by Cholesky in the smaller dimension, or iteratively."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from lesion.dictionaries.codes import Encoded, product
from lesion.errors import LesionError
from lesion.stats.bootstrap import Floats

DIRECT = 6144
"""The largest Gram matrix that is factorised."""
_ROWS = 16384
_COLUMNS = 128
_TOLERANCE = 1e-4
_MOST_STEPS = 500


@dataclass(frozen=True)
class CodeStatistics:
    """All that a refit needs of N tokens, on which L features fire: codes, and sums in place of targets."""

    live: NDArray[np.intp]
    """[L] their numbers."""
    codes: "sparse.csr_array[np.float32, tuple[int, int]]"
    """[N, L]."""
    code_mean: Floats
    """[L]."""
    mean: Floats
    """[width] of the targets."""
    cross: Floats
    """[L, width] centred codes times centred targets, summed."""
    scatter: Floats
    """[width, width] the same for the targets with themselves."""

    @property
    def unit(self) -> float:
        """The mean square of an active code. A penalty of this size weighs as much as one firing."""
        return float(np.square(self.codes.data, dtype=np.float64).mean()) if self.codes.nnz else 1.0


def summarise(pieces: Iterable[Encoded]) -> CodeStatistics:
    kept: list[sparse.csr_array[np.float32, tuple[int, int]]] = []
    cross = total = scatter = np.zeros(0)
    for piece in pieces:
        targets, rows = piece.targets.astype(np.float64), np.unique(piece.codes.indices)
        if not kept:
            width = targets.shape[1]
            cross = np.zeros((piece.codes.shape[1], width))
            total, scatter = np.zeros(width), np.zeros((width, width))
        cross[rows] += np.asarray(piece.codes[:, rows].T.tocsr() @ targets)
        total += targets.sum(0)
        scatter += targets.T @ targets
        kept.append(piece.codes)
    codes = sparse.vstack(kept, format="csr")
    live, n = np.unique(codes.indices).astype(np.intp), codes.shape[0]
    codes, mean, cross = codes[:, live], total / n, cross[live]
    code_mean = np.bincount(codes.indices, codes.data, len(live)) / n
    cross -= np.outer(code_mean, total)
    return CodeStatistics(live, codes, code_mean, mean, cross, scatter - np.outer(mean, total))


class Solver:
    """G is the [L, L] Gram matrix of the centred codes. It is formed only if it is small."""

    def __init__(self, statistics: CodeStatistics, direct: int = DIRECT) -> None:
        self._statistics, self._n = statistics, statistics.codes.shape[0]
        self.direct = min(statistics.codes.shape) <= direct
        self._dual = self._n < len(statistics.live)
        self.converged = True

    def times(self, matrix: Floats) -> Floats:
        """G @ [L, m]."""
        if self.direct and not self._dual:
            return self._gram @ matrix
        mean, total = self._statistics.code_mean, np.zeros_like(matrix)
        for start in range(0, self._n, _ROWS):
            codes = self._statistics.codes[start : start + _ROWS]
            total += codes.T @ (codes @ matrix - mean @ matrix)
        return total

    def solve(self, right: Floats, penalty: float) -> Floats:
        """(G + penalty · I)⁻¹ @ [L, m]."""
        if not right.size:
            return right
        if not self.direct:
            parts = (right[:, start : start + _COLUMNS] for start in range(0, right.shape[1], _COLUMNS))
            return np.hstack([self._iterate(part, penalty) for part in parts])
        shifted = self._gram.copy()
        shifted.flat[:: len(shifted) + 1] += penalty
        try:
            factor = linalg.cho_factor(shifted.T, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            raise LesionError(f"A penalty of {penalty:.3g} is too small for these codes. Raise it.") from None
        if not self._dual:
            return np.asarray(linalg.cho_solve(factor, right, check_finite=False))
        # Woodbury's identity.
        codes, mean = self._statistics.codes, self._statistics.code_mean
        weights = linalg.cho_solve(factor, codes @ right - mean @ right, check_finite=False)
        solved: Floats = (right - codes.T @ (weights - weights.mean(0))) / penalty
        return solved

    @cached_property
    def _gram(self) -> Floats:
        """G, or if there are fewer tokens than features, the tokens' Gram matrix."""
        codes, mean = self._statistics.codes.astype(np.float64), self._statistics.code_mean
        if not self._dual:
            primal: Floats = (codes.T @ codes).toarray() - self._n * np.outer(mean, mean)
            return primal
        gram: Floats = (codes @ codes.T).toarray()
        gram -= gram.mean(0)
        gram -= gram.mean(1, keepdims=True)
        return gram

    def _iterate(self, right: Floats, penalty: float) -> Floats:
        """Conjugate gradients, preconditioned by the diagonal. SciPy's takes only one column at a time."""
        codes, mean = self._statistics.codes, self._statistics.code_mean.astype(np.float32)
        transposed = codes.T.tocsr()
        squares = np.bincount(codes.indices, np.square(codes.data), len(mean))
        diagonal = (squares - self._n * self._statistics.code_mean**2 + penalty).astype(np.float32)[:, None]
        residual = right.astype(np.float32)
        solution, direction = np.zeros_like(residual), residual / diagonal
        first = size = (residual * direction).sum(0)
        for _ in range(_MOST_STEPS):
            if (size <= _TOLERANCE**2 * first).all():
                break
            image = product(codes, direction)
            image -= mean @ direction
            image = product(transposed, image) + np.float32(penalty) * direction
            step = size / (direction * image).sum(0).clip(1e-30)
            solution += step * direction
            residual -= step * image
            scaled = residual / diagonal
            size, before = (residual * scaled).sum(0), size
            direction = scaled + size / before.clip(1e-30) * direction
        else:
            self.converged = False
        return solution.astype(np.float64)
