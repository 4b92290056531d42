"""A small set of edges that keeps the behaviour, where routes cover for each other.

The paper's search cuts one route at a time in the intact model, so it drops both of two routes that can
stand in for each other. This one measures each edge given those already cut.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lesion.engine.forward.edits import INTACT, Edits
from lesion.methods.common.evaluator import Evaluator

Edge = tuple[int, int, int]
"""A layer, a source and a destination. These index the positions, and one past them is the answer."""
ENOUGH = 0.9
"""The share of the intact accuracy that a set of routes should keep."""
# The search stops above that, since what it keeps fits its own prompts better than others.
_KEPT = 0.97
_STEP = 1 / 3


def eliminate(
    sample: Evaluator, edges: Sequence[Edge], cutting: Callable[[Iterable[Edge]], Edits]
) -> list[Edge]:
    """Cut the edges that cost the metric least, a third at a time, for as long as the accuracy holds."""
    kept, cut = list(edges), list[Edge]()
    floor = _KEPT * sample.measure([INTACT]).correct.mean()
    while kept:
        left = sample.measure([cutting([*cut, edge]) for edge in kept]).metric.mean(1)
        ranked, count = [kept[i] for i in np.argsort(-left, kind="stable")], max(1, int(_STEP * len(kept)))
        while count and sample.measure([cutting(cut + ranked[:count])]).correct.mean() < floor:
            count //= 2
        if not count:
            break
        kept, cut = ranked[count:], cut + ranked[:count]
    return sorted(kept)
