"""KV-cache compression: the top groups keep the whole haystack, and the rest its two ends."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.needles.trials import HAYSTACK
from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import Edits, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.capture import seen_keys
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.finding import FEWEST_PASSED
from lesion.methods.retrieval.questions import QuestionSet
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.units import CONTINUATION, Kind, Place, Target

FIRST, RECENT = 4, 8
_SHARES = (0, 0.05, 0.1, 0.25, 0.5)
_ENOUGH = 0.9
QUESTION: Place = ("question", CONTINUATION)


def _haystack_end(example: Example) -> int:
    return dict(example.spans)[HAYSTACK][-1] + 1


def with_question(example: Example) -> Example:
    """With a span for all that follows the haystack."""
    question = tuple(range(_haystack_end(example), len(example.context)))
    return replace(example, spans=(*example.spans, ("question", question)))


def check_groups(model: Model) -> None:
    if obstacle := model.anatomy.uneven:
        raise LesionError(
            f"The cache of {quote(model.name, 200)} cannot be cut by group, because {obstacle}."
        )


def compress(runner: Runner, questions: QuestionSet, rankings: Rankings, progress: Progress) -> PartialResult:
    """The cache is cut once the haystack is read, before the question is."""
    model = runner.model
    total = len(model.attention_layers) * model.anatomy.n_kv_heads
    counts = sorted({round(part * total) for part in _SHARES})
    by_head = {name: rankings.means[name] for name in (OURS, "attention")} | {"both": rankings.need}
    orders = {name: rankings.order(rankings.by_group(values)) for name, values in by_head.items()}
    orders["random"] = stream(rankings.seed, "random groups").permutation(total).tolist()
    # For each ranking and budget: the groups that evict, and the budget whose span they lose.
    evicting = {(name, n): (order[n:], 0) for name, order in orders.items() for n in counts}
    evicting |= {("uniform", n): (list(range(total)), n) for n in counts} | {("none", total): ([], 0)}
    conditions = {key: [_evicting(model, groups, f"evicted_{n}")] for key, (groups, n) in evicting.items()}
    examples = [_with_evicted(with_question(example), counts, total) for example in questions.examples]
    replies = questions.compare(runner, conditions, progress.at("Compressing the cache"), examples)
    stored, evicted = _stored(runner, examples, counts)
    table = pd.DataFrame(
        {"ranking": name, "n_groups": n, "kept": float(1 - evicted[budget][groups].sum() / stored)}
        | replies[name, n].accuracy.columns("accuracy")
        for (name, n), (groups, budget) in evicting.items()
    )
    needed = {name: least_needed(table, name) for name in (*orders, "uniform")}
    keep_whole = {
        str(n): np.isin(np.arange(total), orders["both"][:n]).reshape(-1, model.anatomy.n_kv_heads).tolist()
        for n in counts[1:]
    }
    masks = {"first_tokens": FIRST, "recent_tokens": RECENT, "keep_whole": keep_whole}
    summary = {"cache": needed if replies["none", total].right.sum() >= FEWEST_PASSED else None}
    return PartialResult(summary, {"cache": table}) | export(rankings, masks)


def least_needed(table: pd.DataFrame, ranking: str) -> float:
    """The least share kept that is enough, and above which none falls short."""
    enough = table["accuracy"] >= _ENOUGH * table["accuracy"][table["ranking"] == "none"].item()
    ranked = table["ranking"].isin([ranking, "none"])
    short = max(table["n_groups"][ranked & ~enough], default=-1)
    return float(table["kept"][ranked & (table["n_groups"] > short)].min())


def _stored(runner: Runner, examples: list[Example], counts: list[int]) -> tuple[int, dict[int, Floats]]:
    """The entries of the whole cache, and for each budget the [KV groups] entries that it would evict.

    A layer with a sliding window stores only what the question's first token can still see.
    """
    ends, n_kv_heads = sorted(set(map(_haystack_end, examples))), runner.model.anatomy.n_kv_heads
    seen = dict(zip(ends, seen_keys(runner, ends).swapaxes(0, 1), strict=True))
    stored, evicted = 0, {n: np.zeros(len(runner.model.attention_layers) * n_kv_heads) for n in counts}
    for example in examples:
        keys = seen[end := _haystack_end(example)]
        stored += int(keys[:, :end].sum()) * n_kv_heads
        for n in counts:
            evicted[n] += keys[:, example.positions((f"evicted_{n}",))].sum(1).repeat(n_kv_heads)
    return stored, evicted


def _with_evicted(example: Example, counts: list[int], total: int) -> Example:
    """For each budget, the positions that go if it is spread evenly as a longer recent window."""
    middle = range(FIRST, _haystack_end(example) - RECENT)
    spans = [(f"evicted_{n}", tuple(middle[: round(len(middle) * (1 - n / total))])) for n in counts]
    return replace(example, spans=(*example.spans, *spans))


def _evicting(model: Model, groups: list[int], span: str) -> Edits:
    """Hide the span from the question's queries, in these KV groups."""
    routes, size = list[Target](), model.n_heads // model.anatomy.n_kv_heads
    for row, layer in enumerate(model.attention_layers):
        heads = [head for head in range(model.n_heads) if (row * model.n_heads + head) // size in groups]
        indices = [None] if len(heads) == model.n_heads else heads
        routes += [Target(layer, Kind.ROUTE, head, QUESTION, (span,)) for head in indices]
    return ablate(routes, Zero())


def export(rankings: Rankings, masks: dict[str, Any] | None = None) -> PartialResult:
    """Files for KV-cache tools. HeadKV needs every head, layer by layer, and no negative score."""
    means = rankings.need.tolist()
    scores = {f"{head.layer}-{head.index}": [mean] for head, mean in zip(rankings.heads, means, strict=True)}
    files = {"head_scores.json": scores} | ({"kv_mask.json": masks} if masks else {})
    return PartialResult(subfolders={"export": partial(_write, files)})


def _write(files: dict[str, dict[str, Any]], folder: Path) -> None:
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content) + "\n", encoding="utf-8")
