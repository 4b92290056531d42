"""lesion's closed-form cross-validation beside scikit-learn's ridge in a loop, at GPT-2's width."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from sklearn import linear_model, model_selection

from lesion.methods.probes.decoding import PENALTIES, SHUFFLES
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Ridge


def timed(work: Callable[[], Floats]) -> tuple[float, Floats]:
    seconds = []
    for _ in range(5):
        start, scores = time.perf_counter(), work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), scores


def compare(n: int, n_targets: int) -> None:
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

    (fast, a), (slow, b) = timed(ours), timed(theirs)
    print(
        f"{n} rows, {n_targets} targets: {fast * 1000:.0f} ms against {slow * 1000:.0f} ms, "
        f"{slow / fast:.1f}×. Scores differ by {np.abs(a - b).max():.0e}."
    )


if __name__ == "__main__":
    for rows in (350, 2000):
        for targets in (1, 1 + SHUFFLES):
            compare(rows, targets)
