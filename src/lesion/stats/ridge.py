"""Cross-validated ridge regression in closed form: one factorisation for all targets, folds and penalties."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lesion.stats.bootstrap import Floats

Indices = NDArray[np.intp]


class Ridge:
    """Minimises ‖y − Xw − b‖² + penalty · ‖w‖² on [n, features] X."""

    def __init__(self, features: Floats) -> None:
        self.mean: Floats = features.mean(0)
        self._centred = x = features - self.mean
        wide = len(x) <= x.shape[1]
        squares, vectors = np.linalg.eigh(x @ x.T if wide else x.T @ x)
        kept = squares > 1e-12 * squares.max(initial=0)
        self._squares: Floats = squares[kept]
        self._basis: Floats = vectors[:, kept] if wide else x @ (vectors[:, kept] / np.sqrt(self._squares))

    def weights(self, targets: Floats, penalty: float) -> Floats:
        """[n, T] → [features, T], fitted on every row."""
        shrunk = self._basis.T @ (targets - targets.mean(0)) / (self._squares + penalty)[:, None]
        weights: Floats = self._centred.T @ (self._basis @ shrunk)
        return weights

    def errors(
        self, targets: Floats, folds: Sequence[Indices], penalties: Iterable[float]
    ) -> Iterator[Floats]:
        """For each penalty, [n, T] targets less their predictions from a fit without the row's fold.

        With the hat matrix H of the whole fit, a fold's errors are (I − H_ff)⁻¹ times its residuals.
        """
        n = len(targets)
        basis = np.column_stack([np.full(n, n**-0.5), self._basis])
        projected, parts = basis.T @ targets, [basis[fold] for fold in folds]
        for penalty in penalties:
            shrink = np.concatenate([[1], self._squares / (self._squares + penalty)])
            errors = targets - basis @ (shrink[:, None] * projected)
            for fold, part in zip(folds, parts, strict=True):
                a = part * np.sqrt(shrink)
                if len(a) <= a.shape[1]:
                    errors[fold] = np.linalg.solve(np.eye(len(a)) - a @ a.T, errors[fold])
                else:  # Woodbury's identity, for the smaller system.
                    errors[fold] += a @ np.linalg.solve(np.eye(a.shape[1]) - a.T @ a, a.T @ errors[fold])
            yield errors
