"""The estimator on systems with known eigenvalues."""

import numpy as np

from lesion.papers.spectrum.systems import EIGENVALUES, PlantedSystem
from lesion.stats.koopman.halves import Convergence, Halves
from lesion.stats.koopman.matching import eigenvalues, matched

SEEDS = range(2000, 2300)
CORES = {
    "6 apart": None,
    "32 crowded": np.diag(np.linspace(0.9, 1.1, 32)),
    "12 equal": np.eye(12),
    "a Jordan block of 2": 0.7 * np.eye(2) + np.eye(2, k=1),
    "a Jordan block of 3": 0.7 * np.eye(3) + np.eye(3, k=1),
}

for name, core in CORES.items():
    system, covered, slopes = PlantedSystem(core=core), [], []
    for seed in SEEDS[:60] if system.size > 6 else SEEDS:
        sample = system.sample(seed, 8000)
        halves = Halves.of(sample, ["raw"])["raw"]
        values = eigenvalues(halves.whole)
        covered += list(matched(values, eigenvalues(system.A)) < halves.radii(values))
        slopes.append(Convergence.of(sample, halves, "raw", seed).exponent()[:, 0])
    slope, low, high = np.transpose(slopes)
    print(
        f"{name}: discs cover {np.mean(covered):.1%}; exponent {slope.mean():.3f}, whose interval holds that "
        f"in {np.mean((low < slope.mean()) & (slope.mean() < high)):.0%} of samples"
    )

for tails in (None, 3, 2, 1.5):
    errors = [
        [
            matched(
                EIGENVALUES,
                eigenvalues(PlantedSystem().sample(seed, 8000, robust, tails=tails).fit().transition("raw")),
            ).max()
            for robust in (False, True)
        ]
        for seed in SEEDS
    ]
    plain, robust = np.mean(errors, 0)
    print(f"Noise with {tails or 'endless'} degrees: median of means errs {robust / plain:.2f}× as much")
