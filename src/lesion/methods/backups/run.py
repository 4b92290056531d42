"""The entry point: read the prompts, search, check, and gather the result."""

from dataclasses import replace
from typing import Any

from lesion.data.tokens.examples import Reading
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import gradients
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.backups import finding, outcome
from lesion.methods.backups.checks import check_backups
from lesion.methods.backups.compare import compare_methods
from lesion.methods.backups.options import MOST_IN_SYNERGY, BackupOptions
from lesion.methods.backups.primaries import propose_primaries
from lesion.methods.backups.removal import remove_behaviour
from lesion.methods.backups.search import Search
from lesion.methods.backups.setup import Setup
from lesion.methods.backups.synergy import measure_synergy
from lesion.methods.common import rounding
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.dataset import Dataset, read_dataset
from lesion.methods.common.entry import entry_point
from lesion.methods.common.features import attach
from lesion.methods.common.part import PartialResult
from lesion.results.result import Result
from lesion.units import Kind, Target


@entry_point(BackupOptions)
def find_backups(model: Model, options: BackupOptions) -> Result:
    """Find the heads, MLPs, neurons or features that take over when the primaries are removed.

    Each candidate is ablated twice, in the intact model and without the primaries, and scored by how
    far the next-token distribution moves. A backup moves it more the second time. The score has no
    sign, so causal checks on held-out prompts then test whether these units help the answer. Units
    that cover for each other completely are missed, since removing one of them still changes nothing.
    """
    dataset = read_dataset(model, options).split(options.ablation, options.holdout)
    model, of_dictionary, _ = attach(model, options.opened, dataset.search)
    with running(model) as runner:
        collateral = Collateral(runner, dataset.encoder, options)
        setup, proposal = _set_up(runner, dataset, options)
        search = Search(setup, options.min_gain).run(exact=options.exact)
        part = _examine(search, dataset, collateral, options) | proposal
    about_model = model.describe()
    given = _of_inputs(dataset.part(part.summary["accuracy_clean"]), options, about_model) | of_dictionary
    cautions = PartialResult(warnings=list(finding.cautions(part.summary, part.tables, setup.noun)))
    return (given | cautions | part).finish(options, about_model, finding.describe(part.summary, setup.noun))


def _set_up(runner: Runner, dataset: Dataset, options: BackupOptions) -> tuple[Setup, PartialResult]:
    """If no primaries were named, it proposes some, and gives the table that they were picked from."""
    model, kind, proposal = runner.model, options.kind, PartialResult()
    named = [*map(model.placed, options.named), *(Target(*point) for point in model.points(kind))]
    for unit in named:
        model.check_target(unit)
    reading = Reading(options.positions, options.top_logits)
    searched, held_out = (
        [replace(example, reading=reading) for example in side] for side in (dataset.search, dataset.held_out)
    )
    primary, replacement = (
        named[: len(options.primaries)],
        dataset.replacement(runner, {u.point for u in named}),
    )
    setup = Setup.of(runner, searched, held_out, primary, kind, replacement, options.seed, options.progress)
    if not primary:
        primary, table = propose_primaries(setup)
        setup, proposal = replace(setup, primary=primary), PartialResult(tables={"proposal": table})
    _check_candidates(setup, _placed(model, options.known))
    if callable(options.metric) and (options.compare or options.until_gone):
        # Learn before the search if it has no gradient.
        gradients.estimate_slopes(runner, searched[:1], setup.searched.ablations(kind))
    return setup, proposal


def _examine(
    search: Search, dataset: Dataset, collateral: Collateral, options: BackupOptions
) -> PartialResult:
    """What the search found, its causal checks, and whatever else was asked for."""
    setup, gains, model = search.setup, search.gains(), search.setup.runner.model
    backups = [search.candidates[index] for index in search.named(gains)]
    part = outcome.summarise(search, gains, dataset, options) | check_backups(search, backups, collateral)
    noise = rounding.on_prompts(setup.runner, setup.searched.examples, energy=True)
    part |= PartialResult(dict.fromkeys(("comparison", "synergy", "removal")), warnings=noise)
    if options.compare:
        part |= compare_methods(search, backups, _placed(model, options.known))
    if options.synergy is not None:
        units = _placed(model, options.synergy) or (setup.primary + backups)[:MOST_IN_SYNERGY]
        part |= measure_synergy(setup.checkable(), units)
    if options.until_gone:
        part |= remove_behaviour(search, collateral, exact=options.exact, min_gain=options.min_gain)
    return part


def _of_inputs(
    of_prompts: PartialResult, options: BackupOptions, about_model: dict[str, Any]
) -> PartialResult:
    if retrieved := options.retrieved:
        of_prompts |= PartialResult(warnings=list(retrieved.cautions(about_model)))
        if retrieved.prompts:
            of_prompts = replace(of_prompts, inputs={"retrieval": of_prompts.inputs["prompts"]})
    return of_prompts | PartialResult.of_text(options.corpora)


def _placed(model: Model, units: list[Target] | None) -> list[Target]:
    return [model.placed(unit) for unit in units or ()]


def _check_candidates(setup: Setup, known: list[Target]) -> None:
    if setup.kind is Kind.FEATURES and not setup.candidates:
        raise LesionError("No other feature of the dictionary fires on these prompts. Check its site.")
    if not setup.candidates:
        raise LesionError(f"Every {setup.noun} is a primary, so none is left to be a backup.")
    if taken := sorted(map(str, set(known) - set(setup.candidates))):
        cause = "is removed as a primary" + " or never fires" * (setup.kind is Kind.FEATURES)
        raise LesionError(f"The known backup {taken[0]} {cause}, so it cannot be ranked.")
    if len(known) == len(setup.candidates):
        raise LesionError("Every candidate is a known backup, so there is nothing to rank them above.")
