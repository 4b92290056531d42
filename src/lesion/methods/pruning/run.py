"""The entry point: cut the text, choose heads, measure, and gather the result."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lesion.data.corpus.windows import check_enough, windows
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import Linear
from lesion.engine.forward.runner import running
from lesion.engine.measure import activity
from lesion.engine.model.model import Model
from lesion.engine.model.weights import named_weights
from lesion.errors import LesionError, quote
from lesion.methods.common import rounding
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import cut_text, encoder_of, window_length, with_text
from lesion.methods.pruning import cutting, finding, projections
from lesion.methods.pruning.compact import library_class
from lesion.methods.pruning.compensation import Compensation
from lesion.methods.pruning.curves import OURS, RANDOM, measure_curves
from lesion.methods.pruning.options import PruneOptions
from lesion.methods.pruning.orders import Orders, Quota
from lesion.results.result import Result


@entry_point(PruneOptions)
def prune(model: Model, options: PruneOptions) -> Result:
    """Remove the heads that matter least given those already gone, measuring again after every few.

    The model is left as it is. Saving the result writes the pruned one twice. In `compact/` the heads are cut
    out, and `load_pruned` loads it. In `model/` they are zeroed, so it has the shapes of the original.
    """
    quota = _check_model(model, options)
    used, held_out = _cut(model, options)
    with running(model) as runner:
        examples = [Example(row, window) for row, window in enumerate(used)]
        spreads = activity.head_spreads(runner, examples, options.progress.at("Calibrating"))
        stand_in = Compensation(options.compensation, model, spreads)
        chooser = Orders(runner, used, stand_in, quota, options.seed)
        removals = chooser.sequential(options.progress.at("Choosing heads"))
        orders = {(OURS, stand_in): [list(removals)], (RANDOM, stand_in): chooser.random()}
        if options.baselines:
            orders |= {(method, stand_in): [order] for method, order in chooser.baselines().items()}
        if options.baselines and options.compensation != "none":
            orders[OURS, Compensation("none", model, spreads)] = [list(removals)]
        part, noise = measure_curves(runner, held_out, orders, options), rounding.on_text(runner, held_out)
    own_class = library_class(type(model.hf_model).__name__) is type(model.hf_model)
    cut = cutting.plan(model, removals) if own_class else None
    n_parameters = sum(weight.numel() for _, weight in named_weights(model.hf_model))
    steps, about_model = [(str(head), *found) for head, found in removals.items()], model.describe()
    summary = {
        "removed": [str(head) for head in removals],
        "perplexity_dense": float(np.exp(part.arrays["dense"].mean())),
        **finding.summarise(part.tables["curve"], options.compensation),
        "n_heads": len(model.heads),
        "parameters_dense": n_parameters,
        "parameters_pruned": cut and n_parameters - cut.n_removed,
        "text": "given" if "text" in options.corpora else "sampled",
        "n_windows": len(used),
        "n_eval_windows": len(held_out),
        "length": window_length(options, model),
    }
    save = partial(_save, model, about_model["weights"], stand_in.maps(removals))
    part |= PartialResult(
        summary,
        {"removed": pd.DataFrame(steps, columns=["unit", "step", "energy"])},
        [*finding.cautions(summary, options, model.n_heads * model.anatomy.head_width), *noise],
        subfolders={"model": partial(save, None)} | ({"compact": partial(save, cut)} if cut else {}),
    )
    fitted = "text" in options.corpora and options.compensation != "none"
    part = with_text(part, model, options, held_out, fitted=fitted)
    return part.finish(options, about_model, finding.describe(summary, options))


def _check_model(model: Model, options: PruneOptions) -> Quota:
    name, total, sparsity = quote(model.name, 200), len(model.heads), options.sparsity
    if obstacle := projections.obstacle(model):
        raise LesionError(f"{name} cannot be saved pruned, because {obstacle}.")
    if options.compensation == "mean" and not projections.has_biases(model):
        raise LesionError(
            f"The output projections of {name} have no bias that could hold a mean. Use --compensation refit."
        )
    group = model.n_heads // model.anatomy.n_kv_heads
    pool, where = (group, "KV group") if group > 1 else (model.n_heads, "layer")
    among = pool if options.even else total
    if not 0 < (count := round(sparsity * among)) < among:
        raise LesionError(
            f"A sparsity of {sparsity} would remove {'all' if count else 'none'} of the {among} heads"
            f"{f' of each {where}' * options.even}. Give one from {1 / among:.3g} to {1 - 1 / among:.3g}."
        )
    return Quota(count * total // among, pool, count if options.even else pool)


def _cut(model: Model, options: PruneOptions) -> Sequence[list[Tokens]]:
    """Windows to calibrate on, and windows to measure on."""
    text, length = options.corpora.get("text"), window_length(options, model)
    if (eval_text := options.corpora.get("eval_text")) is None:
        return cut_text(model, text, length, [options.windows, options.eval_windows], options)
    used = cut_text(model, text, length, [options.windows], options)[0] if text else []
    held_out = windows(eval_text, encoder_of(model), length, options.eval_windows, apart_from=used)
    check_enough(eval_text, [held_out], length)
    # Sampling is slow, so it comes after all that can be refused.
    return used or cut_text(model, None, length, [options.windows], options)[0], held_out


def _save(
    model: Model, weights: str, maps: Mapping[int, Linear], cut: cutting.Cut | None, folder: Path
) -> None:
    # The result holds only the change, since a second copy of a large model might not fit.
    if model.describe()["weights"] != weights:
        raise LesionError("The model's weights have changed since it was pruned. Prune it again, then save.")
    state = projections.folded(model, maps)
    config, state = cut.checkpoint(state) if cut else (model.hf_model.config, state)
    projections.save(model, config, state, folder)
