"""The estimator, its error bars and its algebra, on systems with known answers."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.optimize import minimize

from lesion.papers.spectrum.systems import EIGENVALUES, PlantedSystem, summed
from lesion.stats.koopman import modes
from lesion.stats.koopman.halves import Convergence, Halves, invariance_residual, noise_floor
from lesion.stats.koopman.matching import bottleneck, eigenvalues, matched
from lesion.stats.koopman.reduction import balance

SYSTEM = PlantedSystem()
JORDAN = block_diag([[0.7, 1], [0, 0.7]], 0.2)


def error(sample, truth=EIGENVALUES):
    return matched(truth, eigenvalues(sample.fit().transition("raw"))).max()


def halves(sample):
    return Halves.of(sample, ["raw"])["raw"]


def test_without_noise_it_finds_the_planted_system():
    sample = SYSTEM.sample(0, 400, noise=0)
    assert sample.fit().coefficients == pytest.approx(np.c_[np.ones(6), SYSTEM.B, SYSTEM.A], abs=1e-10)
    assert error(sample) < 1e-10


def test_the_residual_control_gives_the_closed_loop():
    fit = SYSTEM.sample(0, 100_000).fit()
    assert fit.transition("residual") == pytest.approx(SYSTEM.A + SYSTEM.B @ SYSTEM.K, abs=0.02)
    assert fit.slopes(fit.controls, fit.before) == pytest.approx(SYSTEM.K, abs=0.02)
    largest = np.linalg.norm(SYSTEM.K, 2)
    assert fit.excitation() == pytest.approx(1 - largest / np.hypot(largest, 1), abs=0.01)


def test_it_agrees_with_pydmd():
    peer = json.loads((Path(__file__).parents[1] / "fixtures/pydmd/dmdc.json").read_text())
    states = np.array(peer["states"])
    sample = summed(np.array(peer["writes"]), states[:-1], states[1:])
    assert error(sample, np.array(peer["eigenvalues"]) @ [1, 1j]) < 1e-6
    assert sample.fit().coefficients[:, :3] == pytest.approx(np.array(peer["B"]), abs=1e-6)


def test_a_change_of_basis_leaves_the_spectrum_and_the_residual():
    rng = np.random.default_rng(0)
    write, state, after = SYSTEM.steps(rng, 800)
    basis, shift = rng.normal(size=(6, 6)), rng.normal(size=6)
    first = summed(write, state, after)
    second = summed(write @ rng.normal(size=(3, 3)), state @ basis + shift, after @ basis + shift)
    for control in ("raw", "residual"):
        assert matched(*(eigenvalues(s.fit().transition(control)) for s in (first, second))).max() < 1e-8
    assert invariance_residual(first, first.fit()) == pytest.approx(invariance_residual(second, second.fit()))


def test_a_repeated_control_changes_nothing():
    write, state, after = SYSTEM.steps(np.random.default_rng(0), 800)
    once, twice = (summed(own, state, after).fit() for own in (write, np.c_[write, write]))
    assert twice.transition("raw") == pytest.approx(once.transition("raw"))


def test_the_residual_is_the_share_of_noise():
    sample = SYSTEM.sample(0, 50_000, noise=1)
    value, low, high, _ = invariance_residual(sample, sample.fit())
    signal = np.square(SYSTEM.A + SYSTEM.B @ SYSTEM.K).sum() + np.square(SYSTEM.B).sum()
    assert value == pytest.approx(np.sqrt(6 / (6 + signal)), rel=0.01)
    assert low < value < high < 1.03 * low


def test_the_exponent_is_minus_a_half_and_its_interval_says_so():
    samples = [SYSTEM.sample(seed, 4000) for seed in range(20)]
    slope, low, high = np.stack([Convergence.of(s, halves(s), "raw", 0).exponent() for s in samples], axis=1)
    assert slope.mean(0) == pytest.approx(-0.5, abs=0.05)
    assert ((low < -0.5) & (high > -0.5)).mean() >= 0.85


@pytest.mark.parametrize("core", [None, JORDAN, np.eye(12)], ids=["apart", "colliding", "equal"])
@pytest.mark.parametrize("robust", [False, True])
def test_discs_cover_the_truth_and_are_not_much_too_wide(core, robust):
    system, shares = PlantedSystem(core=core), []
    for seed in range(15 if robust else 60):
        found = halves(system.sample(seed, 1600, robust))
        values = eigenvalues(found.whole)
        shares += (matched(values, eigenvalues(system.A)) / found.radii(values)).tolist()
    assert np.mean(np.less(shares, 1)) >= 0.9
    assert np.mean(np.less(shares, 0.4)) < 0.75


def test_median_of_means_is_ahead_under_heavy_tails_and_level_without():
    def mean_error(robust, tails):
        return np.mean([error(SYSTEM.sample(seed, 3200, robust, tails=tails)) for seed in range(30)])

    assert mean_error(True, 1.5) < 0.7 * mean_error(False, 1.5)
    assert mean_error(True, None) < 1.1 * mean_error(False, None)


def test_the_pooled_moments_are_the_geometric_median():
    sample = PlantedSystem(core=np.eye(1)).sample(0, 320, robust=True, tails=2)
    points = sample.sums / sample.counts[:, None, None]
    best = minimize(
        lambda x: np.linalg.norm(points.reshape(16, -1) - x, axis=1).sum(), points.mean(0).ravel()
    )
    assert sample.fit().moments.ravel() == pytest.approx(best.x, abs=1e-3)


def test_the_floor_is_rarely_passed_by_chance_and_always_by_a_real_change():
    changed = PlantedSystem()
    changed.A = 1.05 * changed.A

    def differs(other, seed):
        first, second = halves(SYSTEM.sample(seed, 3200)), halves(other.sample(seed + 100, 3200))
        return matched(eigenvalues(first.whole), eigenvalues(second.whole)).mean() > noise_floor(
            first, second, 1
        )

    assert sum(differs(SYSTEM, seed) for seed in range(40)) <= 4
    assert all(differs(changed, seed) for seed in range(5))


def test_the_floor_holds_when_one_side_is_far_noisier():
    precise = halves(SYSTEM.sample(100, 320_000))
    alarms = 0
    for seed in range(40):
        rough = halves(SYSTEM.sample(seed, 3200))
        alarms += matched(eigenvalues(rough.whole), eigenvalues(precise.whole)).mean() > noise_floor(
            rough, precise, 1
        )
    assert alarms <= 4


def test_distances_against_every_pairing():
    for seed in range(10):
        ours, theirs = np.random.default_rng(seed).normal(size=(2, 5, 2)) @ [1, 1j]
        every = np.abs(ours - np.array(list(itertools.permutations(theirs))))
        assert matched(ours, theirs) == pytest.approx(every[every.sum(1).argmin()])
        assert bottleneck(ours, theirs) == pytest.approx(every.max(1).min())


def test_a_projector_is_the_outer_product_of_right_and_left_eigenvectors():
    values, vectors = modes.decompose(SYSTEM.A)
    assert values == pytest.approx(EIGENVALUES)
    assert modes.closed(values, [2]) == [1, 2]
    assert modes.projector(SYSTEM.A, values, [2]) == pytest.approx(
        vectors[:, 1:3] @ np.linalg.inv(vectors)[1:3]
    )
    assert modes.projector(SYSTEM.A, values, range(6)) == pytest.approx(np.eye(6))


def test_colliding_eigenvalues_share_a_projector():
    basis = np.random.default_rng(0).normal(size=(3, 3))
    matrix = basis @ JORDAN @ np.linalg.inv(basis)
    found = modes.projector(matrix, modes.decompose(matrix)[0], [0])
    assert found == pytest.approx(basis[:, :2] @ np.linalg.inv(basis)[:2])


def test_departure_and_angles_in_closed_form():
    assert modes.departure(np.array([[0, 1], [-1, 0]]), np.array([1j, -1j])) == 0
    assert modes.departure(np.array([[1, 2], [0, 2]]), np.array([1, 2])) == pytest.approx(2 / 3)
    found = np.array([[1, 3**0.5, 0], [1 + 1j, 0, 1 - 1j]]).T
    nearest, angles = modes.nearest_components(found, np.eye(3)[:, :2])
    assert (nearest.tolist(), angles) == ([1, 0], pytest.approx([30, 0], abs=1e-5))


@pytest.mark.parametrize("seed", range(6))
def test_the_certificate_holds_at_every_order_and_beats_the_unweighted_one(seed):
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(8, 8)) / 3, rng.normal(size=(8, 10)), rng.normal(size=(5, 8))
    root = np.linalg.qr(rng.normal(size=(10, 2)))[0] * [1, 0.3]  # Writes of rank 2, with a top variance of 1.
    weighted, unweighted = balance(a, b @ root @ root.T @ b.T, c), balance(a, b @ b.T, c)
    circle = np.exp(1j * np.linspace(0, np.pi, 400))[:, None, None]

    def response(a, b, c):
        return c @ np.linalg.solve(circle * np.eye(len(a)) - a, (b @ root)[None])

    assert weighted.n_unstable == (np.abs(np.linalg.eigvals(a)) > 1).sum()
    for order in range(max(weighted.n_unstable, 1), 9):
        left, right = weighted.left[:order], weighted.right[:, :order]
        missed = response(a, b, c) - response(left @ a @ right, left @ b, c @ right)
        worst = np.linalg.norm(missed, 2, axis=(1, 2)).max()
        assert weighted.bound(order) / 10 <= worst <= weighted.bound(order) + 1e-7
        assert order == 8 or weighted.bound(order) < 0.7 * unweighted.bound(order)


def test_an_eigenvectors_phase_does_not_depend_on_how_it_was_found():
    matrix, order = np.random.default_rng(0).normal(size=(6, 6)), [3, 0, 5, 1, 4, 2]
    values, vectors = modes.decompose(matrix)
    np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=1e-12)
    np.testing.assert_allclose(modes.decompose(matrix[order][:, order])[1], vectors[order], atol=1e-12)
