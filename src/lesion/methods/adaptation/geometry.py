"""Subspaces, the faithfulness gap between them, and the rotation that closes it.

A decoder is [features, width], so it is the transpose of the paper's.
"""

import numpy as np
from scipy import linalg

from lesion.dictionaries.codes import Values, centred
from lesion.stats.bootstrap import Floats

_ORIGINAL = 0.05


def principal_axes(symmetric: Floats) -> Floats:
    """[width, width] eigenvectors as columns, the largest first."""
    return np.ascontiguousarray(np.linalg.eigh(symmetric)[1][:, ::-1])


def second_moment(rows: Values) -> Floats:
    """[n, width] → [width, width], summed over the rows."""
    total = np.zeros((rows.shape[1], rows.shape[1]))
    for start in range(0, len(rows), 4096):
        total += rows[start : start + 4096].T @ rows[start : start + 4096]
    return total


def active_axes(targets: Values) -> Floats:
    """The principal components of [n, width] targets."""
    return principal_axes(second_moment(centred(targets)))


def decoder_axes(directions: Values) -> Floats:
    return principal_axes(second_moment(directions))


def gap(first: Floats, second: Floats, rank: int) -> float:
    """The Frobenius distance between the projectors on the first `rank` columns of two orthonormal bases."""
    a, b = first[:, :rank], second[:, :rank]
    return float(np.sqrt(2) * np.linalg.norm(a - b @ (b.T @ a)))


def chance_gap(rank: int, width: int) -> float:
    """The root mean square gap to a random subspace."""
    return float(np.sqrt(2 * rank * (1 - rank / width)))


def rotated(directions: Values, source: Floats, active: Floats) -> Values:
    """GAE's first step, as its authors' code has it. Both bases are [width, rank].

    What the directions have in the subspace `source` is carried into `active`, by the turn that moves that
    subspace least. Each then gets its length back, and a little of the original is mixed in.
    """
    turn, _ = linalg.polar(active.T @ source)
    moved = directions @ (source @ turn.T @ active.T).astype(np.float32)
    before, after = (np.linalg.norm(x, axis=1, keepdims=True) for x in (directions, moved))
    mixed: Values = (1 - _ORIGINAL) * moved * (before / after.clip(1e-20)) + _ORIGINAL * directions
    return mixed
