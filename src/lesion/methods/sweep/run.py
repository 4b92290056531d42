"""The entry point: read the prompts, lay out the units, measure them, and gather the result."""

from dataclasses import replace

import numpy as np

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import CLEAN, INTACT, Intervention, value_points
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import attribution as direct
from lesion.engine.measure import screen
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.dataset import Dataset, check_finite, read_dataset
from lesion.methods.common.declaring import spell_all
from lesion.methods.common.entry import entry_point
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.features import attach
from lesion.methods.common.part import PartialResult
from lesion.methods.interventions.edit import Edit
from lesion.methods.interventions.making import GivenEdits
from lesion.methods.sweep import finding, places
from lesion.methods.sweep.baseline import Baseline
from lesion.methods.sweep.effects import Effects
from lesion.methods.sweep.grid import Grid, beyond_gradients, edits_for, lay_out, window
from lesion.methods.sweep.options import RESTORE, SweepOptions
from lesion.results.result import Result
from lesion.stats.bootstrap import Floats
from lesion.stats.moments import Moments
from lesion.units import SCALARS, Kind, Target, parse_target

# Measuring this many units costs about as much as a sweep of heads, so they need no screen.
_FEW_UNITS = 256


@entry_point(SweepOptions)
def sweep(model: Model, options: SweepOptions) -> Result:
    """Edit one unit at a time. A unit's effect is the metric after its edit minus before.

    Other units can make up for the one edited, so a small effect does not show that a unit is idle.
    """
    given = GivenEdits(model, options.edits, [Edit.noise(f"embed@{options.noise}")] if options.noise else [])
    dataset = _with_ablation(read_dataset(model, options), options, given.ablation)
    for target in given.targets:
        dataset.check_target(target)
    if options.attribution:
        _check_attribution(model, dataset)
    edited, of_dictionary, _ = attach(model, options.opened, dataset.search)
    with running(edited) as runner:
        baseline = Baseline(runner, dataset, options, given)
        part = (_attribute if options.attribution else _edit_each)(runner, options, baseline)
    about_model, scores = model.describe(), part.tables["scores"]
    part = dataset.part(part.summary["accuracy_clean"]) | part | of_dictionary
    if options.edits:
        part |= PartialResult({"edits": str(given)}, inputs={"edits": baseline.digest})
    part |= PartialResult(warnings=list(finding.cautions(part.summary, scores, about_model["dtype"])))
    of_stream = options.noise or options.kind in (Kind.RESID_PRE, Kind.RESID_MID, Kind.RESID_POST)
    if of_stream and (model.has_layer_embeddings or model.anatomy.shares_keys):
        part |= PartialResult(warnings=[finding.BYPASSED])
    return part.finish(options, about_model, finding.describe(part.summary, scores, options, dataset))


def _with_ablation(dataset: Dataset, options: SweepOptions, needed: str) -> Dataset:
    """A counterfactual that cannot be used is refused, so that one odd row never changes what is measured."""
    if needed == "resample" and options.ablation != "resample":
        dataset = dataset.split(needed)
        if options.ablation is None and dataset.reference == "counterfactuals":
            return dataset
        return replace(dataset, ablation=options.ablation or "zero")
    if options.ablation == RESTORE:
        return replace(dataset, ablation=RESTORE)
    if options.ablation:
        dataset = dataset.split(options.ablation)
        if options.denoise and dataset.reference != "counterfactuals":
            raise LesionError("--denoise needs a column named 'counterfactual'.")
        return dataset
    if dataset.search[0].donor is None:
        dataset.source.check_read(["counterfactual"])
        return dataset
    try:
        return dataset.split("resample")
    except LesionError as error:
        raise LesionError(
            f"{error} Units are patched from the counterfactuals unless you pass --ablation mean or "
            "--ablation zero."
        ) from None


def _edit_each(runner: Runner, options: SweepOptions, baseline: Baseline) -> PartialResult:
    grid = lay_out(runner, options, replace(baseline.dataset, search=baseline.examples))
    effects = _measure(runner, options, baseline, grid)
    labels, summary = places.describe(grid, baseline.examples, baseline.paired)
    return baseline.report(effects, spell_all(grid.units), grid.units, labels) | PartialResult(summary)


def _measure(runner: Runner, options: SweepOptions, baseline: Baseline, grid: Grid) -> Effects:
    examples, seed = baseline.examples, options.seed
    points = {x.point for point in grid.points for x in window(Target(*point), options.window, runner.model)}
    replacement = (
        CLEAN if options.ablation == RESTORE else baseline.dataset.replacement(runner, value_points(points))
    )
    evaluator = Evaluator(runner, examples, replacement, seed)

    def measure(units: list[int]) -> Floats:
        edit_sets = [edits_for(grid.units[unit], replacement, options, runner.model) for unit in units]
        progress = options.progress.at(f"Measuring {len(units):,} unit{'s' * (len(units) > 1)} exactly")
        # The baseline comes from the same batches, so that an edit that changes nothing gives exactly zero.
        values = evaluator.run(
            [Intervention(x, baseline.base) for x in (*edit_sets, INTACT)], progress
        ).metric
        return np.subtract(values[:-1], values[-1:])

    effects = Effects(size := len(grid.units), measure, baseline.noise)
    unscreened = beyond_gradients(grid, examples, baseline.dataset.ablation)
    # The screen's gradients are those of the intact model, for one layer at a time.
    exact = options.exact or options.has_base or options.window > 1
    if exact or options.kind not in (*SCALARS, Kind.ROUTE) or size - len(unscreened) <= _FEW_UNITS:
        effects.verify(range(size))
        return effects
    estimates, progress = Moments(size), options.progress.at(f"Screening {size:,} units with gradients")
    for batch in screen.estimate_effects(
        runner, examples, grid.points, grid.places, grid.keys, replacement, seed=seed, progress=progress
    ):
        estimates.add(batch.reshape(-1, batch.shape[-1])[grid.cells].astype(np.float64))
    effects.screen(estimates, unscreened, seed)
    return effects


def _check_attribution(model: Model, dataset: Dataset) -> None:
    if dataset.metric is Metric.CUSTOM:
        raise LesionError("Attribution splits the answers' score, so it cannot take a metric of your own.")
    if obstacle := direct.obstacle(model):
        raise LesionError(
            f"The logits of {model.name} (architecture {model.hf_model.config.model_type}) cannot be split "
            f"into parts, because {obstacle}."
        )


def _attribute(runner: Runner, options: SweepOptions, baseline: Baseline) -> PartialResult:
    """Taking a part's contribution away is its effect, so the sign means what it does in any other sweep."""
    parts, logits = direct.attribute(runner, baseline.examples, options.progress.at("Splitting the logits"))
    check_finite(parts)
    if shortfall := direct.shortfall(runner.model, parts, logits):
        raise LesionError(f"{shortfall} Or sweep without --attribution.")
    names = direct.part_names(runner.model)
    units = [parse_target(name) if name.startswith("L") else None for name in names]
    effects = Effects(len(parts), lambda numbers: -parts[numbers], baseline.noise)
    effects.verify(range(len(parts)))
    part = baseline.report(effects, names, units, names)
    part.tables["scores"]["contribution"] = -part.tables["scores"]["effect"]
    part.tables["prompts"]["logit"] = logits
    return part | PartialResult({"logit": float(logits.mean())})
