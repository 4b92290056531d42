"""The other methods' tests, for claims about a quantity, a needle or a dictionary."""

from dataclasses import replace

import numpy as np

from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.site_values import read_site
from lesion.dictionaries.splicing import spliced_metric
from lesion.engine.model.model import Model
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, NO_SCALE, PASS, Check, judged, skipped
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import verdicts
from lesion.methods.probes.options import ProbeOptions
from lesion.methods.retrieval.scoring import score_answers
from lesion.stats.estimate import Estimate
from lesion.stats.seeds import stream
from lesion.units import Kind, join


def probed(model: Model, audit: Audit) -> Check:
    """From `lesion.probe` on the circuit's layers. The effect is that of the site that decided."""
    from lesion.methods.probes.run import probe_dataset  # scipy.stats takes a second to import.

    options, dataset = audit.options, audit.prompts.every_row
    band, layers = options.bands["probe"], [unit.layer for unit in audit.units]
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


def retrieval(audit: Audit) -> Check | None:
    """The circuit's share of what the heads with a positive retrieval score write from the needle."""
    if not (needled := audit.prompts.needled):
        return None
    runner, prompts, band = audit.ablator.runner, audit.ablator.tested, audit.options.bands["retrieval"]
    if not any(unit.kind is Kind.HEADS for unit in audit.units):
        return skipped("The circuit has no heads.")
    chosen = [needled[example.row] for example in prompts.examples]
    scores = score_answers(runner, chosen, False, audit.options.progress.at("Scoring retrieval")).locos
    heads, means, bootstrap = runner.model.units(Kind.HEADS), scores.mean(1), prompts.bootstrap
    (total,) = beside_controls(scores[means > 0].sum(0)[None], bootstrap, None)
    if not total.low > 0:
        reading = "No head clearly writes the answer from the needle."
        return Check(FAIL, reading, "Check that the needle holds what the answer depends on.", band=band)
    sets = [{replace(u, at=None) for u in units} for units in (audit.units, *audit.controls.sets)]
    inside = np.array([[head in units for head in heads] for units in sets])
    written = beside_controls((inside & (means > 0)) @ scores, bootstrap, audit.controls)
    effect, control = (estimate.over(total, bootstrap) for estimate in written)
    top = [heads[index] for index in np.argsort(-means) if means[index] > 0 and not inside[0, index]][:5]
    reading = f"The circuit's heads write {effect} of what all heads write to the answer from the needle."
    part = PartialResult({"retrieval": {"outside": [str(head) for head in top]}})
    check = judged(reading, effect, control, band).against_control(bootstrap, "Audit a smaller circuit.")
    return replace(check, part=part).advised(
        f"Try adding the outside heads that write most: {join(top)}." if top else "Lower the threshold."
    )


def dictionary(audit: Audit) -> Check | None:
    """The behaviour left with the reconstruction in the site's place. The control shuffles its errors."""
    runner, prompts, placed = audit.ablator.runner, audit.ablator.tested, audit.dictionary
    if placed is None:
        return None
    if not prompts.has_scale:
        return NO_SCALE
    contexts = [example.context for example in prompts.examples]
    encoded = encode(placed.dictionary, *read_site(runner, placed.site, contexts))
    rebuilt = encoded.reconstruct(Decoder.of(placed.dictionary))
    shuffled = stream(audit.options.seed, "errors").permutation(rebuilt - encoded.outputs)
    metric = spliced_metric(
        runner, placed.site.point, prompts.examples, [rebuilt, encoded.outputs + shuffled]
    )
    check_finite(metric)
    effect, control = prompts.shares(prompts.above_floor(metric))
    reading = (
        f"With the dictionary's reconstruction in place of {placed.site}, {effect} of the behaviour is left."
    )
    return judged(reading, effect, control, audit.options.bands["dictionary"]).advised(
        "Its error carries part of the behaviour, which no feature can explain. Try `lesion adapt` on such "
        "text."
    )
