"""KV-cache compression: the top groups keep the whole haystack, and the rest its two ends."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.needles.trials import HAYSTACK
from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.capture import seen_keys
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.evidence import share_over
from lesion.methods.retrieval.finding import FEWEST_PASSED
from lesion.methods.retrieval.quiz import Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.units import CONTINUATION, Kind, Place, Target

FIRST, RECENT = 4, 8
_SHARES = (0, 0.05, 0.1, 0.25, 0.5)
_ENOUGH = 0.9
QUESTION: Place = ("question", CONTINUATION)


def with_question(example: Example) -> Example:
    """With a span for all that follows the haystack."""
    end = dict(example.spans)[HAYSTACK][-1] + 1
    return replace(example, spans=(*example.spans, ("question", tuple(range(end, len(example.context))))))


def compress(
    runner: Runner, quiz: Quiz, rankings: Rankings, progress: Progress
) -> tuple[PartialResult, dict[str, Any]]:
    """Also gives the masks. The cache is cut once the haystack is read, before the question is."""
    model = runner.model
    total = model.n_layers * model.anatomy.n_kv_heads
    counts = sorted({round(part * total) for part in _SHARES})
    orders = {name: rankings.order(rankings.by_group(rankings.means[name])) for name in (OURS, "attention")}
    orders["random"] = stream(rankings.seed, "random groups").permutation(total).tolist()
    cases = {
        (name, n): _evicting(runner, order[n:], "evicted_0") for name, order in orders.items() for n in counts
    }
    cases |= {("uniform", n): _evicting(runner, list(range(total)), f"evicted_{n}") for n in counts}

    examples = [_with_evicted(with_question(example), counts, total) for example in quiz.examples]
    distinct = list(dict.fromkeys([INTACT, *cases.values()]))
    right = dict(
        zip(distinct, replace(quiz, examples=examples).ask(runner, progress, distinct).right, strict=True)
    )
    stored, evicted = _stored(runner, examples, counts)

    def kept(name: str, n: int) -> float:
        lost = evicted[n] if name == "uniform" else evicted[0][orders[name][n:]]
        return float(1 - lost.sum() / stored)

    rows = [
        (name, n, kept(name, n), *share_over(right[edits], quiz.needles))
        for (name, n), edits in cases.items()
    ]
    rows.append(("none", total, 1.0, *share_over(right[INTACT], quiz.needles)))
    table = pd.DataFrame(
        rows, columns=["ranking", "n_groups", "kept", "accuracy", "accuracy_low", "accuracy_high"]
    )
    needed = {name: least_needed(table, name) for name in (*orders, "uniform")}
    masks = {
        "first_tokens": FIRST,
        "recent_tokens": RECENT,
        "keep_whole": {
            str(n): np.isin(np.arange(total), orders[OURS][:n]).reshape(model.n_layers, -1).tolist()
            for n in counts[1:]
        },
    }
    return PartialResult(
        {"cache": needed if right[INTACT].sum() >= FEWEST_PASSED else None}, {"cache": table}
    ), masks


def least_needed(table: pd.DataFrame, ranking: str) -> float:
    """The least share kept that is enough, and above which none falls short."""
    enough = table["accuracy"] >= _ENOUGH * table["accuracy"][table["ranking"] == "none"].item()
    own = table["ranking"].isin([ranking, "none"])
    short = max(table["n_groups"][own & ~enough], default=-1)
    return float(table["kept"][own & (table["n_groups"] > short)].min())


def _stored(runner: Runner, examples: list[Example], counts: list[int]) -> tuple[int, dict[int, Floats]]:
    """The entries of the whole cache, and for each budget the [KV groups] entries that it would evict.

    A layer with a sliding window stores only what the question's first token can still see.
    """
    spans, n_kv_heads = [dict(example.spans) for example in examples], runner.model.anatomy.n_kv_heads
    ends = sorted({own[HAYSTACK][-1] + 1 for own in spans})
    seen = dict(zip(ends, seen_keys(runner, ends).swapaxes(0, 1), strict=True))
    stored, evicted = 0, {n: np.zeros(runner.model.n_layers * n_kv_heads) for n in counts}
    for own in spans:
        keys = seen[end := own[HAYSTACK][-1] + 1]
        stored += int(keys[:, :end].sum()) * n_kv_heads
        for n in counts:
            evicted[n] += keys[:, list(own[f"evicted_{n}"])].sum(1).repeat(n_kv_heads)
    return stored, evicted


def _with_evicted(example: Example, counts: list[int], total: int) -> Example:
    """For each budget, the positions that go if it is spread evenly as a longer recent window."""
    middle = range(FIRST, dict(example.spans)[HAYSTACK][-1] + 1 - RECENT)
    spans = [(f"evicted_{n}", tuple(middle[: round(len(middle) * (1 - n / total))])) for n in counts]
    return replace(example, spans=(*example.spans, *spans))


def _evicting(runner: Runner, groups: list[int], span: str) -> Edits:
    model, routes = runner.model, list[Target]()
    size = model.n_heads // model.anatomy.n_kv_heads
    for layer in range(model.n_layers):
        heads = [head for head in range(model.n_heads) if (layer * model.n_heads + head) // size in groups]
        whole = len(heads) == model.n_heads
        routes += [
            Target(layer, Kind.ROUTE, head, QUESTION, (span,)) for head in ([None] if whole else heads)
        ]
    return ablate(routes, Zero())


def export(rankings: Rankings, masks: dict[str, Any] | None) -> dict[str, str]:
    """Files for KV-cache tools. HeadKV needs every head, layer by layer, and no negative score."""
    means = rankings.means[OURS].clip(0).tolist()
    scores = {f"{head.layer}-{head.index}": [mean] for head, mean in zip(rankings.heads, means, strict=True)}
    return {"head_scores.json": json.dumps(scores)} | ({"kv_mask.json": json.dumps(masks)} if masks else {})


def write_files(files: dict[str, str], folder: Path) -> None:
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content + "\n", encoding="utf-8")
