"""Sampling error, from fits on disjoint parts of the sample.

The 16 blocks are halved in the 15 ways of a Hadamard matrix (balanced repeated replication, McCarthy 1969).
To first order, each half's departure from the whole is an uncorrelated draw of the whole's own error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import hadamard
from scipy.special import stdtrit

from lesion.stats.bootstrap import LEVEL, Floats
from lesion.stats.koopman.estimate import BlockMoments, Fit, whitening
from lesion.stats.koopman.matching import Complexes, bottleneck, eigenvalues, matched, offsets
from lesion.stats.seeds import stream

BLOCKS = 16
MEASURES = ("largest", "mean", "bottleneck", "matrix")
"""Three distances between spectra, and one between the matrices, which needs no pairing of eigenvalues."""
# With fewer tokens for each regressor, error is inflated beyond M^−1/2, and the curve looks too steep.
TOKENS_A_REGRESSOR = 4
# Distances below this come from float32 alone.
_ROUNDING = 1e-6
_SPLITS = [
    (np.flatnonzero(row > 0).tolist(), np.flatnonzero(row < 0).tolist()) for row in hadamard(BLOCKS)[1:]
]


@dataclass(frozen=True)
class Halves:
    """The fit on all blocks, and on each half of every split."""

    whole: Floats
    """[size, size] the transition matrix of the whole sample."""
    parts: Floats
    """[splits, 2, size, size] that of each half."""

    @classmethod
    def of(cls, sample: BlockMoments, controls: Sequence[str]) -> dict[str, "Halves"]:
        """For each control, `raw` or `residual`."""
        fits = map(sample.fit, [None, *(half for split in _SPLITS for half in split)])
        found = np.array([[fit.transition(control) for control in controls] for fit in fits]).swapaxes(0, 1)
        return {
            control: cls(matrices[0], matrices[1:].reshape(-1, 2, *matrices[0].shape))
            for control, matrices in zip(controls, found, strict=True)
        }

    @cached_property
    def spectra(self) -> Complexes:
        """[splits, 2, size]."""
        return eigenvalues(self.parts)

    def radii(self, values: Complexes) -> Floats:
        """Of a 95% disc around each of the whole's eigenvalues.

        It is Student's radius for an error along one line, which is cautious for a complex eigenvalue.
        Eigenvalues that collide move out of proportion, so it is at least the largest move in any half.
        Noise also pushes them apart, so the halves' mean move is added, as the estimate of that bias.
        """
        moves = np.array([offsets(values, half) for split in self.spectra for half in split])
        sizes, factor = np.abs(moves), -stdtrit(len(self.parts) - 1, (1 - LEVEL) / 2)
        spread = np.maximum(factor * np.sqrt(np.square(sizes).mean(0)), sizes.max(0))
        return np.asarray(spread + np.abs(moves.mean(0)), float)

    def chance(self) -> Floats:
        """[splits] draws of the mean matched distance between two independent samples of the whole's size.

        Two halves are √2 further apart than that, so they are drawn in towards the whole.
        """
        apart = (self.parts[:, 0] - self.parts[:, 1]) / 8**0.5
        pairs = zip(eigenvalues(self.whole + apart), eigenvalues(self.whole - apart), strict=True)
        return np.array([matched(*pair).mean() for pair in pairs])


def noise_floor(first: Halves, second: Halves, comparisons: int) -> float:
    """The distance that sampling alone exceeds one time in 20, anywhere among that many comparisons."""
    # The two may come from one text, so their draws are not counted as twice the evidence.
    draws = np.log(np.maximum([first.chance(), second.chance()], _ROUNDING))
    # Independent errors add in squares, so the noisier side decides.
    squares = np.exp(2 * draws.mean(1))
    spread = np.sqrt(np.average(draws.var(1, ddof=1), weights=squares))
    count = draws.shape[1]
    reach = -stdtrit(count - 1, (1 - LEVEL) / comparisons) * np.sqrt(1 + 1 / count)
    return float(np.sqrt(squares.mean()) * np.exp(reach * spread))


@dataclass(frozen=True)
class Convergence:
    """Distances between the spectra of disjoint parts, at several sizes of part."""

    tokens: list[float]
    distances: list[Floats]
    """[pairs, MEASURES] for each size."""

    @classmethod
    def of(cls, sample: BlockMoments, halves: Halves, control: str, seed: int) -> "Convergence":
        block, distances = float(sample.counts.mean()), {}
        for size in (1, 2, 4):
            if size * block >= TOKENS_A_REGRESSOR * (sample.sums.shape[1] - sample.size):
                deals = [stream(seed, f"parts of {size}", deal).permutation(BLOCKS) for deal in range(size)]
                parts = np.reshape(deals, (-1, size)).tolist()
                found = np.array([sample.fit(part).transition(control) for part in parts])
                pairs = found.reshape(-1, 2, *halves.whole.shape)
                distances[size] = _distances(pairs, eigenvalues(pairs))
        distances[BLOCKS // 2] = _distances(halves.parts, halves.spectra)
        return cls([size * block for size in distances], list(distances.values()))

    @classmethod
    def pooled(cls, curves: Sequence["Convergence"]) -> "Convergence":
        """The geometric mean, pair by pair, of curves from one set of blocks, at their common sizes."""
        sizes = range(-min(len(curve.tokens) for curve in curves), 0)
        logs = [np.log(np.maximum([curve.distances[size] for curve in curves], 1e-12)) for size in sizes]
        return cls([curves[0].tokens[size] for size in sizes], [np.exp(log.mean(0)) for log in logs])

    def curve(self) -> tuple[Floats, Floats]:
        """[sizes, MEASURES] the mean of the distances' logs, and its standard error."""
        logs = [np.log(np.maximum(at_size, 1e-12)) for at_size in self.distances]
        errors = [at_size.std(0, ddof=1) / np.sqrt(len(at_size)) for at_size in logs]
        return np.array([at_size.mean(0) for at_size in logs]), np.array(errors)

    def exponent(self) -> Floats:
        """[3, MEASURES] the slope of log distance in log tokens, and its interval. NaN with one size."""
        if len(self.tokens) < 2:
            return np.full((3, len(MEASURES)), np.nan)
        centred = np.log(self.tokens) - np.log(self.tokens).mean()
        weights, (means, errors) = centred / (centred @ centred), self.curve()
        margin = -stdtrit(BLOCKS - 1, (1 - LEVEL) / 2) * np.sqrt(weights**2 @ errors**2)
        return np.array([weights @ means + side * margin for side in (0, -1, 1)])


