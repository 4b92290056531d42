"""The entry point: cut the text, choose heads, measure, and gather the result."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from lesion.data import windows as cutting
from lesion.data.corpus import Corpus, TextLike, read_texts
from lesion.data.examples import Example, Tokens
from lesion.data.tokens import Encoder
from lesion.engine import activity, projections
from lesion.engine.edits import Linear
from lesion.engine.loading import refreshed
from lesion.engine.model import Model
from lesion.engine.runner import Runner, running
from lesion.engine.sampling import own_text
from lesion.errors import LesionError, quote
from lesion.methods import options, privacy, rounding
from lesion.methods.pruning import finding
from lesion.methods.pruning.compensation import Compensation
from lesion.methods.pruning.curves import OURS, Curves
from lesion.methods.pruning.orders import Orders
from lesion.progress import Progress
from lesion.results.provenance import provenance
from lesion.results.result import Result


def prune(
    model: Model,
    text: TextLike | Corpus | None = None,
    *,
    sparsity: float = 0.5,
    compensation: Literal["refit", "mean", "none"] = "refit",
    baselines: bool = True,
    eval_text: TextLike | Corpus | None = None,
    text_column: str | None = None,
    group_by: str | None = None,
    length: int = 128,
    windows: int = 64,
    eval_windows: int = 32,
    keep_text: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Remove the heads that matter least given those already gone, measuring again after every few.

    The model is left as it is. Saving the result writes the pruned one to `model/`, as an ordinary
    checkpoint. Its removed heads are zeroed, not cut out, so it is no smaller and no faster.

    Args:
        model: From `lesion.load` or `lesion.wrap`.
        text: A file, a folder, a DataFrame, or an iterable of strings or records. By default the model
            writes some.
        sparsity: The share of all heads to remove.
        compensation: What stands in for a removed head: its least-squares prediction from the layer's
            other heads, its mean, or zeros.
        baselines: Also measure the paper's baselines, and pruning with no compensation.
        eval_text: The text for the perplexities. By default, a part of `text` that is held out.
        text_column: The column that holds the text, if it is a table with none named `text`.
        group_by: A column of `text` whose groups must stay on one side of that split.
        length: Tokens in a window, at most the model's context.
        windows: How many to calibrate on.
        eval_windows: How many to measure perplexity on.
        keep_text: False keeps the text's tokens out of the result.
        seed: Fixes the split and every random draw.
        progress: Report progress on stderr.

    Raises:
        LesionError: For bad input, with its cause.
    """
    model = refreshed(model)
    options.check_shared(seed=seed)
    options.check_pruning(sparsity, compensation, length, windows, eval_windows)
    count = _check_model(model, sparsity, compensation)
    corpora = read_texts(text, eval_text, text_column, group_by)
    seed, shown, size = int(seed), Progress(shown=progress), min(int(length), model.max_tokens or length)
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)

    with running(model) as runner:
        used, held_out = _cut(runner, corpora, encoder, size, (windows, eval_windows), seed, shown)
        examples = [Example(row, window) for row, window in enumerate(used)]
        spreads = activity.head_spreads(runner, examples, shown.at("Calibrating"))
        curves, removals = Curves(runner, held_out, count, shown), {}
        for name in dict.fromkeys([compensation, "none"] if baselines else [compensation]):
            own = Compensation(name, model, spreads)
            orders = Orders(runner, used, own, seed)
            removals[name] = orders.sequential(count, shown.at(f"Choosing heads, compensation {name}"))
            curves.add(OURS, own, [removal.head for removal in removals[name]])
            for method, order in orders.baselines().items() if baselines else ():
                curves.add(method, own, order)
        removed = [removal.head for removal in removals[compensation]]
        maps = Compensation(compensation, model, spreads).maps(removed)
        noise = rounding.on_text(runner, held_out)

    curve, about_model = curves.table(seed), model.describe()
    summary: dict[str, Any] = {
        "removed": [str(head) for head in removed],
        "perplexity_dense": float(np.exp(curves.dense.mean())),
        **finding.summarise(curve, compensation),
        "n_heads": len(model.heads),
        "text": "given" if "text" in corpora else "sampled",
        "n_windows": len(used),
        "n_eval_windows": len(held_out),
        "length": size,
    }
    settings = {role: corpora[role].path if role in corpora else None for role in ("text", "eval_text")} | {
        "sparsity": float(sparsity),
        "compensation": compensation,
        "baselines": bool(baselines),
        "text_column": text_column,
        "group_by": group_by,
        "length": int(length),
        "windows": int(windows),
        "eval_windows": int(eval_windows),
        "keep_text": bool(keep_text),
        "seed": seed,
    }
    steps = [(str(r.head), r.step, r.energy) for r in removals[compensation]]
    tables = {"curve": curve, "removed": pd.DataFrame(steps, columns=["unit", "step", "energy"])}
    if keep_text:
        tables["text"] = cutting.shown(held_out, encoder)
    return Result(
        kind="prune",
        summary={"finding": finding.describe(summary, compensation, own_text=not corpora)} | summary,
        settings=settings,
        provenance=provenance(about_model, {role: corpus.digest for role, corpus in corpora.items()}, seed),
        warnings=[
            *(warning for corpus in corpora.values() for warning in corpus.warnings),
            *finding.cautions(summary, settings, len(spreads[0].mean)),
            *noise,
            *[privacy.caution("model")] * ("text" in corpora and compensation != "none" and not keep_text),
        ],
        tables=tables,
        arrays={"dense": curves.dense, "losses": np.array(list(curves.losses.values()))},
        _attachments={"model": partial(_save, model, about_model["weights"], maps)},
    )


