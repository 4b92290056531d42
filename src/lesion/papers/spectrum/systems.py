"""Controlled linear systems whose eigenvalues are known, and the claims that only they can test."""

import numpy as np
from scipy.linalg import block_diag

from lesion.papers.run import Reproduction
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.estimate import BlockMoments, whitening
from lesion.stats.koopman.halves import BLOCKS, Convergence, Halves
from lesion.stats.koopman.matching import Complexes, eigenvalues, matched

EIGENVALUES = np.array([1.1, 0.8 + 0.4j, 0.8 - 0.4j, 0.5, -0.1 + 0.3j, -0.1 - 0.3j])
JORDAN = 0.7 * np.eye(2) + np.eye(2, k=1)
_SAMPLES, _STEPS = 30, 8000
LADDER = {
    "as many eigenvalues, evenly spread": 1,
    "the model's eigenvalues, in a normal matrix": 1,
    "the model's matrix": 1,
    "the model's matrix, with a hundredth of the noise": 0.01,
}
"""Each planted system, with its share of the fit's own noise."""


def normal_matrix(values: Complexes) -> Floats:
    """A real matrix with these eigenvalues and orthogonal eigenvectors."""
    turns = [[[z.real, z.imag], [-z.imag, z.real]] if z.imag else z.real for z in values if z.imag >= 0]
    matrix: Floats = block_diag(*map(np.atleast_2d, turns))
    return matrix


class PlantedSystem:
    """Ψ' = AΨ + Bu + 1 + noise, with u = KΨ + noise. A is `core` in a skewed basis."""

    def __init__(self, core: Floats | None = None, skew: float = 0.5) -> None:
        rng = np.random.default_rng(0)
        core = normal_matrix(EIGENVALUES) if core is None else core
        self.size = len(core)
        basis = np.eye(self.size) + skew * np.triu(rng.normal(size=core.shape), 1)
        self.A = basis @ core @ np.linalg.inv(basis)
        self.B, self.K = 0.5 * rng.normal(size=(self.size, 3)), 0.3 * rng.normal(size=(3, self.size))

    def steps(
        self, rng: np.random.Generator, count: int, noise: float = 0.3, tails: float | None = None
    ) -> tuple[Floats, Floats, Floats]:
        """[count, ...] u, Ψ and Ψ'. `tails` makes the noise Student's t, with that many degrees."""
        state = rng.normal(size=(count, self.size)) + 0.5
        write = state @ self.K.T + rng.normal(size=(count, 3))
        errors = rng.standard_t(tails, state.shape) if tails else rng.normal(size=state.shape)
        return write, state, state @ self.A.T + write @ self.B.T + 1 + noise * errors

    def sample(
        self, seed: int, count: int, robust: bool = False, noise: float = 0.3, tails: float | None = None
    ) -> BlockMoments:
        return summed(*self.steps(np.random.default_rng([1, seed]), count, noise, tails), robust)

    def error(self, sample: BlockMoments) -> float:
        """The largest in any eigenvalue."""
        return float(matched(eigenvalues(self.A), eigenvalues(sample.fit().transition("raw"))).max())


def summed(write: Floats, state: Floats, after: Floats, robust: bool = False) -> BlockMoments:
    """The second moments that a fit is made from."""
    z = np.hstack([np.ones((len(state), 1)), write, state, after])
    return BlockMoments(
        np.array([part.T @ part for part in np.array_split(z, BLOCKS)]), state.shape[1], robust
    )


def least_error(system: PlantedSystem, count: int, noise: float = 0.3) -> float:
    """The Cramér-Rao bound on the eigenvalues' summed squared error.

    Each has the noise along its left eigenvector, over the state's spread along the right one once the
    control is known.
    """
    right, precision = np.linalg.eig(system.A)[1], np.eye(system.size) + system.K.T @ system.K
    left_norms = np.square(np.abs(np.linalg.inv(right))).sum(1)
    return float(noise**2 * left_norms @ (right.conj().T @ precision @ right).diagonal().real / count)


def eigenvalue_bound(sample: BlockMoments) -> float:
    """As the column `bound` of a spectrum."""
    fit = sample.fit()
    white = whitening(fit.covariance(fit.before, fit.before))
    vectors = np.linalg.eig(white @ fit.transition("raw") @ np.linalg.inv(white))[1]
    return float(np.linalg.cond(vectors)) * fit.error_bound("raw", sample.counts.sum())


def _exponent(sample: BlockMoments, seed: int) -> float:
    return float(Convergence.of(sample, Halves.of(sample, ["raw"])["raw"], "raw", seed).exponent()[0, 0])


def measure_ladder(run: Reproduction, fitted: Floats, count: int, noise: float) -> None:
    """From a system that suits the theorem to a model's `fitted` matrix, all with Gaussian steps."""
    size = len(fitted)
    # A sunflower's seeds fill the upper half of the unit disc evenly.
    places = np.arange(size // 2) + 0.5
    upper = np.sqrt(places / len(places)) * np.exp(1j * np.pi * (0.03 + 0.94 * (places * 0.618034 % 1)))
    rungs = (normal_matrix(upper), normal_matrix(eigenvalues(fitted)), fitted, fitted)
    for seed in range(run.seed, run.seed + _SAMPLES // 4 + 1):
        log = run.log.under("ladder", seed=seed)
        for (name, share), matrix in zip(LADDER.items(), rungs, strict=True):
            log.add(name, _exponent(PlantedSystem(matrix, 0).sample(seed, count, noise=share * noise), seed))
        for side in (size // 2, size):
            vectors = np.linalg.eig(np.random.default_rng(seed).normal(size=(side, side)))[1]
            log.add(f"condition of noise of size {side}", np.linalg.cond(vectors))


def measure(run: Reproduction) -> None:
    cores = {"apart": None, "equal": np.diag([0.7, 0.7, 0.2]), "defective": JORDAN}
    systems = {name: PlantedSystem(core) for name, core in cores.items()}
    apart = systems["apart"]
    for seed in range(run.seed, run.seed + _SAMPLES):
        log = run.log.under("synthetic", seed=seed)
        for name, system in systems.items():
            sample = system.sample(seed, _STEPS)
            log.add(f"{name} exponent", _exponent(sample, seed))
            if system is apart:
                errors = matched(EIGENVALUES, eigenvalues(sample.fit().transition("raw")))
                log.add("error over theorem", errors.max() / eigenvalue_bound(sample))
                log.add("error over bound", np.square(errors).sum() / least_error(apart, _STEPS))
        plain, robust = (apart.error(apart.sample(seed, _STEPS, use, tails=2)) for use in (False, True))
        log.add("robust gain", np.log2(plain / robust))