def _distances(matrices: Floats, spectra: Complexes) -> Floats:
    """[pairs, 2, ...] each → [pairs, MEASURES]."""
    gaps = np.array([matched(*pair) for pair in spectra])
    apart = np.linalg.norm(matrices[:, 0] - matrices[:, 1], axis=(1, 2)) / np.sqrt(spectra.shape[2])
    return np.column_stack([gaps.max(1), gaps.mean(1), [bottleneck(*pair) for pair in spectra], apart])


def invariance_residual(sample: BlockMoments, whole: Fit) -> tuple[float, float, float, float]:
    """‖Ψ' − AΨ − Bu‖ / ‖Ψ' − its mean‖, whitened, with each half predicted from the other.

    Also its interval over blocks, and the same ratio for the guess Ψ' = Ψ.
    """
    size, white = sample.size, whitening(whole.covariance(whole.before, whole.before))
    unchanged = np.hstack([-white, white])
    missed, spread, moved = np.zeros((3, BLOCKS))
    for used, held_out in (_SPLITS[0], _SPLITS[0][::-1]):
        fit = sample.fit(used)
        errors = white @ np.hstack([-fit.coefficients, np.eye(size)])
        centred = white @ np.hstack([-fit.moments[fit.after, :1], np.eye(size)])
        ends, form = np.ix_(*[[0, *range(-size, 0)]] * 2), errors.T @ errors
        for block in held_out:
            sums = sample.sums[block]
            missed[block] = np.vdot(form, sums)
            spread[block] = np.vdot(centred @ sums[ends], centred)
            moved[block] = np.vdot(unchanged @ sums[-2 * size :, -2 * size :], unchanged)
    total = max(spread.sum(), 1e-300)
    ratio = missed.sum() / total
    margin = (
        -stdtrit(BLOCKS - 1, (1 - LEVEL) / 2) * (missed - ratio * spread).std(ddof=1) * BLOCKS**0.5 / total
    )
    value, low, high, baseline = np.sqrt(
        np.maximum([ratio, ratio - margin, ratio + margin, moved.sum() / total], 0)
    )
    return float(value), float(low), float(high), float(baseline)
