import numpy as np
import pytest
from scipy import stats
from scipy.stats import ttest_1samp
from sklearn.metrics import roc_auc_score

from lesion.stats import ranking
from lesion.stats.bootstrap import Bootstrap
from lesion.stats.controls import matched_units
from lesion.stats.moments import Moments
from lesion.stats.outliers import outlier_level
from lesion.units import parse_units


@pytest.mark.parametrize("n", [8, 30, 1500])
def test_intervals_cover_the_true_mean(n):
    values = np.random.default_rng(0).normal(size=(1000, n))
    _, low, high = Bootstrap(range(n), seed=0).summarise(values)
    assert 0.91 <= np.mean((low < 0) & (high > 0)) <= 0.975


def test_the_simultaneous_bound_matches_students():
    values = np.random.default_rng(0).normal(size=(5, 12))
    bootstrap = Bootstrap(range(12), seed=0)
    margin = values.mean(1) - bootstrap.lower_bound(values.mean(1), bootstrap.means(values), comparisons=100)
    assert margin == pytest.approx(stats.t.isf(0.05 / 100, 11) * stats.sem(values, axis=1), rel=0.06)


@pytest.mark.parametrize("n", [14, 141, 1000])
def test_ordinary_values_rarely_hold_an_outlier_and_a_planted_one_is_seen(n):
    samples = np.random.default_rng(0).normal(size=(2000, n))
    assert 0.01 < np.mean([values.max() > outlier_level(values) for values in samples]) < 0.065
    samples[:, :2] = 12
    assert np.mean([outlier_level(values) < 12 for values in samples]) > 0.98


def test_draws_follow_their_rows():
    values, order = np.arange(6.0) ** 2, [4, 0, 5, 2, 1, 3]
    np.testing.assert_allclose(Bootstrap(order, 3).means(values[order]), Bootstrap(range(6), 3).means(values))


def test_one_row_has_no_interval():
    assert np.isnan(Bootstrap([0], 0).summarise(np.ones(1))[1:]).all()


def test_controls_overflow_to_the_nearest_layer_and_say_so():
    pool = parse_units("0.0 0.1 4.0 4.1 5.3")
    for seed in range(5):
        chosen, mismatched = matched_units(parse_units("5.0 5.1 4.2"), pool, np.random.default_rng(seed))
        assert (chosen, mismatched) == (parse_units("4.0 4.1 5.3"), 1)


def test_ranking_measures_with_ties():
    rng = np.random.default_rng(0)
    scores, known = rng.integers(6, size=40).astype(float), rng.random(40) < 0.3
    assert ranking.placements(scores, known).mean() == pytest.approx(roc_auc_score(known, scores))
    shuffles = [known[np.lexsort((rng.random(40), -scores))[:10]].sum() for _ in range(4000)]
    assert ranking.hits(scores, known, 10) == pytest.approx(np.mean(shuffles), abs=0.05)


def test_the_paired_test_counts_sign_patterns():
    assert ranking.paired_p(np.arange(1.0, 9.0), 0) == pytest.approx(2 / 2**8)
    assert ranking.paired_p(np.array([1.0, -1.0, 2.0, -2.0]), 0) == ranking.paired_p(np.zeros(5), 0) == 1


def test_moments_from_sums_give_students_p_values():
    values = np.random.default_rng(0).normal(0.3, size=(5, 12))
    moments = Moments.of_sums(values.sum(1), np.square(values).sum(1), 12, 12)
    expected = ttest_1samp(values, 0, axis=1, alternative="greater").pvalue
    np.testing.assert_allclose(moments.p_positive(), expected)
