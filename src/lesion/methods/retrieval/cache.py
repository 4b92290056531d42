"""KV-cache compression: the top groups keep the whole haystack, and the rest its two ends."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.examples import Example
from lesion.data.needles.trials import HAYSTACK
from lesion.engine.edits import INTACT, Edits, Zero, ablate
from lesion.engine.runner import Runner
from lesion.methods.part import Part
from lesion.methods.retrieval.quiz import Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.progress import Progress
from lesion.stats.seeds import stream
from lesion.stats.shares import share
from lesion.targets import CONTINUATION, Kind, Place, Target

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
) -> tuple[Part, dict[str, Any]]:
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
    stored = sum(dict(example.spans)[HAYSTACK][-1] + 1 for example in examples)

    def kept(name: str, n: int) -> float:
        span, groups = (f"evicted_{n}", total) if name == "uniform" else ("evicted_0", total - n)
        return 1 - groups / total * sum(len(dict(example.spans)[span]) for example in examples) / stored

    rows = [(name, n, kept(name, n), *share(right[edits])) for (name, n), edits in cases.items()]
    rows.append(("none", total, 1.0, *share(right[INTACT])))
    table = pd.DataFrame(
        rows, columns=["ranking", "n_groups", "kept", "accuracy", "accuracy_low", "accuracy_high"]
    )
    enough = table[table["accuracy"] >= _ENOUGH * right[INTACT].mean()]
    needed = {
        name: float(enough["kept"][enough["ranking"].isin([name, "none"])].min())
        for name in (*orders, "uniform")
    }
    masks = {
        "first_tokens": FIRST,
        "recent_tokens": RECENT,
        "keep_whole": {
            str(n): np.isin(np.arange(total), orders[OURS][:n]).reshape(model.n_layers, -1).tolist()
            for n in counts[1:]
        },
    }
    warnings = []
    if (window := model.window) and window < max(len(example.context) for example in examples):
        warnings.append(
            f"Some layers see only the last {window:,} tokens. The share of the cache kept counts them as if "
            "they stored every token."
        )
    return Part({"cache": needed}, {"cache": table}, warnings), masks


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
