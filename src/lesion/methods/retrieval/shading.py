"""One trial, token by token, for the report."""

import numpy as np
import pandas as pd

from lesion.data.needles.trials import NEEDLE
from lesion.methods.retrieval.quiz import Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings

_HEADS = 3


def token_table(quiz: Quiz, rankings: Rankings) -> pd.DataFrame:
    """What the top heads read and write at each token of the first passed trial, over its answer's steps."""
    found, row = rankings.scores.first, rankings.scores.trials[0]
    assert found is not None
    example = quiz.examples[row]
    positions = list(range(len(example.context)))
    pieces = [
        quiz.encoder.text_after(example.context[max(n - 1, 0) : n], example.context[n : n + 1])
        for n in positions
    ]
    shared = {
        "row": row,
        "position": positions,
        "token": pieces,
        "in_needle": np.isin(positions, example.positions((NEEDLE,))),
    }
    tables = []
    for head in rankings.top(OURS, _HEADS):
        read, write = (
            x[:, rankings.heads.index(head), positions].mean(0, dtype=float)
            for x in (found.reads, found.writes)
        )
        tables.append(pd.DataFrame({"unit": str(head), **shared, "read": read, "write": write}))
    return pd.concat(tables, ignore_index=True)
