"""Ablate the top heads while generating, on questions that played no part in finding them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Mean, Resample, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.engine.measure.means import mean_outputs
from lesion.methods.common.dataset import check_finite
from lesion.methods.retrieval.evidence import share_over
from lesion.methods.retrieval.quiz import Marks, Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped
from lesion.units import CONTINUATION, Kind, Target

# A mean is taken over about this many tokens.
_MEAN_TOKENS = 2048


class Ablator:
    """Replaces some heads' queries, or outputs, by their mean at every position."""

    def __init__(self, runner: Runner, kind: Kind, examples: Sequence[Example]) -> None:
        self.runner, self.kind = runner, kind
        chosen = examples[: max(2, _MEAN_TOKENS // len(examples[0].context))]
        self._mean: Mean = mean_outputs(runner, chosen, runner.model.points(kind), n_slots=2)

    def edits(self, heads: Sequence[Target]) -> Edits:
        return ablate([replace(head, kind=self.kind) for head in heads], self._mean)


def curves(
    ablator: Ablator, quiz: Quiz, rankings: Rankings, top: list[int], progress: Progress
) -> tuple[pd.DataFrame, Marks]:
    """A row for each ranking and k, after one for the intact model. The marks' first row is that too."""
    sets: dict[tuple[str, int], list[list[Target]]] = {("none", 0): [[]]}
    sets |= {(name, k): [rankings.top(name, k)] for name in (*rankings.means, "bottom") for k in top}
    sets |= {("random", k): rankings.random(k)[0] for k in top}
    marks = quiz.ask(
        ablator.runner, progress, [ablator.edits(heads) for own in sets.values() for heads in own]
    )
    owners = np.repeat(np.arange(len(sets)), [len(own) for own in sets.values()])
    bootstrap, rows = Grouped(quiz.needles, rankings.seed), []
    for place, (name, k) in enumerate(sets):
        right, rouge = (values[owners == place].mean(0) for values in (marks.right, marks.rouge))
        (accuracy, *ends), (mean, *others) = (
            share_over(right, quiz.needles),
            map(float, bootstrap.summarise(rouge)),
        )
        rows.append((name, k, accuracy, mean, *ends, *others))
    columns = [
        "ranking",
        "k",
        "accuracy",
        "rouge_l",
        "accuracy_low",
        "accuracy_high",
        "rouge_l_low",
        "rouge_l_high",
    ]
    return pd.DataFrame(rows, columns=columns), marks


def specificity(
    ablator: Ablator,
    quizzes: Mapping[str, Quiz],
    needles: pd.DataFrame,
    rankings: Rankings,
    progress: Progress,
) -> pd.DataFrame:
    """The same ablations on other tasks. `needles` is their table from `curves`.

    The dissociation is the share of the needle task that is lost, less that of the other task.
    """
    accuracy = {(row["ranking"], row["k"]): row["accuracy"] for row in needles.to_dict("records")}
    top, rows = sorted({k for _, k in accuracy} - {0}), list[dict[str, Any]]()
    for task, quiz in quizzes.items():
        means = {"needles": ablator}
        if task != "literal":
            means["own"] = Ablator(ablator.runner, ablator.kind, quiz.examples)
        cases = [(mean, k) for mean in means for k in top]
        edit_sets = [INTACT, *(means[mean].edits(rankings.top(OURS, k)) for mean, k in cases)]
        intact, *others = quiz.ask(
            ablator.runner, progress.at(f"Checking the {task} control"), edit_sets
        ).right
        for (mean, k), right in zip(cases, others, strict=True):
            with np.errstate(divide="ignore", invalid="ignore"):
                kept = right.mean() / intact.mean() if intact.any() else np.nan
                needle_kept = np.divide(accuracy[OURS, k], accuracy["none", 0])
            row = dict(
                zip(
                    ("accuracy", "accuracy_low", "accuracy_high"),
                    share_over(right, quiz.needles),
                    strict=True,
                )
            )
            rows.append(
                {"task": task, "mean": mean, "k": k, "intact": intact.mean()}
                | row
                | {"kept": kept, "dissociation": kept - needle_kept}
            )
    return pd.DataFrame(rows)


def patching_effects(
    runner: Runner, quiz: Quiz, without: Quiz, seed: int, progress: Progress
) -> dict[str, Floats]:
    """[layers] what the answer's log-probability loses when a layer's heads, where they predict it, take
    their values from the same trial without the needle. This is their effect along every path.
    """
    examples = [
        replace(e, donor=other.context) for e, other in zip(quiz.examples, without.examples, strict=True)
    ]
    layers = [Target(*point, at=(-1, CONTINUATION)) for point in runner.model.points(Kind.HEADS)]
    trials = [Intervention(INTACT), *(Intervention(ablate([layer], Resample())) for layer in layers)]
    metric = sweep.measure(runner, examples, trials, progress).metric
    check_finite(metric)
    found = Grouped(quiz.needles, seed).summarise(metric[0] - metric[1:])
    return dict(zip(("patching", "patching_low", "patching_high"), found, strict=True))
