"""The entry point: cut the text, choose heads, measure, and gather the result."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lesion.data.corpus import windows as cutting
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import Linear
from lesion.engine.forward.runner import running
from lesion.engine.measure import activity
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.common import rounding
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import cut_text, encoder_of, window_length, with_text
from lesion.methods.pruning import finding, projections
from lesion.methods.pruning.compensation import Compensation
from lesion.methods.pruning.curves import OURS, measure_curves
from lesion.methods.pruning.options import PruneOptions
from lesion.methods.pruning.orders import Orders
from lesion.results.result import Result
from lesion.units import Target


@entry_point(PruneOptions)
def prune(model: Model, options: PruneOptions) -> Result:
    """Remove the heads that matter least given those already gone, measuring again after every few.

    The model is left as it is. Saving the result writes the pruned one to `model/`, as an ordinary
    checkpoint. Its removed heads are zeroed, not cut out, so it is no smaller and no faster.
    """
    count = _check_model(model, options.sparsity, options.compensation)
    used, held_out = _cut(model, options)
    with running(model) as runner:
        examples = [Example(row, window) for row, window in enumerate(used)]
        spreads = activity.head_spreads(runner, examples, options.progress.at("Calibrating"))
        names = dict.fromkeys([options.compensation, "none"] if options.baselines else [options.compensation])
        stand_ins, removals = [Compensation(name, model, spreads) for name in names], []
        orders: dict[tuple[str, Compensation], list[Target]] = {}
        for stand_in in stand_ins:
            chooser = Orders(runner, used, stand_in, options.seed)
            progress = options.progress.at(f"Choosing heads, compensation {stand_in.name}")
            removals.append(chooser.sequential(count, progress))
            methods = {OURS: list(removals[-1])} | (chooser.baselines() if options.baselines else {})
            orders |= {(method, stand_in): order[:count] for method, order in methods.items()}
        part, noise = measure_curves(runner, held_out, orders, options), rounding.on_text(runner, held_out)
    steps, about_model = [(str(head), *found) for head, found in removals[0].items()], model.describe()
    summary = {
        "removed": [str(head) for head in removals[0]],
        "perplexity_dense": float(np.exp(part.arrays["dense"].mean())),
        **finding.summarise(part.tables["curve"], options.compensation),
        "n_heads": len(model.heads),
        "text": "given" if "text" in options.corpora else "sampled",
        "n_windows": len(used),
        "n_eval_windows": len(held_out),
        "length": window_length(options, model),
    }
    part |= PartialResult(
        summary,
        {"removed": pd.DataFrame(steps, columns=["unit", "step", "energy"])},
        [*finding.cautions(summary, options, model.n_heads * model.anatomy.head_width), *noise],
        subfolders={"model": partial(_save, model, about_model["weights"], stand_ins[0].maps(removals[0]))},
    )
    fitted = "text" in options.corpora and options.compensation != "none"
    part = with_text(part, model, options, held_out, fitted=fitted)
    return part.finish(options, about_model, finding.describe(summary, options))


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


def _cut(model: Model, options: PruneOptions) -> Sequence[list[Tokens]]:
    """Windows to calibrate on, and windows to measure on."""
    text, length = options.corpora.get("text"), window_length(options, model)
    if (eval_text := options.corpora.get("eval_text")) is None:
        return cut_text(model, text, length, [options.windows, options.eval_windows], options)
    used = cut_text(model, text, length, [options.windows], options)[0] if text else []
    held_out = cutting.windows(eval_text, encoder_of(model), length, options.eval_windows, apart_from=used)
    cutting.check_enough(eval_text, [held_out], length)
    # Sampling is slow, so it comes after all that can be refused.
    return used or cut_text(model, None, length, [options.windows], options)[0], held_out


def _save(model: Model, weights: str, maps: Mapping[int, Linear], folder: Path) -> None:
    # The result holds only the change, since a second copy of a large model might not fit.
    if model.describe()["weights"] != weights:
        raise LesionError("The model's weights have changed since it was pruned. Prune it again, then save.")
    projections.save_folded(model, maps, folder)
