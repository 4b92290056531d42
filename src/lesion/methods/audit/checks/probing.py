"""Is a labelled quantity represented and used, and is it the members that supply it?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesion.data.files import columns
from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, ablate
from lesion.engine.forward.runner import Runner, running
from lesion.engine.measure.capture import capture
from lesion.engine.model.model import Model
from lesion.methods.audit.ablator import Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, Contest, judged
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import verdicts
from lesion.methods.probes.options import ProbeOptions
from lesion.methods.probes.variables import read_target
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, ratios
from lesion.stats.ridge import Ridge
from lesion.units import Kind, Target


def probed(model: Model, audit: Audit) -> Check:
    """The layers are tested first. If they pass, the members decide."""
    layers = _in_layers(model, audit)
    if layers.verdict != PASS:
        return layers
    with running(audit.ablator.runner.model) as runner:
        members = _from_members(runner, audit)
    return replace(members, reading=f"{layers.reading} {members.reading}", part=layers.part)


def _in_layers(model: Model, audit: Audit) -> Check:
    """From `lesion.probe` on the circuit's layers. The effect is that of the site that decided."""
    from lesion.methods.probes.run import probe_dataset  # scipy.stats takes a second to import.

    options, dataset = audit.options, audit.prompts.every_row
    band, layers = options.bands["probe"], [unit.layer for unit in audit.nodes]
    shared = {name: getattr(options, name) for name in ("target", "kind", "metric", "keep_text", "seed")}
    asked = ProbeOptions(
        dataset.source,
        layers=range(min(layers), max(layers) + 1),
        margin=band[0],
        untrained=False,
        progress=options.progress.shown,
        **shared,
    )
    result = probe_dataset(model, dataset, asked)
    summary = result.summary
    verdict = {verdicts.USED: PASS, verdicts.INCONCLUSIVE: INCONCLUSIVE}.get(summary["verdict"], FAIL)
    effect = control = Estimate()
    if evidence := summary["evidence"]:
        effect = Estimate(evidence["share"], evidence["share_low"], evidence["share_high"])
        control = Estimate(evidence["random"])
    advice = "Run `lesion probe` on every layer, for the maps and the controls."
    if summary["reason"] == verdicts.TIED:
        advice = "Add prompts in which the target and what it goes along with disagree."
    reading = f"In the circuit's layers, {summary['finding'].split('. ')[0].rstrip('.')}."
    kept = {name: summary[name] for name in ("finding", "verdict", "best", "used_at")}
    part = PartialResult({"probe": kept}, warnings=result.warnings)
    return Check(verdict, reading, advice, effect, control, band, part).advised(
        f"Do not claim that the circuit works through it. {advice}"
    )


def _from_members(runner: Runner, audit: Audit) -> Check:
    """The share of a probe's signal, at the last token after the members, that goes with their outputs.

    They are replaced by their means, since a counterfactual may have the same label.
    """
    options, dataset, fresh = audit.options, audit.prompts.dataset, audit.ablator.fresh
    site = Target(max(unit.layer for unit in audit.nodes), Kind.RESID_POST, at=(-1,))
    codes = read_target(
        dataset.source.prompts, columns.normalise(str(options.target)), options.kind, []
    ).codes
    points = {unit.point for units in (audit.nodes, *audit.node_controls.sets) for unit in units}
    mean, fitted = dataset.mean(runner, points), codes[[example.row for example in dataset.search]]

    def read(edits: Edits, examples: Sequence[Example]) -> Floats:
        found = capture(runner, examples, [site], edits)[site]
        return np.stack([values[-1].double().numpy() for values in found])

    features = read(INTACT, dataset.search)
    ridge = Ridge(features)
    weights = ridge.weights(fitted, 0.1 * float(features.var(0).sum()))
    wanted = codes[[example.row for example in fresh.examples]]

    def signal(edits: Edits) -> Floats:
        """[prompts] whose mean is the covariance of the probe's output with the target."""
        found = read(edits, fresh.examples) @ weights
        products: Floats = ((found - found.mean(0)) * (wanted - wanted.mean(0))).sum(1)
        return products

    def lost(units: Units) -> Estimate:
        return ratios((intact - signal(ablate(units, mean)))[None], intact, fresh.bootstrap)[0]

    if fresh.bootstrap.summarise(intact := signal(INTACT))[1] <= 0:
        reading = f"But no probe reads it at {site}, so the members do not bring it to the last token."
        return Check(FAIL, reading, "Add the units that do.", band=options.bands["probe"])
    effect = lost(audit.nodes)
    reading = f"The members supply {effect} of what a probe reads at {site}."
    check = judged(reading, effect, Estimate(), options.bands["probe"])
    return (
        Contest(audit.node_controls, lost, fresh.bootstrap)
        .guard(check, audit.nodes, "Audit a smaller circuit.")
        .advised("Other units of these layers supply it. Do not claim that the members do.")
    )
