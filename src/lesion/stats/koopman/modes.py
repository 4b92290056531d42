"""Eigenvectors, projectors and non-normality of a transition matrix."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.sparse.csgraph import connected_components

from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.matching import Complexes

# Rounding splits a triple eigenvalue by about 1e-5, and no projector can part eigenvalues that close.
_EQUAL = 1e-4


def decompose(matrix: Floats) -> tuple[Complexes, Complexes]:
    """Eigenvalues from the largest modulus, conjugates side by side, and unit eigenvectors as columns."""
    values, vectors = np.linalg.eig(matrix)
    order = np.lexsort((-values.imag, -values.real, -np.abs(values)))
    vectors = vectors[:, order].astype(complex)
    # LAPACK's signs and phases turn on rounding, so each vector's largest entry is made real and positive.
    largest = vectors[np.abs(vectors).argmax(0), range(len(order))]
    return values[order].astype(complex), vectors * np.abs(largest) / largest


def departure(matrix: Floats, values: Complexes) -> float:
    """Henrici's departure from normality, as a share of the matrix's Frobenius norm: 0 if it is normal."""
    total = float(np.square(matrix).sum())
    return float(np.sqrt(max(1 - np.square(np.abs(values)).sum() / total, 0))) if total else 0.0


def gaps(values: Complexes) -> Floats:
    """[k, k] distances, and infinity on the diagonal."""
    found: Floats = np.abs(values[:, None] - values) + np.diag(np.full(len(values), np.inf))
    return found


def closed(values: Complexes, chosen: Iterable[int]) -> list[int]:
    """The chosen eigenvalues' numbers, with those of their conjugates and of any that nearly equal them."""
    _, groups = connected_components(gaps(values.real + 1j * np.abs(values.imag)) < _EQUAL)
    return [int(index) for index in np.flatnonzero(np.isin(groups, groups[list(chosen)]))]


def separate(matrix: Floats, first: Callable[[complex], bool]) -> tuple[Floats, Floats, int]:
    """Real `left` and `right`, each other's inverse, such that `left @ matrix @ right` has two blocks.

    The first holds the eigenvalues that pass `first`, and its size comes third. Schur vectors stay
    accurate where eigenvectors do not, as when eigenvalues collide.
    """
    triangle, basis, count = linalg.schur(matrix, sort=lambda real, imag: first(complex(real, imag)))
    shear = np.zeros_like(matrix)
    if 0 < count < len(matrix):
        top, rest = slice(count), slice(count, None)
        shear[top, rest] = linalg.solve_sylvester(
            triangle[top, top], -triangle[rest, rest], triangle[top, rest]
        )
    identity = np.eye(len(matrix))
    return (identity + shear) @ basis.T, basis @ (identity - shear), int(count)


def projector(matrix: Floats, values: Complexes, chosen: Iterable[int]) -> Floats:
    """[k, k] onto the `closed` set's invariant subspace, along that of the other eigenvalues."""
    inside = closed(values, chosen)
    left, right, count = separate(matrix, lambda value: int(np.abs(values - value).argmin()) in inside)
    return right[:, :count] @ left[:count]


def nearest_components(modes: Complexes, components: Floats) -> tuple[NDArray[np.intp], Floats]:
    """For each of [width, k] modes, the nearest of [width, m] unit directions, and the angle in degrees.

    A complex mode is the plane of its real and imaginary parts.
    """
    cosines = np.array(
        [np.linalg.norm(components.T @ linalg.orth(np.c_[m.real, m.imag], 1e-9), axis=1) for m in modes.T]
    )
    return cosines.argmax(1), np.degrees(np.arccos(cosines.max(1).clip(0, 1)))
