"""Least-squares concept erasure (LEACE; Belrose et al. 2023), with a ridge probe as its whitening."""

import numpy as np

from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices


class Eraser:
    """An oblique projection. It reads a concept with a probe, and writes along the concept's mean effect.

    Writing along the probe instead would change little, since a probe prefers directions of low variance.
    """

    def __init__(self, values: Floats, concept: Floats, probe: Floats, others: Floats) -> None:
        """[n, width] values, [n, r] concept, [width, r] probe, and [n, k] covariates to hold fixed."""
        n, rank = concept.shape
        design = np.column_stack([concept - concept.mean(0), np.ones(n), others])
        solver = np.linalg.pinv(design, rcond=1e-9)
        effects, fitted = solver @ values, round(np.einsum("ij,ji->", solver, design))
        self._mean, self._solver, self._pattern = values.mean(0), solver[:rank], effects[:rank]
        self._noise = (values - design @ effects) * np.sqrt(n / max(n - fitted, 1))
        self._reader = probe @ np.linalg.pinv(self._pattern @ probe, rcond=1e-6)

    def read(self, values: Floats) -> Floats:
        """[m, width] → [m, r] the concept, less its mean."""
        amounts: Floats = (values - self._mean) @ self._reader
        return amounts

    def change(self, amounts: Floats) -> Floats:
        """[m, r] → [m, width] what moves the concept by these amounts. `-read(values)` erases it."""
        return amounts @ self._pattern

    def chance(self, amounts: Floats, groups: Indices, rng: np.random.Generator) -> Floats:
        """Like `change`, along the sampling error of the concept's direction. `groups` is [n]."""
        return sampling_error(amounts, self._solver, self._noise, groups, rng)


def sampling_error(
    amounts: Floats, solver: Floats, noise: Floats, groups: Indices, rng: np.random.Generator
) -> Floats:
    """[m, r] amounts → [m, width] moves along a fitted direction's error, drawn anew for each row.

    That error holds a little of whatever else varies, and so can move the answer by itself. It is drawn by
    a wild bootstrap over the [n] groups, from the fit's [r, n] solver and [n, width] residuals.
    """
    signs = rng.choice([-1.0, 1.0], (len(amounts), groups.max() + 1))
    pieces = (slice(start, start + 256) for start in range(0, len(amounts), 256))
    return np.concatenate([amounts[rows] @ solver * signs[rows, groups] @ noise for rows in pieces])
