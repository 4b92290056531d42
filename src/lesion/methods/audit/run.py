"""The entry point: read the claim or propose one, run the checks, and gather the result."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.circuits.edge_names import Edge
from lesion.engine.edges.selfcheck import wired
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.methods.audit import finding
from lesion.methods.audit.ablator import Ablator
from lesion.methods.audit.checks import probing
from lesion.methods.audit.checks.members import members_table
from lesion.methods.audit.checks.order import OF_A_REPAIR, run_checks
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.edges.ablator import EdgeAblator
from lesion.methods.audit.options import AuditOptions
from lesion.methods.audit.prompts import AuditPrompts, read_audit_prompts
from lesion.methods.audit.proposal import propose, repair
from lesion.methods.audit.scale import FEW
from lesion.methods.audit.verdicts import ASKED, FAIL, INCONCLUSIVE, PASS, SKIPPED, Check
from lesion.methods.common import accuracy, rounding
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.entry import entry_point
from lesion.methods.common.features import attach
from lesion.methods.common.part import PartialResult
from lesion.results.result import Result

_FLATTERED = (
    "The circuit comes from a result on these same prompts, so it cannot pass on them. Audit it on others."
)

_OF_NODES = (
    "The members are the heads and MLPs that the given edges touch, with all their inputs and outputs."
)


@entry_point(AuditOptions)
def audit(model: Model, options: AuditOptions) -> Result:
    """Test the claim that a circuit does a task: is it necessary, sufficient, complete, minimal and so on?

    Effects are shares of the behaviour: 1 is the intact model's metric, and 0 is its value with the final
    residual stream ablated. `summary["checks"]` maps each check to `pass`, `fail`, `inconclusive` or
    `skipped`. The members are units or edges. The audit says nothing of how they work.
    """
    prompts, claim = read_audit_prompts(model, options), options.claim
    edited, of_dictionary, placed = attach(model, options.opened, prompts.dataset.search)
    if options.circuit:
        options.circuit.check(edited)
    with _ablating(edited, prompts, options) as ablator:
        collateral = Collateral(ablator.runner, prompts.dataset.encoder, options)
        found_as, steps = ({}, None) if options.max_units is None else propose(ablator, options.max_units)
        # How a member was found is no role: it says nothing of which others cover for it.
        roles = ablator.claimed or dict.fromkeys(found_as, "")
        audited = Audit(options, prompts, ablator, roles, ablator.tested, collateral, placed)
        checks = run_checks(audited)
        measured = _levels(audited) | _random_sets(audited)
        sentence, repaired = _repaired(audited)
        estimates = _estimates(audited)
    if not options.wants("probe"):
        checks["probe"] = ASKED
    elif options.target is not None:
        checks["probe"] = probing.probed(model, audited).with_prompts_needed(*prompts.counts(options.holdout))
    about_model = edited.describe()
    part = _of_inputs(prompts, options, about_model) | of_dictionary
    part |= _of_verdicts(audited, checks) | measured | repaired
    part = reduce(or_, (check.part for check in checks.values()), part)
    part.tables["members"] = part.tables["members"].assign(**estimates)
    if steps is not None:
        part.tables["proposal"], part.tables["members"]["found_as"] = steps, list(found_as.values())
    sentences = [finding.describe(checks, roles, not claim), sentence, _OF_NODES * options.nodes]
    if claim and claim.chosen_on({prompts.dataset.source.digest, part.inputs["prompts"]}):
        part.warnings.append(_FLATTERED)
        if part.summary["verdict"] == PASS:
            part.summary["verdict"], sentences = INCONCLUSIVE, [*sentences, _FLATTERED]
    return part.finish(options, about_model, " ".join(filter(None, sentences)))


@contextmanager
def _ablating(model: Model, prompts: AuditPrompts, options: AuditOptions) -> Iterator[Ablator]:
    if options.of_edges:
        with wired(model, remedy="Pass --nodes to audit the heads and MLPs that they touch.") as wiring:
            yield EdgeAblator(wiring, prompts.dataset, options, prompts.groups)
    else:
        with running(model) as runner:
            yield Ablator(runner, prompts.dataset, options, prompts.groups)


def _estimates(audit: Audit) -> dict[str, Any]:
    """For edges, the screen's share for each. The diagram needs one, and some are never measured."""
    ablator, prompts = audit.ablator, audit.ablator.searched.first(FEW)
    if not isinstance(ablator, EdgeAblator) or not prompts.has_scale:
        return {}
    shares = np.zeros(ablator.graph.real.shape)
    shares[ablator.graph.real] = ablator.carried(audit.units).mean(1) / prompts.whole.value
    return {"estimate": [shares[ablator.graph.cell(edge)] for edge in audit.units if isinstance(edge, Edge)]}


