"""The entry point: choose a site, find the direction there, and test it on other prompts."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.audit.verdicts import INCONCLUSIVE, PASS, Check
from lesion.methods.common import rounding
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.entry import entry_point
from lesion.methods.common.part import PartialResult
from lesion.methods.directions import finding, fitting, search, use
from lesion.methods.directions.classes import CONTRAST, FEWEST, Classes, read_classes
from lesion.methods.directions.fitting import SiteValues
from lesion.methods.directions.options import DAS, DirectionOptions
from lesion.methods.directions.selectivity import Repeats, selective
from lesion.methods.directions.steering import Cost, Steering
from lesion.methods.directions.swaps import Pairing, Swaps
from lesion.methods.probes.untrained import untrained
from lesion.results.result import Result
from lesion.stats.bootstrap import Floats
from lesion.units import spell_place

_TRAINING, _TESTING, _STEERED = (256, 1024), (64, 256), 96
"""The fewest and the most swaps. Where there are too few prompts, each gets up to four donors."""
_FLATTERED = "The direction was found on these same prompts, so it cannot pass on them. Test it on others."


@entry_point(DirectionOptions)
def find_direction(model: Model, options: DirectionOptions) -> Result:
    """Find a direction or subspace between classes, test whether the model uses it, and steer with it.

    `summary["verdict"]` is `pass`, `fail` or `inconclusive`, and `summary["reason"]` says why. Effects are
    measured on held-out prompts. `lesion.Direction(result)` makes edits of it.
    """
    labels = [name for name in (options.target, options.group_by) if name]
    classes = read_classes(read_dataset(model, options, labels=labels), options)
    sites = search.candidates(model, classes, options)
    rank = _rank(fitting.width_of(model, sites[0]), len(classes.names), options)
    blank = _blank(model, options, classes.dataset.warnings)
    with running(model) as runner:
        cost, pairing = (
            Cost(runner, Collateral(runner, classes.dataset.encoder, options)),
            Pairing(runner, classes),
        )
        trained = _TRAINING if options.method == DAS else _TESTING[:1] * 2
        training, testing = (
            _drawn(pairing, held, *sizes) for held, sizes in ((False, trained), (True, _TESTING))
        )
        chosen, tried = search.choose(runner, classes, sites, training, cost, options)
        (site,) = fitting.read_values(runner, classes, [chosen], np.arange(len(classes.texts)))
        basis, vectors = _found(site, rank, training, options)
        steering = Steering(site, vectors, testing.first(_STEERED), cost, options)
        checks, part = {"represented": use.represented(site, basis)}, steering.part()
        if classes.mode == CONTRAST:
            testing, gains = testing.first(_STEERED), steering.slopes
        else:
            patches = use.Patches(site, basis, testing, options.progress.at("Swapping it and its parts"))
            checks |= {
                name: getattr(patches, name)() for name in ("sufficient", "necessary", "consistent", "native")
            }
            checks["distinct"] = patches.distinct(pairing, options.target, options.keep_text)
            part, gains = part | patches.part(), patches.gains[use.SWAP]
        repeats = Repeats(site, rank, training, testing, steering.strength, options)
        checks["selective"] = selective(repeats, gains, blank)
        checks |= steering.checks()
        part |= PartialResult(warnings=rounding.on_prompts(runner, testing.examples))
    about_model = model.describe()
    part = _of_inputs(classes, pairing, testing, options) | _of_checks(classes, checks) | part
    part |= _of_direction(site, basis, vectors) | PartialResult(
        tables={} if tried is None else {"sites": tried}
    )
    if options.given and (earlier := options.given.earlier):
        if earlier["model"]["weights"] != about_model["weights"]:
            part.warnings.append(
                f"The direction was found on other weights, those of {earlier['model']['name']}."
            )
        if earlier["inputs"]["prompts"] == part.inputs["prompts"] and part.summary["verdict"] == PASS:
            part |= PartialResult({"verdict": INCONCLUSIVE, "reason": "unclear"}, warnings=[_FLATTERED])
    return part.finish(options, about_model, finding.describe(part.summary, checks))


def _rank(width: int, n_classes: int, options: DirectionOptions) -> int:
    if options.given:
        return len(options.given.rows(width))
    if (rank := options.rank or min(n_classes - 1, width)) > width:
        raise LesionError(f"--rank is {rank}, but the site is only {width} wide.")
    if rank >= n_classes and options.method != DAS:
        raise LesionError(
            f"--rank is {rank}, but {n_classes} classes span only {n_classes - 1}. Use --method das."
        )
    return rank


def _drawn(pairing: Pairing, held: bool, fewest: int, most: int) -> Swaps:
    swaps = pairing.drawn(held=held, fewest=fewest, most=most)
    if len(set(swaps.bases)) < FEWEST:
        cause = (
            f"The model gets both prompts right in only {len(swaps)} of {swaps.tried} pairs"
            if swaps.tried > len(swaps)
            else f"Only {len(swaps)} prompts can be paired with one of another class and another answer"
        )
        raise LesionError(
            f"{cause}, so there is too little behaviour to move. Check the answers, or give more prompts."
        )
    if pairing.telling and not swaps.bootstrap.summarise(swaps.whole)[1] > 0:
        raise LesionError(
            "The model does not clearly answer the classes differently. Give each prompt its answer."
        )
    return swaps


def _found(site: SiteValues, rank: int, training: Swaps, options: DirectionOptions) -> tuple[Floats, Floats]:
    """The [width, rank] basis, and the [classes, width] vectors that steer toward each class."""
    if options.given:
        rows = options.given.rows(site.values.shape[1])
        basis = np.linalg.qr(rows.T)[0]
        # A steering vector comes with its own size and sign.
        if site.classes.mode == CONTRAST and rank == 1:
            return basis, np.vstack([-rows, rows])
    else:
        basis = site.fit(
            options.method, rank, training, options.steps or 0, options.progress.at("Training DAS")
        )
    if not np.ptp(site.values, axis=0).max() > 1e-5 * np.abs(site.values).max() or not basis.size:
        raise LesionError(f"The classes do not differ at {site.site}. Choose a later position with --at.")
    vectors = site.vectors(basis)
    return basis * np.where(vectors[-1] @ basis < 0, -1, 1), vectors


def _blank(model: Model, options: DirectionOptions, warnings: list[str]) -> Model | None:
    try:
        return untrained(model, options.seed) if options.untrained and options.method else None
    except LesionError as error:
        warnings.append(f"The untrained control was skipped. {error}")
        return None


def _of_direction(site: SiteValues, basis: Floats, vectors: Floats) -> PartialResult:
    contrast = site.classes.mode == CONTRAST
    summary = {
        "site": str(replace(site.site, at=None)),
        "at": spell_place((site.steered if contrast else site.site).at),
        "steered_at": spell_place(site.steered.at),
        "rank": basis.shape[1],
        "shape": list(site.runner.model.shape(site.site)),
    }
    arrays = {"basis": basis.T, "vectors": vectors, "centre": site.means.mean(0)}
    arrays = {name: values.astype(np.float32) for name, values in arrays.items()}
    held = site.classes.side(held=True)
    along = {"projections": site.values[held] @ basis, "levels": site.classes.levels[held].astype(np.int64)}
    return PartialResult(summary, arrays=arrays | along)


def _of_checks(classes: Classes, checks: dict[str, Check]) -> PartialResult:
    given = len({example.original for example in classes.dataset.examples})
    checks = {name: check.with_prompts_needed(given, 2 * given) for name, check in checks.items()}
    summary = finding.conclude(checks, classes.mode) | {
        "checks": {name: check.verdict for name, check in checks.items()},
        "advice": {name: check.advice for name, check in checks.items() if check.advice},
    }
    table = pd.DataFrame([{"check": name} | check.row() for name, check in checks.items()])
    return PartialResult(summary, {"checks": table})


def _of_inputs(
    classes: Classes, pairing: Pairing, testing: Swaps, options: DirectionOptions
) -> PartialResult:
    dataset, encoder = classes.dataset, classes.dataset.encoder
    telling = [["".join(encoder.pieces(token)) for token in own] for own in pairing.telling]
    summary = {
        "mode": classes.mode,
        "target": options.target,
        "classes": classes.names,
        "telling_tokens": telling if options.keep_text and telling else None,
        "n_prompts": len(dataset.examples),
        "n_held_out": len(dataset.held_out),
        "n_swaps": len(testing),
        "n_swaps_left_out": testing.tried - len(testing),
    }
    labelled = json.dumps([dataset.source.digest, [prompt.labels for prompt in dataset.source.prompts]])
    inputs = {"prompts": hashlib.sha256(labelled.encode()).hexdigest()}
    inputs |= {"direction": options.given.digest} if options.given else {}
    warnings = [
        f"The model gets a prompt wrong in {1 - len(testing) / testing.tried:.0%} of the tested pairs. Those "
        "were left out, so the verdict is about the rest."
    ] * (len(testing) < 0.7 * testing.tried)
    warnings += [
        "The direction is made from the prompts' activations, and can give away words that set a class apart."
    ] * (not options.keep_text and not options.given)
    tables = {"prompts": dataset.table(keep_text=options.keep_text)}
    part = PartialResult(
        summary, tables, dataset.warnings + warnings, settings={"chat": encoder.chat}, inputs=inputs
    )
    return (
        part
        | PartialResult.of_text(options.corpora)
        | PartialResult(provenance=options.opened.provenance if options.opened else {})
    )
