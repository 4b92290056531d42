"""Failed retrieval: do the top heads write less, and does amplifying them help?"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import Affine, ablate
from lesion.engine.forward.runner import Runner
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.cache import QUESTION, with_question
from lesion.methods.retrieval.evidence import share_over
from lesion.methods.retrieval.quiz import Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.scoring import score_answers
from lesion.progress import Progress
from lesion.stats.bootstrap import Bootstrap, Floats, Grouped

_FACTORS = (2.0, 4.0)
_FEW = 2


def rescue(
    runner: Runner, quiz: Quiz, right: Floats, rankings: Rankings, k: int, bare: bool, progress: Progress
) -> PartialResult:
    """`right` is [trials], for the intact model."""
    passed = right > 0
    n_passed, n_failed = (len(set(quiz.needles[side])) for side in (passed, ~passed))
    if min(n_passed, n_failed) < _FEW:
        return PartialResult(
            warnings=[
                f"Failures were not studied. That needs {_FEW} held-out needles with a failed trial and "
                f"{_FEW} with a passed one, but there are {n_failed} and {n_passed}. Change --length, or "
                "add needles."
            ]
        )
    top = rankings.top(OURS, k)
    scores = score_answers(runner, quiz, bare, progress.at("Comparing failed and passed trials")).locos
    written = scores[[rankings.heads.index(head) for head in top]].sum(0)
    sums = Grouped(quiz.needles, rankings.seed).means(
        np.stack([written * passed, passed, written * ~passed, ~passed])
    )
    gap = sums[0] / sums[1] - sums[2] / sums[3]
    # The smaller side decides how far the interval is widened.
    low, high = Bootstrap(range(min(n_passed, n_failed)), rankings.seed).interval(gap)

    sets = {OURS: [top], "random": rankings.random(k)[0]}
    cases = [(name, factor) for factor in _FACTORS for name, own in sets.items() for _ in own]
    edit_sets = [
        ablate([replace(head, at=QUESTION) for head in heads], Affine(factor))
        for factor in _FACTORS
        for own in sets.values()
        for heads in own
    ]
    quiz = replace(quiz, examples=[with_question(example) for example in quiz.examples])
    after, rows = quiz.ask(runner, progress.at("Amplifying the top heads"), edit_sets).right, []
    for case in dict.fromkeys(cases):
        own = after[[other == case for other in cases]].mean(0)
        rescued, kept = (share_over(own[side], quiz.needles[side]) for side in (~passed, passed))
        rows.append((*case, *rescued, *kept, float(own.mean())))
    columns = [f"{name}{end}" for name in ("rescued", "kept") for end in ("", "_low", "_high")]
    summary = {
        "n_failed": int((~passed).sum()),
        "score_passed": float(written[passed].mean()),
        "score_failed": float(written[~passed].mean()),
        "gap_low": float(low),
        "gap_high": float(high),
    }
    return PartialResult(
        {"rescue": summary},
        {"rescue": pd.DataFrame(rows, columns=["ranking", "factor", *columns, "accuracy"])},
    )