def _repaired(audit: Audit) -> tuple[str, PartialResult]:
    """A given circuit that fails is mended on the searched prompts, and checked on the fresh ones."""
    ablator, verdicts = audit.ablator, {name: check.verdict for name, check in audit.done.items()}
    wanting = {name for name in (*OF_A_REPAIR, "complete", "minimal") if verdicts[name] == FAIL}
    possible = audit.prompts.dataset.held_out and audit.can_search and not ablator.fresh.bootstrap.too_few
    if not (ablator.claimed and wanting and possible) or verdicts["sufficient"] == SKIPPED:
        return "", PartialResult({"repair": None})
    others = audit.backups if "complete" in wanting else None
    units, curve = repair(ablator, audit.roles, others, trim="minimal" in wanting)
    added = [unit for unit in units if unit not in audit.roles]
    kept = set(units)
    dropped = [unit for unit in audit.units if kept.isdisjoint([unit, replace(unit, at=None)])]
    if not (units and (added or dropped)):
        return "", PartialResult({"repair": None}, {"repair": curve})
    again = replace(audit, roles=dict.fromkeys(units, ""), tested=ablator.fresh, done={})
    checks = run_checks(again, OF_A_REPAIR)
    named = {"circuit": units, "added": added, "dropped": dropped}
    summary: dict[str, object] = {key: [str(unit) for unit in own] for key, own in named.items()}
    summary["checks"] = {name: check.verdict for name, check in checks.items()}
    part = PartialResult({"repair": summary}, {"repair": curve, "repair_checks": _table(checks)})
    return finding.repaired(checks, added, dropped), part


def _table(checks: dict[str, Check]) -> pd.DataFrame:
    return pd.DataFrame([{"check": name} | check.row() for name, check in checks.items()])


def _levels(audit: Audit) -> PartialResult:
    """The metric on the tested prompts, in the states that were run."""
    ablator, tested, dataset = audit.ablator, audit.tested, audit.prompts.dataset
    states, answer_metric = {"intact": INTACT, "floor": ablator.floor}, dataset.search[0].answer_metric
    states |= {"removed": ablator.without(audit.units)} if len(audit.done["necessary"].effect.draws) else {}
    states |= {"alone": ablator.alone(audit.units)} if len(audit.done["sufficient"].effect.draws) else {}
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
        "odd_rows": sorted(example.row for example in tested.odd),
    }
    levels = {"state": list(states), "metric": metric.mean(1), "accuracy": correct.mean(1)}
    odd = [
        f"The prompt at {dataset.source.prompts[example.row].place} was left out, since its metric is far "
        "from the others' with nothing or everything ablated. Check its answers' tokens."
        for example in tested.odd[:5]
    ]
    rows = np.array([example.row for example in tested.examples], dtype=np.int64)
    return PartialResult(
        summary,
        {"prompts": dataset.table(keep_text=audit.options.keep_text), "levels": pd.DataFrame(levels)},
        odd + rounding.on_prompts(ablator.runner, tested.examples),
        {"rows": rows} | dict(zip(states, metric, strict=True)),
    )


def _random_sets(audit: Audit) -> PartialResult:
    """Each random set's shares, and how well the sets match the circuit."""
    controls, size = audit.controls, len(audit.units)
    drawn = {"lost": audit.done["necessary"].drawn, "kept": audit.done["sufficient"].drawn}
    table = pd.DataFrame({column: pd.Series(values) for column, values in drawn.items() if values})
    table.insert(0, "units", [" ".join(map(str, units)) for units in controls.sets[: len(table)]])
    warnings = []
    if controls.short == size:
        warnings.append(
            f"No {audit.ablator.noun}s like the circuit's are left outside it, so there are no random sets."
        )
    elif controls.short:
        warnings.append(
            f"The circuit has {size} members, and only {size - controls.short} like them are left outside "
            "it. The random sets are that much smaller, and so easier to beat."
        )
    elif controls.mismatched:
        warnings.append(
            f"The circuit's layers have too few other units, so {controls.mismatched} of the {size} in each "
            "random set came from the nearest layers instead."
        )
    return PartialResult(tables={"controls": table} if len(table.columns) > 1 else {}, warnings=warnings)


def _of_inputs(prompts: AuditPrompts, options: AuditOptions, about_model: dict[str, Any]) -> PartialResult:
    part, source = prompts.dataset.part(), prompts.dataset.source  # The accuracy has a check to itself.
    if prompts.groups or prompts.needled or options.target is not None:
        labelled = json.dumps([source.digest, [prompt.labels for prompt in source.prompts]])
        part |= PartialResult(inputs={"prompts": hashlib.sha256(labelled.encode()).hexdigest()})
    if claim := options.claim:
        part |= PartialResult(warnings=list(claim.cautions(about_model)), inputs={"circuit": claim.digest})
    return part | PartialResult.of_text(options.corpora)


def _of_verdicts(audit: Audit, checks: dict[str, Check]) -> PartialResult:
    model = audit.ablator.runner.model
    summary = {
        "verdict": finding.overall(checks),
        "checks": {name: check.verdict for name, check in checks.items()},
        "advice": {name: check.advice for name, check in checks.items() if check.advice},
        "circuit": [str(unit) for unit in audit.units],
        "proposed": not audit.options.circuit,
        "missing": [],
        "idle": [],
        "general": [],
        "left_intact": finding.left_intact(audit.ablator.kinds, audit.units, audit.prompts.dataset, model),
        "of_edges": audit.options.of_edges,
        "parallel": model.anatomy.layers[0].parallel,
        "second_ablation": audit.prompts.second.ablation,
        "held_out_groups": audit.prompts.held_out_groups,
        "text_source": None,
    }
    return PartialResult(summary, {"checks": _table(checks), "members": members_table(audit.roles)})
