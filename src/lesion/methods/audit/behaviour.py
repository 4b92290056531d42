"""Does the model do the task, and is the circuit necessary and sufficient for it?"""

import math
from dataclasses import dataclass

import numpy as np

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT
from lesion.methods.audit.bench import Bench, Sample, Units
from lesion.methods.audit.request import Band
from lesion.methods.audit.verdicts import Check, against_control, judge, skipped
from lesion.methods.common import accuracy
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import COMPETENT
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, percent
from lesion.stats.shares import share
from lesion.units import NOUNS, join

_SUGGESTED, _WORTH_ADDING = 5, 0.01


def competent(bench: Bench, band: Band | None) -> Check:
    metric = bench.tested.examples[0].answer_metric
    if metric is Metric.KL:
        return skipped("The prompts have no answers, so the model's own predictions are the behaviour.")
    band = band or (COMPETENT[metric], math.inf)
    _, correct, top_choice = bench.tested.values([INTACT, bench.floor])
    effect, control = (Estimate(*share(hits)) for hits in correct)
    intact, floor = ((metric, won.mean(), top.mean()) for won, top in zip(correct, top_choice, strict=True))
    reading = (
        f"Intact, {accuracy.in_words(*intact)}; with everything ablated, on {accuracy.in_figures(*floor)}."
    )
    return Check(judge(effect, band), reading, "", effect, control, band).advised(
        "Look at the prompts' tokens, and try --bos or --chat, easier prompts or a larger model."
    )


@dataclass(frozen=True)
class Knockouts:
    """The circuit and its random sets, removed and alone."""

    bench: Bench
    circuit: Units
    controls: Controls

    def lost(self, sample: Sample) -> Floats:
        """[1 + random sets, prompts]."""
        pairs = [(INTACT, self.bench.without(units)) for units in (self.circuit, *self.controls.sets)]
        return sample.harms(pairs, self.bench.progress.at("Removing the circuit, and random sets"))

    def kept(self, sample: Sample) -> Floats:
        """[1 + random sets, prompts]."""
        edit_sets = [self.bench.alone(units) for units in (self.circuit, *self.controls.sets)]
        return sample.left(edit_sets, self.bench.progress.at("Running the circuit alone, and random sets"))


def necessary(knockouts: Knockouts, band: Band, missing: Units) -> Check:
    sample = knockouts.bench.tested
    effect, control = sample.compared(knockouts.lost(sample), knockouts.controls)
    reading = f"Removing the circuit takes away {effect} of the behaviour."
    if effect.value < -0.0005:
        reading = f"Removing the circuit adds {percent(-effect.value)} to the behaviour."
    check = against_control(
        Check(judge(effect, band), reading, "", effect, control, band),
        sample.bootstrap,
        "Removing almost any units like these harms the model. Try a smaller circuit, or a gentler ablation.",
    )
    if missing:
        return check.advised("Others take over, as `complete` shows. Add them, and audit again.")
    return check.advised(_additions(knockouts) if check.verdict == "fail" else "")


def sufficient(knockouts: Knockouts, band: Band) -> Check:
    bench, sample = knockouts.bench, knockouts.bench.tested
    effect, control = sample.compared(knockouts.kept(sample), knockouts.controls)
    others = join(NOUNS[kind] for kind in bench.kinds)
    left = (
        f"the behaviour is reversed, to {effect}" if effect.high < 0 else f"{effect} of the behaviour is left"
    )
    check = against_control(
        Check(judge(effect, band), f"With every other {others} ablated, {left}.", "", effect, control, band),
        sample.bootstrap,
        "The behaviour hardly needs these kinds of unit. Audit a circuit that has other kinds too.",
    )
    return check.advised(
        _additions(knockouts, opposing=effect.value > band[1]) if check.verdict == "fail" else ""
    )


def _additions(knockouts: Knockouts, *, opposing: bool = False) -> str:
    """Names the outside units with the largest effects in the intact model."""
    bench = knockouts.bench
    outside = set(bench.outside(knockouts.circuit))
    harms = bench.effects(INTACT, outside).mean(1) * [unit in outside for unit in bench.units]
    harms = -harms if opposing else harms
    least = max(0.1 * harms.max(), _WORTH_ADDING * abs(bench.searched.whole.value))
    top = [bench.units[i] for i in np.argsort(-harms)[:_SUGGESTED] if harms[i] > least]
    placed = " Or widen its spans." * any(unit.at for unit in knockouts.circuit)
    if not top and bench.proposed:
        return "The proposal did not carry over to these prompts. Try more varied ones, or other --units."
    if not top:
        return f"Try other kinds of unit, or leave out --circuit to have one proposed.{placed}"
    what = "work most against the answer" if opposing else "matter most"
    return f"Try adding the outside units that {what}: {join(top)}.{placed}"
