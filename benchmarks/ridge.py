"""lesion's closed-form cross-validation beside scikit-learn's ridge in a loop, at GPT-2's width."""

import numpy as np
from sklearn import linear_model, model_selection
from timing import Row, timed

from lesion.methods.probes.decoding import PENALTIES, SHUFFLES
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Ridge


def compare(n: int, n_targets: int) -> Row:
    rng = np.random.default_rng(0)
    x, splitter = rng.normal(size=(n, 768)), model_selection.KFold(5)
    y = x[:, :n_targets] + rng.normal(size=(n, n_targets))
    folds, penalties = [fold for _, fold in splitter.split(x)], PENALTIES * n

    def ours() -> Floats:
        return np.array([(errors**2).mean(0) for errors in Ridge(x).errors(y, folds, penalties)])

    def theirs() -> Floats:
        # All targets go into each fit, which is scikit-learn's fastest way.
        fits = (
            model_selection.cross_val_predict(linear_model.Ridge(p), x, y, cv=splitter) for p in penalties
        )
        return np.array([((y - predicted.reshape(y.shape)) ** 2).mean(0) for predicted in fits])

    (fast, found), (slow, expected) = timed(ours, 5), timed(theirs, 5)
    np.testing.assert_allclose(found, expected, atol=1e-8)
    job = f"Cross-validated probe, {n:,} rows, {n_targets} target{'s' * (n_targets > 1)}"
    return Row(job, fast, "scikit-learn's ridge in a loop", slow)


def rows() -> list[Row]:
    return [compare(n, targets) for n in (350, 2000) for targets in (1, 1 + SHUFFLES)]
