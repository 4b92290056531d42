"""Failed retrieval: do the top heads write less, and does amplifying them help?"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.engine.edits import Affine, ablate
from lesion.engine.runner import Runner
from lesion.methods.part import Part
from lesion.methods.retrieval.cache import QUESTION, with_question
from lesion.methods.retrieval.quiz import Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.scoring import score_answers
from lesion.progress import Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.shares import share

_FACTORS = (2.0, 4.0)
_FEW = 2


def rescue(
    runner: Runner, quiz: Quiz, right: Floats, rankings: Rankings, k: int, bare: bool, progress: Progress
) -> Part:
    """`right` is [trials], for the intact model."""
    passed = right > 0
    if min(passed.sum(), (~passed).sum()) < _FEW:
        return Part(
            warnings=[
                f"Failures were not studied, since {(~passed).sum()} of the {len(right)} held-out trials "
                f"failed. That needs {_FEW} failed and {_FEW} passed. Change --length or raise --trials."
            ]
        )
    top = rankings.top(OURS, k)
    scores = score_answers(runner, quiz, bare, progress.at("Comparing failed and passed trials")).locos
    written = scores[[rankings.heads.index(head) for head in top]].sum(0)
    samples = [Bootstrap(np.flatnonzero(side).tolist(), rankings.seed) for side in (passed, ~passed)]
    gap = samples[0].means(written[passed]) - samples[1].means(written[~passed])
    # The smaller side decides how far the interval is widened.
    low, high = samples[int(passed.mean() > 0.5)].interval(gap)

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
        rows.append((*case, *share(own[~passed]), *share(own[passed]), float(own.mean())))
    columns = [f"{name}{end}" for name in ("rescued", "kept") for end in ("", "_low", "_high")]
    summary = {
        "n_failed": int((~passed).sum()),
        "score_passed": float(written[passed].mean()),
        "score_failed": float(written[~passed].mean()),
        "gap_low": float(low),
        "gap_high": float(high),
    }
    return Part(
        {"rescue": summary},
        {"rescue": pd.DataFrame(rows, columns=["ranking", "factor", *columns, "accuracy"])},
    )
