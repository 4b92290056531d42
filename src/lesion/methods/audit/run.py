"""The entry point: read the claim or propose one, run the checks, and gather the result."""

import hashlib
import json
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pandas as pd

from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import Runner, running
from lesion.engine.model.model import Model
from lesion.methods.audit import finding, other_methods
from lesion.methods.audit.ablator import Ablator
from lesion.methods.audit.checks import Audit, random_sets, run_checks
from lesion.methods.audit.circuit import AuditedCircuit
from lesion.methods.audit.members import members_table
from lesion.methods.audit.options import AuditOptions
from lesion.methods.audit.prompts import AuditPrompts, read_audit_prompts
from lesion.methods.audit.proposal import propose
from lesion.methods.audit.verdicts import ASKED, Check
from lesion.methods.common import accuracy, rounding
from lesion.methods.common.collateral import Collateral, ordinary_windows
from lesion.methods.common.dataset import Dataset
from lesion.methods.common.entry import entry_point
from lesion.methods.common.features import attach
from lesion.methods.common.part import PartialResult
from lesion.results.result import Result
from lesion.units import Target


@entry_point(AuditOptions)
def audit(model: Model, options: AuditOptions) -> Result:
    """Test the claim that a circuit does a task: is it necessary, sufficient, complete, minimal and so on?

    Effects are shares of the behaviour: 1 is the intact model's metric, and 0 is its value with the final
    residual stream ablated. `summary["checks"]` maps each check to `pass`, `fail`, `inconclusive` or
    `skipped`. The audit is of units, not of the edges between them, and says nothing of how they work.
    """
    prompts = read_audit_prompts(model, options)
    ordinary = ordinary_windows(options.corpora.get("text"), prompts.dataset.encoder)
    attached = attach(model, options.opened, prompts.dataset.search)
    with running(attached.model) as runner:
        circuit, found_as, proposal = _circuit(runner, prompts.dataset, options)
        collateral = Collateral(runner, ordinary, options.seed, options.progress)
        checks = run_checks(Audit(circuit, prompts, options, collateral, attached.placed))
        measured = (
            _levels(circuit, prompts.dataset, checks, options) | random_sets(circuit, checks) | proposal
        )
    if not options.wants("probe"):
        checks["probe"] = ASKED
    elif options.target is not None:
        checks["probe"] = other_methods.probed(model, prompts.every_row, circuit.units, options)
    about_model = attached.model.describe()
    part = _of_inputs(prompts, options, about_model) | attached.part
    part |= _of_verdicts(checks, circuit, prompts, found_as, measured)
    found = finding.describe(checks, circuit.units, not options.circuit)
    return part.finish(
        options, about_model, f"{found} {options.circuit.scope if options.circuit else ''}".strip()
    )


def _circuit(
    runner: Runner, dataset: Dataset, options: AuditOptions
) -> tuple[AuditedCircuit, list[str], PartialResult]:
    """The one that was given. Or a proposed one, with how each member was found and the proposal's steps."""
    model, claim, threshold = runner.model, options.circuit, options.bands["complete"][1]
    if claim:
        claim.check(model)
    roles = {model.placed(unit): role for unit, role in claim.roles.items()} if claim else {}
    for unit in (*roles, *(Target(*point) for kind in options.kinds for point in model.points(kind))):
        model.check_target(unit)
        dataset.check_target(unit)
    ablator = Ablator(runner, dataset, options, list(roles))
    if options.max_units is None:
        return AuditedCircuit(ablator, roles, threshold), [], PartialResult()
    found_as, steps = propose(ablator, options.max_units, options.bands["sufficient"], threshold)
    # How a member was found is no role: it says nothing of which others cover for it.
    circuit = AuditedCircuit(ablator, dict.fromkeys(found_as, ""), threshold)
    return circuit, list(found_as.values()), PartialResult(tables={"proposal": steps})


def _levels(
    circuit: AuditedCircuit, dataset: Dataset, checks: dict[str, Check], options: AuditOptions
) -> PartialResult:
    """The metric on the tested prompts, in the states that were run."""
    ablator, tested, answer_metric = circuit.ablator, circuit.ablator.tested, dataset.search[0].answer_metric
    states = {"intact": INTACT, "floor": ablator.floor}
    states |= {"removed": ablator.without(circuit.units)} if len(checks["necessary"].effect.draws) else {}
    states |= {"alone": ablator.alone(circuit.units)} if len(checks["sufficient"].effect.draws) else {}
    metric, correct, top_choice = tested.values(list(states.values()))
    summary = {
        "metric": dataset.metric.value,
        "metric_clean": float(metric[0].mean()),
        "metric_floor": float(metric[1].mean()),
        "answer_metric": answer_metric.value,
        "accuracy": float(correct[0].mean()),
        "top_choice": accuracy.top_share(answer_metric, top_choice[0]),
        "n_prompts": len(dataset.examples),
        "n_held_out": len(dataset.held_out),
        "n_tested": len(tested.examples),
    }
    rows = np.array([example.row for example in tested.examples], dtype=np.int64)
    return PartialResult(
        summary,
        {"prompts": dataset.table(keep_text=options.keep_text)},
        rounding.on_prompts(ablator.runner, tested.examples),
        {"rows": rows} | dict(zip(states, metric, strict=True)),
    )


def _of_inputs(prompts: AuditPrompts, options: AuditOptions, about_model: dict[str, Any]) -> PartialResult:
    part, source = prompts.dataset.part(), prompts.dataset.source  # The accuracy has a check to itself.
    if prompts.groups or prompts.needled or options.target is not None:
        labelled = json.dumps([source.digest, [prompt.labels for prompt in source.prompts]])
        part |= PartialResult(inputs={"prompts": hashlib.sha256(labelled.encode()).hexdigest()})
    if claim := options.circuit:
        cautions = claim.cautions(about_model, {source.digest, part.inputs["prompts"]})
        part |= PartialResult(warnings=list(cautions), inputs={"circuit": claim.digest})
    return part | PartialResult.of_text(options.corpora)


def _of_verdicts(
    checks: dict[str, Check],
    circuit: AuditedCircuit,
    prompts: AuditPrompts,
    found_as: list[str],
    measured: PartialResult,
) -> PartialResult:
    dataset = prompts.dataset
    summary = {
        "verdict": finding.overall(checks),
        "checks": {name: check.verdict for name, check in checks.items()},
        "advice": {name: check.advice for name, check in checks.items() if check.advice},
        "circuit": [str(unit) for unit in circuit.units],
        "proposed": circuit.ablator.proposed,
        "missing": [],
        "idle": [],
        "left_intact": finding.left_intact(
            circuit.ablator.kinds, circuit.units, dataset.ablation, dataset.reference
        ),
        "second_ablation": prompts.second.ablation,
        "held_out_groups": prompts.held_out_groups,
        "text_source": None,
    }
    table = pd.DataFrame([{"check": name} | check.row() for name, check in checks.items()])
    part = PartialResult(summary, {"checks": table, "members": members_table(circuit.roles)}) | measured
    part = reduce(or_, (check.part for check in checks.values()), part)
    if found_as:
        part.tables["members"]["found_as"] = found_as
    return part