def _check_model(model: Model, sparsity: float, compensation: str) -> int:
    """Gives the number of heads to remove."""
    name, total = quote(model.name, 200), len(model.heads)
    if obstacle := projections.obstacle(model):
        raise LesionError(f"{name} cannot be saved pruned, because {obstacle}.")
    if compensation == "mean" and not projections.has_biases(model):
        raise LesionError(
            f"The output projections of {name} have no bias that could hold a mean. Use --compensation refit."
        )
    if not 0 < (count := round(sparsity * total)) < total:
        raise LesionError(
            f"A sparsity of {sparsity} would remove {'all' if count else 'none'} of the {total} heads. "
            f"Give one from {1 / total:.3g} to {1 - 1 / total:.3g}."
        )
    return count


def _cut(
    runner: Runner,
    corpora: Mapping[str, Corpus],
    encoder: Encoder,
    length: int,
    counts: tuple[int, int],
    seed: int,
    progress: Progress,
) -> tuple[list[Tokens], list[Tokens]]:
    """Windows to calibrate on, and windows to measure on."""
    used: list[Tokens]
    held_out: list[Tokens]
    if corpora.keys() == {"text"}:
        used, held_out = cutting.split_windows(corpora["text"], encoder, length, counts, seed)
    else:
        used = cutting.windows(corpora["text"], encoder, length, counts[0]) if "text" in corpora else []
        given = corpora.get("eval_text")
        held_out = cutting.windows(given, encoder, length, counts[1], apart_from=used) if given else []
        if not used:
            stage = progress.at("Sampling text from the model")
            sampled = own_text(runner, length, counts[0] if given else sum(counts), seed, stage)
            used, held_out = sampled[: counts[0]], held_out or sampled[counts[0] :]
    if len(held_out) < 2:
        raise LesionError(f"The held-out text fills only one window of {length:,} tokens. Give more text.")
    return used, held_out


def _save(model: Model, weights: str, maps: Mapping[int, Linear], folder: Path) -> None:
    # The result holds only the change, since a second copy of a large model might not fit.
    if model.describe()["weights"] != weights:
        raise LesionError("The model's weights have changed since it was pruned. Prune it again, then save.")
    projections.save_folded(model, maps, folder)
