"""Ablate the top heads while generating, on questions that played no part in finding them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT, Edits, Intervention, Resample, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.engine.measure.means import mean_outputs
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval import finding
from lesion.methods.retrieval.cache import compress
from lesion.methods.retrieval.inputs import RetrievalPrompts, TrialSet
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.questions import QuestionSet, Replies
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.rescue import rescue
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.estimate import Estimate
from lesion.units import CONTINUATION, Kind, Target

# A mean is taken over about this many tokens.
_MEAN_TOKENS = 2048
_NONE = ("none", 0)
"""The ranking and k of the intact model."""
Ablation = Callable[[Sequence[Target]], Edits]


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
    ablation = _mean_ablation(runner, options.ablated, prompts.detecting.questions)
    sets = {(name, k): [rankings.top(name, k)] for name in (*rankings.means, "bottom") for k in sizes}
    sets |= {("random", k): rankings.random(k)[0] for k in sizes}
    conditions = {_NONE: [INTACT]} | {key: list(map(ablation, draws)) for key, draws in sets.items()}
    replies = held.questions.compare(runner, conditions, at("Ablating on held-out needles"))
    curves = _curves(replies, held.questions, options.seed)
    summary = finding.judge(curves, len(held.trials)) | {"n_trials": options.trials}
    summary |= {"n_held_out": len(held.trials), "n_needles_held_out": len(set(held.questions.needles))}
    trials = held.table(replies[_NONE], held_out=True, keep_text=options.keep_text)
    trials["needle_number"] += detected.summary["n_needles"]
    patched = _patching_effects(runner, held, options.seed, at("Patching each layer"))
    k, tables = summary["k"], {"ablation": curves, "layers": detected.tables["layers"].assign(**patched)}
    tables["trials"] = pd.concat([detected.tables["trials"], trials], ignore_index=True)
    if tasks := ({"literal": held.literal} if held.literal else {}) | prompts.controls:
        tables["specificity"] = _specificity(runner, ablation, tasks, curves, rankings, options)
        summary |= finding.judge_controls(tables["specificity"], k)
    if questions := prompts.questions:
        asked = questions.compare(runner, conditions, at("Ablating on your questions"))
        tables["questions"] = _curves(asked, questions, options.seed)
        summary["questions"] = {name: asked[name, n].accuracy.value for name, n in asked if n in (0, k)}
    mismatched = rankings.random(k)[1]
    crowded = (
        f"The top {k} heads fill their layers, so {mismatched} of each random set came from the nearest "
        "layers instead."
    )
    part = PartialResult(summary, tables, [crowded] * bool(mismatched))
    if options.cache:
        part |= compress(runner, held.questions, rankings, options.progress)
    if options.rescue:
        part |= rescue(runner, held.questions, replies[_NONE].right, rankings, k, options)
    return part


def _mean_ablation(runner: Runner, kind: Kind, questions: QuestionSet) -> Ablation:
    """Replaces some heads' queries, or outputs, by their mean on these questions, at every position."""
    chosen = questions.examples[: max(2, _MEAN_TOKENS // len(questions.examples[0].context))]
    mean = mean_outputs(runner, chosen, runner.model.points(kind), n_slots=2)
    return lambda heads: ablate([replace(head, kind=kind) for head in heads], mean)


def _curves(replies: Mapping[tuple[str, int], Replies], questions: QuestionSet, seed: int) -> pd.DataFrame:
    """A row for each ranking and k."""
    bootstrap, rows = Grouped(questions.needles, seed), []
    for (name, k), found in replies.items():
        rouge = Estimate.of(found.rouge.mean(), bootstrap.means(found.rouge), bootstrap)
        values = {"ranking": name, "k": k, "accuracy": found.accuracy.value, "rouge_l": rouge.value}
        rows.append(values | found.accuracy.columns("accuracy") | rouge.columns("rouge_l"))
    return pd.DataFrame(rows)


def _specificity(
    runner: Runner,
    ablation: Ablation,
    tasks: Mapping[str, QuestionSet],
    curves: pd.DataFrame,
    rankings: Rankings,
    options: RetrievalOptions,
) -> pd.DataFrame:
    """The same ablations on other tasks, with the mean from the needles and from the task itself.

    The dissociation is the share of the needle task that is lost, less that of the other task.
    """
    accuracy, rows = curves.set_index(["ranking", "k"])["accuracy"], []
    needles_kept = accuracy[OURS] / accuracy[_NONE]
    for task, questions in tasks.items():
        means = {"needles": ablation}
        if task != "literal":
            means["own"] = _mean_ablation(runner, options.ablated, questions)
        edits = {
            (mean, k): [means[mean](rankings.top(OURS, k))] for mean in means for k in needles_kept.index
        }
        checking = options.progress.at(f"Checking the {task} control")
        replies = questions.compare(runner, {_NONE: [INTACT]} | edits, checking)
        intact = replies.pop(_NONE).accuracy.value
        for (mean, k), found in replies.items():
            kept = found.accuracy.value / intact if intact else np.nan
            row = {"task": task, "mean": mean, "k": k, "intact": intact} | found.accuracy.columns("accuracy")
            rows.append(row | {"kept": kept, "dissociation": kept - needles_kept[k]})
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
