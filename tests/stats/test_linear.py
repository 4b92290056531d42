import numpy as np
import pytest
from scipy import linalg, stats
from sklearn import linear_model, model_selection

from lesion.stats.bootstrap import Grouped
from lesion.stats.erasure import Eraser
from lesion.stats.ridge import Ridge


@pytest.mark.parametrize(("n", "width"), [(40, 90), (90, 30), (200, 6)])
def test_the_closed_form_is_scikit_learns_cross_validation(n, width):
    rng = np.random.default_rng(n)
    x, y = 3 + rng.normal(size=(n, width)), rng.normal(size=(n, 3))
    x[:, 0] = x[:, 1]
    splits = list(model_selection.GroupKFold(4).split(x, groups=rng.integers(9, size=n)))
    ridge, penalties = Ridge(x), (0.01, 1, 300)
    for penalty, errors in zip(
        penalties, ridge.errors(y, [own for _, own in splits], penalties), strict=True
    ):
        peer = linear_model.Ridge(penalty)
        np.testing.assert_allclose(
            y - errors, model_selection.cross_val_predict(peer, x, y, cv=splits), atol=1e-8
        )
        np.testing.assert_allclose(ridge.weights(y, penalty), peer.fit(x, y).coef_.T, atol=1e-8)


def test_the_eraser_is_leace():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(300, 2))
    x = 1 + z @ rng.normal(size=(2, 6)) + rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6))
    eraser = Eraser(x, z, Ridge(x).weights(z, 0), np.zeros((300, 0)))
    covariance = np.cov(x.T, z.T)
    whiten = linalg.inv(linalg.sqrtm(covariance[:6, :6]))
    basis = linalg.orth(whiten @ covariance[:6, 6:])
    expected = x - (x - x.mean(0)) @ (linalg.inv(whiten) @ basis @ basis.T @ whiten).T
    np.testing.assert_allclose(x + eraser.change(-eraser.read(x)), expected, atol=1e-8)
    np.testing.assert_allclose(np.cov(expected.T, z.T)[:6, 6:], 0, atol=1e-8)


def test_chance_has_the_spread_of_the_directions_sampling_error():
    rng = np.random.default_rng(0)
    z, x = rng.choice([-1.0, 1.0], (400, 1)), rng.normal(size=(400, 2)) * [1, 5]
    eraser = Eraser(x + z, z, np.ones((2, 1)), np.zeros((400, 0)))
    spread = eraser.chance(np.ones((3000, 1)), np.arange(400), rng).std(0)
    assert spread == pytest.approx(np.array([1, 5]) / 400**0.5, rel=0.12)


def test_copies_in_a_group_are_no_new_evidence():
    values = np.random.default_rng(0).normal(size=30)
    _, low, high = Grouped(np.tile(np.arange(30), 8), 0).summarise(np.tile(values, 8))
    assert [low, high] == pytest.approx(list(stats.ttest_1samp(values, 0).confidence_interval()), abs=0.04)
