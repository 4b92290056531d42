"""Is ordinary text spared?"""

from dataclasses import replace

from lesion.methods.audit.behaviour import Knockouts
from lesion.methods.audit.request import Band
from lesion.methods.audit.verdicts import Check, judge
from lesion.methods.common.collateral import RANDOM_SETS, Collateral
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate


def specific(knockouts: Knockouts, collateral: Collateral, band: Band) -> Check:
    """The effect is the rise in loss without the circuit, in nats a token."""
    controls, placed = knockouts.controls, any(unit.at for unit in knockouts.circuit)
    # Ordinary text has no spans.
    sets = [
        [replace(unit, at=None) for unit in own]
        for own in (knockouts.circuit, *controls.sets[:RANDOM_SETS])
        if own
    ]
    knockouts.bench.release()
    loss, rises = collateral.rises(sets, knockouts.bench.replacement)
    bootstrap = collateral.bootstrap
    draws = bootstrap.means(rises)
    effect, control = Estimate.of(rises[0].mean(), draws[0], bootstrap), Estimate()
    if len(sets) > 1:
        control = Estimate.of(rises[1:].mean(), controls.pooled(draws[1:]), bootstrap)
    text = "ordinary text" if collateral.source == "given" else "the model's own text"
    reading = (
        f"Without the circuit{' at any position' * placed}, the loss on {text} goes from {loss:.2f} to "
        f"{loss + effect.value:.2f} nats a token."
    )
    advice = "Give more ordinary text with --text, since the interval reaches across the threshold."
    part = PartialResult({"text_source": collateral.source})
    return Check(judge(effect, band), reading, advice, effect, control, band, part).advised(
        "Some members serve other text too. Do not call them this task's own, or limit the claim to the rest."
    )
