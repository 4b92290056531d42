"""Failed retrieval: do the top heads write less, and does amplifying them help?"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import Affine, ablate
from lesion.engine.forward.runner import Runner
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.cache import QUESTION, with_question
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.questions import QuestionSet
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.scoring import score_answers
from lesion.stats.bootstrap import Bootstrap, Floats, Grouped
from lesion.stats.shares import grouped_share

_FACTORS = (2.0, 4.0)
_FEW = 2


def rescue(
    runner: Runner,
    questions: QuestionSet,
    right: Floats,
    rankings: Rankings,
    k: int,
    options: RetrievalOptions,
) -> PartialResult:
    """`right` is [trials], for the intact model."""
    needles, passed = questions.needles, right > 0
    n_passed, n_failed = len(set(needles[passed])), len(set(needles[~passed]))
    if min(n_passed, n_failed) < _FEW:
        warning = (
            f"Failures were not studied. That needs {_FEW} held-out needles with a failed trial and {_FEW} "
            f"with a passed one, but there are {n_failed} and {n_passed}. Change --length, or add needles."
        )
        return PartialResult(warnings=[warning])
    top, at, bare = rankings.top(OURS, k), options.progress.at, options.score == "bare"
    scores = score_answers(runner, questions.examples, bare, at("Comparing failed and passed trials"))
    written = scores.locos[[rankings.heads.index(head) for head in top]].sum(0)
    sums = Grouped(needles, options.seed).means(
        np.stack([written * passed, passed, written * ~passed, ~passed])
    )
    gap = sums[0] / sums[1] - sums[2] / sums[3]
    # The smaller number of needles decides how far the interval is widened.
    low, high = Bootstrap(range(min(n_passed, n_failed)), options.seed).interval(gap)
    summary = {
        "n_failed": int((~passed).sum()),
        "score_passed": float(written[passed].mean()),
        "score_failed": float(written[~passed].mean()),
        "gap_low": float(low),
        "gap_high": float(high),
    }
    conditions = {
        (ranking, factor): [
            ablate([replace(h, at=QUESTION) for h in heads], Affine(factor)) for heads in sets
        ]
        for factor in _FACTORS
        for ranking, sets in ((OURS, [top]), ("random", rankings.random(k)[0]))
    }
    marked = list(map(with_question, questions.examples))
    amplified = questions.compare(runner, conditions, at("Amplifying the top heads"), marked)
    table = pd.DataFrame(
        {"ranking": ranking, "factor": factor}
        | grouped_share(replies.right[~passed], needles[~passed]).columns("rescued")
        | grouped_share(replies.right[passed], needles[passed]).columns("kept")
        | {"accuracy": replies.accuracy.value}
        for (ranking, factor), replies in amplified.items()
    )
    return PartialResult({"rescue": summary}, {"rescue": table})
