"""Ridge problems on sparse, centred codes: by Cholesky in the smaller dimension, or iteratively."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from lesion.dictionaries.codes import Decoder, Encoded, product
from lesion.errors import LesionError
from lesion.stats.bootstrap import Floats

DIRECT = 6144
"""The largest Gram matrix that is factorised."""
_ROWS = 16384
_COLUMNS = 128
_TOLERANCE = 1e-4
_MOST_STEPS = 500


class Regression:
    """Of N tokens' targets on the L features that fire on them. It keeps codes, and sums in place of targets.

    G is the [L, L] Gram matrix of the centred codes. It is formed only if it is small.

    Attributes:
        live, code_mean: [L] the features' numbers, and their mean codes.
        mean: [width] of the targets.
        cross: [L, width] centred codes times centred targets, summed.
        scatter: [width, width] the same for the targets with themselves.
        unit: The mean square of an active code. A penalty of this size weighs as much as one firing.
    """

    def __init__(self, original: Decoder, pieces: Iterable[Encoded], direct: int) -> None:
        cross, total, kept = np.zeros(original.directions.shape), np.zeros(len(original.bias)), []
        scatter = np.zeros((len(total), len(total)))
        for piece in pieces:
            targets, rows = piece.targets.astype(np.float64), np.unique(piece.codes.indices)
            cross[rows] += np.asarray(piece.codes[:, rows].T.tocsr() @ targets)
            total += targets.sum(0)
            scatter += targets.T @ targets
            kept.append(piece.codes)
        codes = sparse.vstack(kept, format="csr")
        self.live, self.n_tokens = np.unique(codes.indices).astype(np.intp), codes.shape[0]
        self._codes = codes = codes[:, self.live]
        self.code_mean: Floats = np.bincount(codes.indices, codes.data, len(self.live)) / self.n_tokens
        self.mean, self.cross = total / self.n_tokens, cross[self.live]
        self.cross -= np.outer(self.code_mean, total)
        self.scatter = scatter - np.outer(self.mean, total)
        self.unit = float(np.square(codes.data, dtype=np.float64).mean()) if codes.nnz else 1.0
        self.direct, self._dual = min(codes.shape) <= direct, self.n_tokens < len(self.live)
        self.converged = True

    def times(self, matrix: Floats) -> Floats:
        """G @ [L, m]."""
        if self.direct and not self._dual:
            return self._gram @ matrix
        total = np.zeros_like(matrix)
        for start in range(0, self.n_tokens, _ROWS):
            codes = self._codes[start : start + _ROWS]
            total += codes.T @ (codes @ matrix - self.code_mean @ matrix)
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
        weights = linalg.cho_solve(factor, self._codes @ right - self.code_mean @ right, check_finite=False)
        solved: Floats = (right - self._codes.T @ (weights - weights.mean(0))) / penalty
        return solved

    @cached_property
    def _gram(self) -> Floats:
        """G, or if there are fewer tokens than features, the tokens' Gram matrix."""
        codes, mean = self._codes.astype(np.float64), self.code_mean
        if not self._dual:
            primal: Floats = (codes.T @ codes).toarray() - self.n_tokens * np.outer(mean, mean)
            return primal
        gram: Floats = (codes @ codes.T).toarray()
        gram -= gram.mean(0)
        gram -= gram.mean(1, keepdims=True)
        return gram

    def _iterate(self, right: Floats, penalty: float) -> Floats:
        """Conjugate gradients, preconditioned by the diagonal. SciPy's takes only one column at a time."""
        codes, mean = self._codes, self.code_mean.astype(np.float32)
        transposed = codes.T.tocsr()
        squares = np.bincount(codes.indices, np.square(codes.data), len(mean))
        diagonal = (squares - self.n_tokens * self.code_mean**2 + penalty).astype(np.float32)[:, None]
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
