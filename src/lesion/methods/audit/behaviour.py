"""Does the model do the task? Is the circuit necessary and sufficient for it, and specific to it?"""

import math
from dataclasses import replace

import numpy as np

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.circuit import AuditedCircuit
from lesion.methods.audit.options import Band
from lesion.methods.audit.verdicts import Check, against_control, judge, skipped
from lesion.methods.common import accuracy
from lesion.methods.common.collateral import RANDOM_SETS, Collateral
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.dataset import COMPETENT
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.stats.shares import share
from lesion.units import NOUNS, join

_SUGGESTED, _WORTH_ADDING = 5, 0.01


def competent(ablator: Ablator, band: Band | None) -> Check:
    metric = ablator.tested.examples[0].answer_metric
    if metric is Metric.KL:
        return skipped("The prompts have no answers, so the model's own predictions are the behaviour.")
    band = band or (COMPETENT[metric], math.inf)
    _, correct, top_choice = ablator.tested.values([INTACT, ablator.floor])
    effect, control = (Estimate(*share(hits)) for hits in correct)
    intact, floor = ((metric, won.mean(), top.mean()) for won, top in zip(correct, top_choice, strict=True))
    reading = (
        f"Intact, {accuracy.in_words(*intact)}; with everything ablated, on {accuracy.in_figures(*floor)}."
    )
    return Check(judge(effect, band), reading, "", effect, control, band).advised(
        "Look at the prompts' tokens, and try --bos or --chat, easier prompts or a larger model."
    )


def necessary(circuit: AuditedCircuit, band: Band, missing: Units) -> Check:
    prompts = circuit.ablator.tested
    effect, control = prompts.compared(circuit.lost(prompts), circuit.controls)
    reading = f"Removing the circuit takes away {effect} of the behaviour."
    if effect.value < -0.0005:
        reading = f"Removing the circuit adds {percent(-effect.value)} to the behaviour."
    check = against_control(
        Check(judge(effect, band), reading, "", effect, control, band),
        prompts.bootstrap,
        "Removing almost any units like these harms the model. Try a smaller circuit, or a gentler ablation.",
    )
    if missing:
        return check.advised("Others take over, as `complete` shows. Add them, and audit again.")
    return check.advised(_additions(circuit) if check.verdict == "fail" else "")


def sufficient(circuit: AuditedCircuit, band: Band) -> Check:
    ablator, prompts = circuit.ablator, circuit.ablator.tested
    effect, control = prompts.compared(circuit.kept(prompts), circuit.controls)
    others = join(NOUNS[kind] for kind in ablator.kinds)
    left = (
        f"the behaviour is reversed, to {effect}" if effect.high < 0 else f"{effect} of the behaviour is left"
    )
    check = against_control(
        Check(judge(effect, band), f"With every other {others} ablated, {left}.", "", effect, control, band),
        prompts.bootstrap,
        "The behaviour hardly needs these kinds of unit. Audit a circuit that has other kinds too.",
    )
    return check.advised(
        _additions(circuit, opposing=effect.value > band[1]) if check.verdict == "fail" else ""
    )


def _additions(circuit: AuditedCircuit, *, opposing: bool = False) -> str:
    """Names the outside units with the largest effects in the intact model."""
    ablator = circuit.ablator
    outside = ablator.outside(circuit.units)
    harms = ablator.effects(INTACT, outside).mean(1) * [unit in outside for unit in ablator.units]
    harms = -harms if opposing else harms
    least = max(0.1 * harms.max(), _WORTH_ADDING * abs(ablator.searched.whole.value))
    top = [ablator.units[i] for i in np.argsort(-harms)[:_SUGGESTED] if harms[i] > least]
    placed = " Or widen its spans." * any(unit.at for unit in circuit.units)
    if not top and ablator.proposed:
        return "The proposal did not carry over to these prompts. Try more varied ones, or other --units."
    if not top:
        return f"Try other kinds of unit, or leave out --circuit to have one proposed.{placed}"
    what = "work most against the answer" if opposing else "matter most"
    return f"Try adding the outside units that {what}: {join(top)}.{placed}"


def specific(circuit: AuditedCircuit, collateral: Collateral, band: Band) -> Check:
    """The effect is the rise in loss without the circuit, in nats a token."""
    controls, placed = circuit.controls, any(unit.at for unit in circuit.units)
    # Ordinary text has no spans.
    sets = [[replace(u, at=None) for u in units] for units in (circuit.units, *controls.sets[:RANDOM_SETS])]
    circuit.ablator.release()
    loss, rises = collateral.rises(list(filter(None, sets)), circuit.ablator.replacement)
    effect, control, *_ = *beside_controls(rises, collateral.bootstrap, controls), Estimate()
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
