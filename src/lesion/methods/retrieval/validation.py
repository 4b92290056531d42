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
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval import finding
from lesion.methods.retrieval.inputs import RetrievalPrompts, TrialSet
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.questions import QuestionSet, Replies
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.estimate import Estimate
from lesion.stats.shares import grouped_share
from lesion.units import CONTINUATION, Kind, Target

# A mean is taken over about this many tokens.
_MEAN_TOKENS = 2048


class HeadAblations:
    """Replaces some heads' queries, or outputs, by their mean at every position."""

    def __init__(self, runner: Runner, kind: Kind, examples: Sequence[Example]) -> None:
        self.runner, self.kind = runner, kind
        chosen = examples[: max(2, _MEAN_TOKENS // len(examples[0].context))]
        self._mean: Mean = mean_outputs(runner, chosen, runner.model.points(kind), n_slots=2)

    def edits(self, heads: Sequence[Target]) -> Edits:
        return ablate([replace(head, kind=self.kind) for head in heads], self._mean)


def validate(
    runner: Runner,
    prompts: RetrievalPrompts,
    rankings: Rankings,
    sizes: list[int],
    detected: PartialResult,
    options: RetrievalOptions,
) -> PartialResult:
    """Ablate the top `sizes` heads on the held-out needles, the controls and the user's questions."""
    held, at = prompts.held, options.progress.at
    assert held is not None
    ablator = HeadAblations(runner, options.ablated, prompts.detecting.questions.examples)
    curves, replies = _curves(ablator, held.questions, rankings, sizes, at("Ablating on held-out needles"))
    summary = finding.judge(curves, len(held.trials)) | {"n_trials": options.trials}
    summary |= {"n_held_out": len(held.trials), "n_needles_held_out": len(set(held.questions.needles))}
    trials = held.table(replies, held_out=True, keep_text=options.keep_text)
    trials["needle_number"] += detected.summary["n_needles"]
    patched = _patching_effects(runner, held, options.seed, at("Patching each layer"))
    k, tables = summary["k"], {"ablation": curves, "layers": detected.tables["layers"].assign(**patched)}
    tables["trials"] = pd.concat([detected.tables["trials"], trials], ignore_index=True)
    if tasks := ({"literal": held.literal} if held.literal else {}) | prompts.controls:
        tables["specificity"] = _specificity(ablator, tasks, curves, rankings, options.progress)
        summary |= finding.judge_controls(tables["specificity"], k)
    if questions := prompts.questions:
        tables["questions"], _ = _curves(
            ablator, questions, rankings, sizes, at("Ablating on your questions")
        )
        rows = tables["questions"].query(f"k in (0, {k})")
        summary["questions"] = dict(zip(rows["ranking"], rows["accuracy"].tolist(), strict=True))
    mismatched = rankings.random(k)[1]
    crowded = (
        f"The top {k} heads fill their layers, so {mismatched} of each random set came from the nearest "
        "layers instead."
    )
    return PartialResult(summary, tables, [crowded] * bool(mismatched))


def _curves(
    ablator: HeadAblations, questions: QuestionSet, rankings: Rankings, sizes: list[int], progress: Progress
) -> tuple[pd.DataFrame, Replies]:
    """A row for each ranking and k, after one for the intact model. The first replies are its too."""
    sets: dict[tuple[str, int], list[list[Target]]] = {("none", 0): [[]]}
    sets |= {(name, k): [rankings.top(name, k)] for name in (*rankings.means, "bottom") for k in sizes}
    sets |= {("random", k): rankings.random(k)[0] for k in sizes}
    edit_sets = [ablator.edits(heads) for draws in sets.values() for heads in draws]
    replies = questions.ask(ablator.runner, progress, edit_sets)
    row_of = np.repeat(np.arange(len(sets)), [len(draws) for draws in sets.values()])
    bootstrap, rows = Grouped(questions.needles, rankings.seed), []
    for row, (name, k) in enumerate(sets):
        accuracy = grouped_share(replies.right[row_of == row].mean(0), questions.needles)
        mean, low, high = map(float, bootstrap.summarise(replies.rouge[row_of == row].mean(0)))
        values = {"ranking": name, "k": k, "accuracy": accuracy.value, "rouge_l": mean}
        rows.append(values | accuracy.columns("accuracy") | Estimate(mean, low, high).columns("rouge_l"))
    return pd.DataFrame(rows), replies


def _specificity(
    ablator: HeadAblations,
    tasks: Mapping[str, QuestionSet],
    curves: pd.DataFrame,
    rankings: Rankings,
    progress: Progress,
) -> pd.DataFrame:
    """The same ablations on other tasks, with the mean from the needles and from the task itself.

    The dissociation is the share of the needle task that is lost, less that of the other task.
    """
    accuracy = {(row["ranking"], row["k"]): row["accuracy"] for row in curves.to_dict("records")}
    sizes, rows = sorted({k for _, k in accuracy} - {0}), list[dict[str, Any]]()
    for task, questions in tasks.items():
        means = {"needles": ablator}
        if task != "literal":
            means["own"] = HeadAblations(ablator.runner, ablator.kind, questions.examples)
        edit_sets = {(mean, k): means[mean].edits(rankings.top(OURS, k)) for mean in means for k in sizes}
        checking = progress.at(f"Checking the {task} control")
        intact, *others = questions.ask(ablator.runner, checking, [INTACT, *edit_sets.values()]).right
        for (mean, k), right in zip(edit_sets, others, strict=True):
            with np.errstate(divide="ignore", invalid="ignore"):
                kept = right.mean() / intact.mean() if intact.any() else np.nan
                needle_kept = np.divide(accuracy[OURS, k], accuracy["none", 0])
            rows.append(
                {"task": task, "mean": mean, "k": k, "intact": intact.mean()}
                | grouped_share(right, questions.needles).columns("accuracy")
                | {"kept": kept, "dissociation": kept - needle_kept}
            )
    return pd.DataFrame(rows)


def _patching_effects(runner: Runner, held: TrialSet, seed: int, progress: Progress) -> dict[str, Floats]:
    """[layers] what the answer's log-probability loses when a layer's heads, where they predict it, take
    their values from the same trial without the needle. This is their effect along every path.
    """
    pairs = zip(held.questions.examples, held.without_needle.examples, strict=True)
    examples = [replace(example, donor=donor.context) for example, donor in pairs]
    layers = [Target(*point, at=(-1, CONTINUATION)) for point in runner.model.points(Kind.HEADS)]
    edit_sets = [INTACT, *(ablate([layer], Resample()) for layer in layers)]
    metric = sweep.measure(runner, examples, list(map(Intervention, edit_sets)), progress).metric
    check_finite(metric)
    found = Grouped(held.questions.needles, seed).summarise(metric[0] - metric[1:])
    return dict(zip(("patching", "patching_low", "patching_high"), found, strict=True))
