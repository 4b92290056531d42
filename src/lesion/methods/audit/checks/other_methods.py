"""The other methods' tests, for claims about a needle or a dictionary."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.site_values import read_site
from lesion.dictionaries.splicing import spliced_metric
from lesion.methods.audit.ablator import Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.verdicts import FAIL, NO_SCALE, Check, Contest, judged, skipped
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval.scoring import score_answers
from lesion.stats.estimate import Estimate
from lesion.stats.seeds import stream
from lesion.units import Kind, join


def retrieval(audit: Audit) -> Check | None:
    """The circuit's share of what the heads with a positive retrieval score write from the needle."""
    if not (needled := audit.prompts.needled):
        return None
    runner, prompts, band = audit.ablator.runner, audit.tested, audit.options.bands["retrieval"]
    if not any(unit.kind is Kind.HEADS for unit in audit.nodes):
        return skipped("The circuit has no heads.")
    chosen = [needled[example.row] for example in prompts.examples]
    scores = score_answers(runner, chosen, False, audit.options.progress.at("Scoring retrieval")).locos
    heads, means, bootstrap = runner.model.units(Kind.HEADS), scores.mean(1), prompts.bootstrap
    (total,) = beside_controls(scores[means > 0].sum(0)[None], bootstrap, None)
    if total.low <= 0 or not total.value:
        reading = "No head clearly writes the answer from the needle."
        return Check(FAIL, reading, "Check that the needle holds what the answer depends on.", band=band)

    def inside(units: Units) -> NDArray[np.bool_]:
        wholes = {replace(unit, at=None) for unit in units}
        return np.array([head in wholes for head in heads])

    def written(units: Units) -> Estimate:
        return beside_controls(((inside(units) & (means > 0)) @ scores)[None], bootstrap, None)[0].over(
            total, bootstrap
        )

    effect, members = written(audit.nodes), inside(audit.nodes)
    top = [heads[index] for index in np.argsort(-means) if means[index] > 0 and not members[index]][:5]
    reading = f"The circuit's heads write {effect} of what all heads write to the answer from the needle."
    part = PartialResult({"retrieval": {"outside": [str(head) for head in top]}})
    check = judged(reading, effect, Estimate(), band)
    check = Contest(audit.node_controls, written, bootstrap).guard(
        check, audit.nodes, "Audit a smaller circuit."
    )
    return replace(check, part=part).advised(
        f"Try adding the outside heads that write most: {join(top)}." if top else "Lower the threshold."
    )


def dictionary(audit: Audit) -> Check | None:
    """The behaviour left with the reconstruction in the site's place. The control shuffles its errors."""
    runner, prompts, placed = audit.ablator.runner, audit.tested, audit.dictionary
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
