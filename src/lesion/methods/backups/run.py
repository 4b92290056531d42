"""The entry point: read the prompts, search, check, and gather the result."""

from dataclasses import replace
from typing import Any

import numpy as np

from lesion.data.tokens.examples import Reading
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure import gradients
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.backups import finding, knockout, mechanism, outcome
from lesion.methods.backups.compare import compare_methods
from lesion.methods.backups.options import MOST_IN_SYNERGY, BackupOptions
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

_OPTIONAL = ("recovered", "wake_up", "hand_off", "freezing", "collateral", "comparison", "synergy", "removal")
"""These entries of the summary are None where they were not measured."""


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
        search = Search(setup, options.min_gain, exact=options.exact)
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
    primary = _placed(model, options.primaries)
    replacement = dataset.replacement(runner, {u.point for u in named})
    setup = Setup(runner, searched, held_out, primary, kind, replacement, options.seed, options.progress)
    if not primary:
        writers, table = setup.writers("Proposing primaries")
        if not (primary := writers[: len(setup.candidates) - 1]):
            raise LesionError(
                f"No {setup.noun} writes the answer directly, so none can be proposed. Name them with "
                "--primary."
            )
        setup, proposal = setup.with_primary(primary), PartialResult(tables={"proposal": table})
    _check_candidates(setup, _placed(model, options.known))
    if callable(options.metric) and (options.compare or options.until_gone):
        # Learn before the search if it has no gradient.
        gradients.estimate_slopes(runner, searched[:1], setup.searched.ablations(kind))
    return setup, proposal


def _examine(
    search: Search, dataset: Dataset, collateral: Collateral, options: BackupOptions
) -> PartialResult:
    """What the search found, its causal checks, and whatever else was asked for."""
    setup, model = search.setup, search.setup.runner.model
    backups = [search.candidates[index] for index in search.named]
    part = outcome.summarise(search, dataset, options) | PartialResult(dict.fromkeys(_OPTIONAL))
    part |= _check(search, backups, collateral)
    part |= PartialResult(warnings=rounding.on_prompts(setup.runner, setup.searched.examples, energy=True))
    if options.compare:
        part |= compare_methods(search, backups, _placed(model, options.known))
    if options.synergy is not None:
        units = _placed(model, options.synergy) or (setup.primary + backups)[:MOST_IN_SYNERGY]
        part |= measure_synergy(setup, units)
    if options.until_gone:
        part |= remove_behaviour(search, collateral)
    return part


def _check(search: Search, backups: list[Target], collateral: Collateral) -> PartialResult:
    """All the causal checks, with the same random sets."""
    setup = search.setup
    if reason := knockout.obstacle(setup, backups):
        return PartialResult({"knockout": {"verdict": "skipped", "reason": reason}})
    by_single = np.argsort(-search.energies[0].mean(1), kind="stable")
    first_order = [setup.candidates[index] for index in by_single[: len(backups)]]
    controls = setup.controls(backups)
    part = knockout.knock_out(setup, backups, first_order, controls)
    for check in (mechanism.wake_up, mechanism.hand_off, mechanism.freeze):
        part |= check(setup, backups, controls)

    added = {"primary": [], "primary+backups": backups, "primary+first_order": first_order}
    removed = {name: setup.primary + units for name, units in added.items()}
    table = knockout.damage(setup, collateral, removed, controls)
    names = ("primary", "with_backups", "with_first_order", "with_random")
    summary = {"text": collateral.source} | dict(zip(names, table["rise"].tolist(), strict=True))
    return part | PartialResult({"collateral": summary}, {"collateral": table})


def _of_inputs(
    of_prompts: PartialResult, options: BackupOptions, about_model: dict[str, Any]
) -> PartialResult:
    then = options.retrieval.provenance["model"] if options.retrieval else about_model
    if then["weights"] != about_model["weights"]:
        caution = f"The retrieval heads were found on other weights, those of {then['name']}."
        of_prompts |= PartialResult(warnings=[caution])
    if options.on_trials:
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
