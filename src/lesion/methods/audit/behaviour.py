"""Does the model do the task? Is the circuit necessary, sufficient, complete and specific to it?"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT
from lesion.methods.audit import takeover
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, judged, skipped
from lesion.methods.common import accuracy
from lesion.methods.common.collateral import RANDOM_SETS
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.dataset import COMPETENT
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.stats.shares import share
from lesion.units import NOUNS, join

_SUGGESTED, _SHOWN, _WORTH_ADDING = 5, 6, 0.01


def competent(audit: Audit) -> Check:
    ablator = audit.ablator
    metric = ablator.tested.examples[0].answer_metric
    if metric is Metric.KL:
        return skipped("The prompts have no answers, so the model's own predictions are the behaviour.")
    band = audit.options.bands.get("competent", (COMPETENT[metric], math.inf))
    _, correct, top_choice = ablator.tested.values([INTACT, ablator.floor])
    effect, control = (Estimate(*share(hits)) for hits in correct)
    intact, floor = ((metric, won.mean(), top.mean()) for won, top in zip(correct, top_choice, strict=True))
    reading = (
        f"Intact, {accuracy.in_words(*intact)}; with everything ablated, on {accuracy.in_figures(*floor)}."
    )
    return judged(reading, effect, control, band).advised(
        "Look at the prompts' tokens, and try --bos or --chat, easier prompts or a larger model."
    )


def necessary(audit: Audit) -> Check:
    prompts = audit.ablator.tested
    effect, control = prompts.compared(audit.lost(prompts), audit.controls)
    reading = f"Removing the circuit takes away {effect} of the behaviour."
    if effect.value < -0.0005:
        reading = f"Removing the circuit adds {percent(-effect.value)} to the behaviour."
    check = judged(reading, effect, control, audit.options.bands["necessary"]).against_control(
        prompts.bootstrap,
        "Removing almost any units like these harms the model. Try a smaller circuit, or a gentler ablation.",
    )
    if audit.done["complete"].part.summary.get("missing"):
        return check.advised("Others take over, as `complete` shows. Add them, and audit again.")
    return check.advised(_additions(audit) if check.verdict == FAIL else "")


def sufficient(audit: Audit) -> Check:
    prompts, band = audit.ablator.tested, audit.options.bands["sufficient"]
    effect, control = prompts.compared(audit.kept(prompts), audit.controls)
    others = join(NOUNS[kind] for kind in audit.ablator.kinds)
    left = (
        f"the behaviour is reversed, to {effect}" if effect.high < 0 else f"{effect} of the behaviour is left"
    )
    check = judged(f"With every other {others} ablated, {left}.", effect, control, band).against_control(
        prompts.bootstrap,
        "The behaviour hardly needs these kinds of unit. Audit a circuit that has other kinds too.",
    )
    return check.advised(_additions(audit, opposing=effect.value > band[1]) if check.verdict == FAIL else "")


def _additions(audit: Audit, *, opposing: bool = False) -> str:
    """Names the outside units with the largest effects in the intact model."""
    ablator, outside = audit.ablator, audit.ablator.outside(audit.units)
    harms = ablator.effects(INTACT, outside).mean(1) * [unit in outside for unit in ablator.units]
    harms = -harms if opposing else harms
    least = max(0.1 * harms.max(), _WORTH_ADDING * abs(ablator.searched.whole.value))
    top = [ablator.units[i] for i in np.argsort(-harms)[:_SUGGESTED] if harms[i] > least]
    placed = " Or widen its spans." * any(unit.at for unit in audit.units)
    if not top and not audit.options.circuit:
        return "The proposal did not carry over to these prompts. Try more varied ones, or other --units."
    if not top:
        return f"Try other kinds of unit, or leave out --circuit to have one proposed.{placed}"
    what = "work most against the answer" if opposing else "matter most"
    return f"Try adding the outside units that {what}: {join(top)}.{placed}"


def complete(audit: Audit) -> Check:
    """Measure again, on fresh prompts, what the search for backups found."""
    if not audit.can_search:
        return skipped("One side of the split does not show the behaviour, so no search was made.", owed=True)
    if (found := audit.backups) is None:
        return skipped("The circuit holds every unit of its kinds, so nothing is outside it.")
    ablator, prompts, worst = audit.ablator, audit.ablator.fresh, found.worst
    values = found.values(prompts, ablator.progress.at("Checking them on held-out prompts"))
    effect, control = prompts.compared(values, found.controls)
    again = takeover.shares(ablator, prompts, list(found.named.values()))
    confirmed = {str(unit): share for unit, share in zip(found.named, again, strict=True)}
    made_up = effect if effect.value > 0 else "none"
    reading = f"Nothing was found to take over much: the likeliest units make up {made_up} of the behaviour."
    check, missing = judged(reading, effect, control, audit.options.bands["complete"]), list[str]()
    if check.verdict != PASS:
        missing = [unit for unit, share in confirmed.items() if share.low > 0]
        clear = replace(worst, units=[unit for unit in worst.units if str(unit) in missing])
        if check.verdict == FAIL and (
            not clear.units or takeover.shares(ablator, prompts, [clear])[0].value < effect.value / 2
        ):
            missing += [str(u) for u in worst.units if u not in clear.units]  # They are clear only together.
        # The sentence names only what the advice names.
        shown = [unit for unit in worst.units if str(unit) in missing or not missing][:_SHOWN] or worst.units
        more = len(worst.units) - len(shown)
        reading = (
            f"{join([*shown, f'{more} more'] if more else shown)} take{'s' * (len(worst.units) == 1)} over "
            f"{effect} of the behaviour on the loss of {worst.name}."
        )
    if check.verdict == FAIL and len(control.draws) and effect.minus(control, prompts.bootstrap).low <= 0:
        reading += " Random units take over as much."
        advice = "Everything matters more once that part is gone. Try the logit difference, or resampling."
        check = replace(check, verdict=INCONCLUSIVE, advice=advice)
    fresh = [confirmed.get(unit, Estimate()).columns("held_out") for unit in found.table["unit"]]
    table = found.table.join(pd.DataFrame(fresh)).assign(missing=found.table["unit"].isin(missing))
    blind = "The metric has no gradient, so backups that other backups cover completely were not looked for."
    part = PartialResult({"missing": missing}, {"takeover": table}, [] if ablator.has_gradients else [blind])
    return replace(check, reading=reading, part=part).advised(
        f"Add {join(missing or worst.units)} to the circuit, and audit again."
    )


def specific(audit: Audit) -> Check:
    """The effect is the rise in loss without the circuit, in nats a token."""
    controls, collateral, placed = audit.controls, audit.collateral, any(unit.at for unit in audit.units)
    # Ordinary text has no spans.
    sets = [[replace(u, at=None) for u in units] for units in (audit.units, *controls.sets[:RANDOM_SETS])]
    audit.ablator.release()
    loss, rises = collateral.rises(list(filter(None, sets)), audit.ablator.replacement)
    effect, control, *_ = *beside_controls(rises, collateral.bootstrap, controls), Estimate()
    text = "ordinary text" if collateral.source == "given" else "the model's own text"
    reading = (
        f"Without the circuit{' at any position' * placed}, the loss on {text} goes from {loss:.2f} to "
        f"{loss + effect.value:.2f} nats a token."
    )
    advice = "Give more ordinary text with --text, since the interval reaches across the threshold."
    check = judged(reading, effect, control, audit.options.bands["specific"])
    return replace(check, advice=advice, part=PartialResult({"text_source": collateral.source})).advised(
        "Some members serve other text too. Do not call them this task's own, or limit the claim to the rest."
    )
