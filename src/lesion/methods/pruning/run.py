"""The entry point: cut the text, choose heads, measure, and gather the result."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lesion.data.corpus import windows as cutting
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import Linear
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import activity
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common import privacy, rounding
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.methods.pruning import finding, projections
from lesion.methods.pruning.compensation import Compensation
from lesion.methods.pruning.curves import OURS, Curves
from lesion.methods.pruning.options import PruneOptions
from lesion.methods.pruning.orders import Orders
from lesion.results.result import Result


@entry_point(PruneOptions)
def prune(model: Model, options: PruneOptions) -> Result:
    """Remove the heads that matter least given those already gone, measuring again after every few.

    The model is left as it is. Saving the result writes the pruned one to `model/`, as an ordinary
    checkpoint. Its removed heads are zeroed, not cut out, so it is no smaller and no faster.
    """
    count = _check_model(model, options.sparsity, options.compensation)
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    with running(model) as runner:
        used, held_out = _cut(runner, options, encoder)
        part, maps = _remove_heads(runner, options, count, used, held_out)
        part |= PartialResult(warnings=rounding.on_text(runner, held_out))
    about_model, corpora = model.describe(), options.corpora
    fitted_to_text = "text" in corpora and options.compensation != "none"
    part |= PartialResult(
        tables={"text": cutting.shown(held_out, encoder)} if options.keep_text else {},
        warnings=[privacy.caution("model")] * (fitted_to_text and not options.keep_text),
        subfolders={"model": partial(_save, model, about_model["weights"], maps)},
    )
    found = finding.describe(part.summary, options.compensation, own_text=not corpora)
    return (PartialResult.of_text(corpora) | part).finish(options, about_model, found)


def _remove_heads(
    runner: Runner, options: PruneOptions, count: int, used: list[Tokens], held_out: list[Tokens]
) -> tuple[PartialResult, Mapping[int, Linear]]:
    """The perplexity curves, and for each layer the map that takes the heads out and stands in for them."""
    model, progress, compensation = runner.model, options.progress, options.compensation
    examples = [Example(row, window) for row, window in enumerate(used)]
    spreads = activity.head_spreads(runner, examples, progress.at("Calibrating"))
    curves, removals = Curves(runner, held_out, count, progress), {}
    for name in dict.fromkeys([compensation, "none"] if options.baselines else [compensation]):
        stand_in = Compensation(name, model, spreads)
        orders = Orders(runner, used, stand_in, options.seed)
        removals[name] = orders.sequential(count, progress.at(f"Choosing heads, compensation {name}"))
        curves.add(OURS, stand_in, [removal.head for removal in removals[name]])
        for method, order in orders.baselines().items() if options.baselines else ():
            curves.add(method, stand_in, order)
    removed, curve = [removal.head for removal in removals[compensation]], curves.table(options.seed)
    summary = {
        "removed": [str(head) for head in removed],
        "perplexity_dense": float(np.exp(curves.dense.mean())),
        **finding.summarise(curve, compensation),
        "n_heads": len(model.heads),
        "text": "given" if "text" in options.corpora else "sampled",
        "n_windows": len(used),
        "n_eval_windows": len(held_out),
        "length": min(options.length, model.max_tokens or options.length),
    }
    steps = [(str(removal.head), removal.step, removal.energy) for removal in removals[compensation]]
    return PartialResult(
        summary,
        {"curve": curve, "removed": pd.DataFrame(steps, columns=["unit", "step", "energy"])},
        list(finding.cautions(summary, options.settings(), len(spreads[0].mean))),
        {"dense": curves.dense, "losses": np.array(list(curves.losses.values()))},
    ), Compensation(compensation, model, spreads).maps(removed)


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


def _cut(runner: Runner, options: PruneOptions, encoder: Encoder) -> tuple[list[Tokens], list[Tokens]]:
    """Windows to calibrate on, and windows to measure on."""
    corpora, counts, seed = options.corpora, (options.windows, options.eval_windows), options.seed
    length = min(options.length, runner.model.max_tokens or options.length)
    used: list[Tokens]
    held_out: list[Tokens]
    if corpora.keys() == {"text"}:
        used, held_out = cutting.split_windows(corpora["text"], encoder, length, counts, seed)
    else:
        used = cutting.windows(corpora["text"], encoder, length, counts[0]) if "text" in corpora else []
        given = corpora.get("eval_text")
        held_out = cutting.windows(given, encoder, length, counts[1], apart_from=used) if given else []
        if not used:
            stage = options.progress.at("Sampling text from the model")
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
