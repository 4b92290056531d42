"""Failed retrieval: do the top heads write less, and does amplifying them help?"""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.engine.forward.edits import Affine, ablate
from lesion.engine.forward.runner import Runner
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.cache import QUESTION, with_question
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.questions import QuestionSet
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.scoring import score_answers
from lesion.stats.bootstrap import Bootstrap, Floats, Grouped
from lesion.stats.ridge import Indices
from lesion.stats.shares import grouped_share

_FACTORS = (2.0, 4.0)
_FEW = 2


def rescue(
    runner: Runner,
    questions: QuestionSet,
    passed: NDArray[np.bool_],
    rankings: Rankings,
    k: int,
    options: RetrievalOptions,
) -> PartialResult:
    """`passed` is [trials], for the intact model."""
    n_passed, n_failed = len(set(questions.needles[passed])), len(set(questions.needles[~passed]))
    if min(n_passed, n_failed) < _FEW:
        return PartialResult(
            warnings=[
                f"Failures were not studied. That needs {_FEW} held-out needles with a failed trial and "
                f"{_FEW} with a passed one, but there are {n_failed} and {n_passed}. Change --length, or "
                "add needles."
            ]
        )
    top, at = rankings.top(OURS, k), options.progress.at
    scores = score_answers(
        runner, questions, options.score == "bare", at("Comparing failed and passed trials")
    )
    written = scores.locos[[rankings.heads.index(head) for head in top]].sum(0)
    sums = Grouped(questions.needles, rankings.seed).means(
        np.stack([written * passed, passed, written * ~passed, ~passed])
    )
    gap = sums[0] / sums[1] - sums[2] / sums[3]
    # The smaller number of needles decides how far the interval is widened.
    low, high = Bootstrap(range(min(n_passed, n_failed)), rankings.seed).interval(gap)
    summary = {
        "n_failed": int((~passed).sum()),
        "score_passed": float(written[passed].mean()),
        "score_failed": float(written[~passed].mean()),
        "gap_low": float(low),
        "gap_high": float(high),
    }
    sets = [top, *rankings.random(k)[0]]
    edit_sets = [
        ablate([replace(head, at=QUESTION) for head in heads], Affine(factor))
        for factor in _FACTORS
        for heads in sets
    ]
    questions = replace(questions, examples=[with_question(example) for example in questions.examples])
    after = questions.ask(runner, at("Amplifying the top heads"), edit_sets).right
    return PartialResult({"rescue": summary}, {"rescue": _amplified(after, passed, questions.needles)})


def _amplified(after: Floats, passed: NDArray[np.bool_], needles: Indices) -> pd.DataFrame:
    """`after` is [edit sets, trials]: for each factor, the top heads and then the random sets."""
    return pd.DataFrame(
        {"ranking": ranking, "factor": factor}
        | grouped_share(right[~passed], needles[~passed]).columns("rescued")
        | grouped_share(right[passed], needles[passed]).columns("kept")
        | {"accuracy": float(right.mean())}
        for factor, by_set in zip(_FACTORS, np.split(after, len(_FACTORS)), strict=True)
        for ranking, right in ((OURS, by_set[0]), ("random", by_set[1:].mean(0)))
    )
