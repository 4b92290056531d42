"""Subspaces, the faithfulness gap between them, and the rotation that closes it.

A decoder is [features, width], so it is the transpose of the paper's.
"""

import numpy as np
from scipy import linalg

from lesion.dictionaries.codes import Values, centred
from lesion.stats.bootstrap import Floats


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


def rotation(scatter: Floats, source: Floats, active: Floats) -> Floats:
    """The [width, width] map that takes a decoder's rows from its subspace `source` into `active`.

    Of all such maps that keep angles, it moves the rows least. `scatter` is the decoder's second moment, and
    both bases are [width, rank].
    """
    turn, _ = linalg.polar(active.T @ scatter @ source)
    mapping: Floats = source @ turn.T @ active.T
    return mapping
