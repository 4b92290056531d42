"""The entry point: fit the probes, test the use, find the routes, and gather the result."""

import hashlib
import json
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT, Intervention, Zero
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import sweep
from lesion.engine.measure.generation import Decoding, generate
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common import rounding
from lesion.methods.common.dataset import Dataset, check_finite, read_dataset
from lesion.methods.common.entry import entry_point
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import causal, finding, routes, verdicts
from lesion.methods.probes.changes import Planner
from lesion.methods.probes.decoding import decode
from lesion.methods.probes.inputs import ProbeData
from lesion.methods.probes.options import ProbeOptions
from lesion.methods.probes.stream import Values, residuals
from lesion.methods.probes.ties import Ties
from lesion.methods.probes.untrained import untrained
from lesion.progress import Progress
from lesion.results.result import Result


@entry_point(ProbeOptions)
def probe(model: Model, options: ProbeOptions) -> Result:
    """Test whether a labelled quantity is linearly represented, and whether the answer depends on it.

    Probes read the residual stream after each block. Where one works, the quantity is erased and swapped
    on held-out prompts. That tests only its linear part: the model may hold it in other forms too.
    It is `used` only if the effect also shows with the answer, and any column that it goes along with, held
    fixed. Repeated rows count once.
    """
    labels = [options.target, options.group_by or "", *(options.factors or ())]
    return probe_dataset(model, read_dataset(model, options, every_row=True, labels=labels), options)


def probe_dataset(model: Model, dataset: Dataset, options: ProbeOptions) -> Result:
    """`probe`, for a caller that has the prompts already: from `read_dataset` with `every_row`, not split."""
    data, at = ProbeData(model, dataset, options), options.progress.at
    blank = _untrained_activations(model, data, options) if options.untrained else None
    with running(model) as runner:
        values = _activations(runner, data, at("Running the prompts"))
        part = decode(values, blank, data, at("Fitting probes"))
        del blank

        intact = sweep.measure(runner, data.examples, [Intervention(INTACT)])
        part |= PartialResult(warnings=rounding.on_prompts(runner, data.examples))
        prompts = data.distinct.prompts
        said = None if prompts[0].answers else np.ravel(generate(runner, data.examples, INTACT, Decoding(1)))
        ties = Ties(prompts, said, data.target, data.fitted, options.group_by)

        held_out = Evaluator(runner, [data.examples[row] for row in data.held.rows], Zero(), options.seed)
        if data.held and part.tables["sites"]["represented"].any():
            part |= causal.measure_use(held_out, Planner(data, ties), values, part, options)
        part |= verdicts.conclude(part, options.margin) | PartialResult(ties.summary)
        if options.routes:
            part |= routes.cuts(held_out, data, at("Cutting routes"))
            part |= routes.patches(runner, data, intact.correct[0] > 0, said, at("Patching routes"))
            part |= routes.search(held_out, data, options.threshold, at("Searching for routes"))
    part = _about_prompts(dataset, data, intact) | PartialResult({"reference": None, "routes": None}) | part
    part |= PartialResult(tables={"prompts": _every_row(dataset, data, options.keep_text)})
    return part.finish(options, model.describe(), finding.describe(part.summary))


def _activations(runner: Runner, data: ProbeData, progress: Progress) -> Values:
    """[sites, prompts, width]."""
    places = [position.token for position in data.positions]
    values = residuals(runner, data.examples, data.layers, places, progress)
    check_finite(values.sum(-1, dtype=np.float64))
    return values.reshape(-1, *values.shape[2:])


def _untrained_activations(model: Model, data: ProbeData, options: ProbeOptions) -> Values | None:
    try:
        blank = untrained(model, options.seed)
    except LesionError as error:
        data.warnings.append(f"The untrained control was skipped. {error}")
        return None
    with running(blank) as runner:
        return _activations(runner, data, options.progress.at("Running an untrained model"))


def _every_row(dataset: Dataset, data: ProbeData, keep_text: bool) -> pd.DataFrame:
    """The table of prompts. Each row of the input names the copy that counted for it."""
    counted_as = data.distinct.counted_as
    fits = np.isin(counted_as, data.distinct.rows[data.fitted.rows])
    fitted, held = (list(compress(dataset.search, chosen)) for chosen in (fits, ~fits))
    table = replace(dataset, search=fitted, held_out=held).table(keep_text=keep_text)
    return table.assign(counted_as=counted_as)


def _about_prompts(dataset: Dataset, data: ProbeData, intact: sweep.Swept) -> PartialResult:
    accuracy, target = float(intact.correct.mean()), data.target
    summary = {
        "target": target.name,
        "n_classes": target.size + 1 if target.numbers is None else None,
        "metric": dataset.metric.value,
        "metric_clean": float(intact.metric.mean()),
        "accuracy": accuracy,
        "n_prompts": len(data.examples),
        "n_repeats": len(dataset.search) - len(data.examples),
        "n_held_out": len(data.held),
    }
    # The labels are input here, and the prompts' digest leaves them out.
    labelled = json.dumps([dataset.source.digest, [prompt.labels for prompt in dataset.source.prompts]])
    return PartialResult(
        summary,
        warnings=dataset.part(accuracy).warnings + data.warnings,
        settings={"chat": dataset.encoder.chat},
        inputs={"prompts": hashlib.sha256(labelled.encode()).hexdigest()},
    )
