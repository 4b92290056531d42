"""What a refit needs to know of its tokens: sparse codes, and sums in place of the activations."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from lesion.dictionaries.codes import Encoded
from lesion.stats.bootstrap import Floats


@dataclass(frozen=True)
class Sample:
    """N tokens, on which L of the features fire."""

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


def summarise(pieces: Iterable[Encoded]) -> Sample:
    kept: list[sparse.csr_array[np.float32, tuple[int, int]]] = []
    cross = total = scatter = np.zeros(0)
    for piece in pieces:
        targets, rows = piece.targets.astype(np.float64), np.unique(piece.codes.indices)
        if not kept:
            width = targets.shape[1]
            cross, total, scatter = (
                np.zeros((piece.codes.shape[1], width)),
                np.zeros(width),
                np.zeros((width, width)),
            )
        cross[rows] += np.asarray(piece.codes[:, rows].T.tocsr() @ targets)
        total += targets.sum(0)
        scatter += targets.T @ targets
        kept.append(piece.codes)
    codes = sparse.vstack(kept, format="csr")
    live, n = np.unique(codes.indices).astype(np.intp), codes.shape[0]
    codes, mean, cross = codes[:, live], total / n, cross[live]
    code_mean = np.bincount(codes.indices, codes.data, len(live)) / n
    cross -= np.outer(code_mean, total)
    return Sample(live, codes, code_mean, mean, cross, scatter - np.outer(mean, total))
