"""Does the model do the task? Is the circuit necessary and sufficient, also prompt by prompt?"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT, Edits
from lesion.methods.audit import finding
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.scale import FEW, ScaledPrompts
from lesion.methods.audit.verdicts import FAIL, Check, Contest, judged, skipped
from lesion.methods.common import accuracy
from lesion.methods.common.dataset import COMPETENT
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.stats.shares import grouped_share
from lesion.units import join

_SUGGESTED, _WORTH_ADDING, _WORST = 5, 0.01, 5
Measure = Callable[[Ablator, ScaledPrompts, Units], Estimate]


def lost(ablator: Ablator, prompts: ScaledPrompts, units: Units) -> Estimate:
    return prompts.shares(prompts.harms([(INTACT, ablator.without(units))]))[0]


def kept(ablator: Ablator, prompts: ScaledPrompts, units: Units) -> Estimate:
    return prompts.shares(prompts.left([ablator.alone(units)]))[0]


def _matched(ablator: Ablator, prompts: ScaledPrompts, units: Units) -> Estimate:
    return prompts.matches([ablator.alone(units)])[0]


def competent(audit: Audit) -> Check:
    prompts = audit.tested
    metric = prompts.examples[0].answer_metric
    if metric is Metric.KL:
        return skipped("The prompts have no answers, so the model's own predictions are the behaviour.")
    band = audit.options.bands.get("competent", (COMPETENT[metric], math.inf))
    _, correct, top_choice = prompts.values([INTACT, audit.ablator.floor])
    copies = np.unique([example.original for example in prompts.examples], return_inverse=True)[1]
    effect, control = (
        Estimate(float(hits.mean())) if prompts.bootstrap.too_few else grouped_share(hits, copies)
        for hits in correct
    )
    intact, floor = ((metric, won.mean(), top.mean()) for won, top in zip(correct, top_choice, strict=True))
    reading = (
        f"Intact, {accuracy.in_words(*intact)}; with everything ablated, on {accuracy.in_figures(*floor)}."
    )
    return judged(reading, effect, control, band).advised(
        "Look at the prompts' tokens, and try --bos or --chat, easier prompts or a larger model."
    )


def _beside_random(audit: Audit, name: str, measure: Measure, reading: str, advice: str) -> Check:
    """Random sets are far from a circuit that passes, so the first few prompts do for them."""
    ablator, few = audit.ablator, audit.tested.first(FEW)
    check = judged(
        reading, measure(ablator, audit.tested, audit.units), Estimate(), audit.options.bands[name]
    )
    contest = Contest(audit.controls, lambda units: measure(ablator, few, units), few.bootstrap)
    return contest.guard(check, audit.units, advice)


def _raw(prompts: ScaledPrompts, edits: Edits) -> str:
    """A clause with what a share hides."""
    (before, after), (right, still), _ = prompts.values([INTACT, edits]).mean(2)
    example = prompts.examples[0]
    hits = "the top token stays" if example.answer_metric is Metric.KL else "the model is right"
    text = f"the {example.metric.label} goes from {before:.2f} to {after:.2f}".replace(" -", " −")
    return f"{text}, and {hits} on {still:.0%} of the prompts" + f", not {right:.0%}" * bool(right != still)


def necessary(audit: Audit) -> Check:
    effect = lost(audit.ablator, audit.tested, audit.units)
    change = f"adds {percent(-effect.value)} to" if effect.value < -0.0005 else f"takes away {effect} of"
    raw = _raw(audit.tested, audit.ablator.without(audit.units))
    check = _beside_random(
        audit,
        "necessary",
        lost,
        f"Removing the circuit {change} the behaviour: {raw}.",
        "Removing almost any set like this harms the model. Try a smaller circuit, or a gentler ablation.",
    )
    if "complete" in audit.done and audit.done["complete"].part.summary.get("missing"):
        return check.advised("Others carry it or take over, as `complete` shows. Add them, and audit again.")
    return check.advised(_additions(audit) if check.verdict == FAIL else "")


_OTHER_KINDS = "The behaviour hardly needs these kinds of unit. Audit a circuit that has other kinds too."


def sufficient(audit: Audit) -> Check:
    ablator, effect = audit.ablator, kept(audit.ablator, audit.tested, audit.units)
    others, raw = finding.others(ablator.kinds, audit.units), _raw(audit.tested, ablator.alone(audit.units))
    left = (
        f"the behaviour is reversed, to {effect}" if effect.high < 0 else f"{effect} of the behaviour is left"
    )
    reading = f"With every other {others} ablated, {left}: {raw}."
    check = _beside_random(audit, "sufficient", kept, reading, _OTHER_KINDS)
    opposing = effect.value > check.band[1]
    return check.advised(_additions(audit, opposing=opposing) if check.verdict == FAIL else "")


def faithful(audit: Audit) -> Check:
    """A mean can be right while most prompts are wrong, so errors count here by their size."""
    ablator, prompts = audit.ablator, audit.tested
    effect = _matched(ablator, prompts, audit.units)
    reading = f"Prompt by prompt, the circuit alone closes {effect} of the distance to the intact model."
    check = _beside_random(audit, "faithful", _matched, reading, _OTHER_KINDS)
    intact, alone, floor = prompts.values([INTACT, ablator.alone(audit.units), ablator.floor])[0]
    rows = [example.row for example in prompts.examples]
    table = pd.DataFrame({"row": rows, "intact": intact, "alone": alone, "floor": floor})
    worst = table.iloc[np.argsort(-np.abs(alone - intact), kind="stable")[:_WORST]].reset_index(drop=True)
    return replace(check, part=PartialResult(tables={"worst": worst})).advised(
        "See what the prompts that it explains worst have in common. Add members, or limit the claim."
    )


def with_divergence(audit: Audit, check: Check) -> Check:
    """Adds how the whole next-token distribution differs, which takes passes of its own."""
    ablator, few = audit.ablator, audit.tested.first(2 * FEW).examples
    unscored = [replace(example, answers=(), wrong_answers=(), scorer=None) for example in few]
    ablator.make_room()
    states = [ablator.alone(audit.units), ablator.floor]
    found = ablator.evaluator(unscored).measure(states)
    (kl, kl_floor), agreement = found.metric.mean(1), found.correct[0].mean()
    summary = {"agreement": float(agreement), "kl": float(kl), "kl_floor": float(kl_floor)}
    return replace(check, part=check.part | PartialResult(summary)).saying(
        f"The circuit has the model's top token on {agreement:.0%} of {len(few)} prompts, and a KL from it "
        f"of {kl:.2f}, against {kl_floor:.2f} with everything ablated."
    )


def _additions(audit: Audit, *, opposing: bool = False) -> str:
    """Names the outside units with the largest effects in the intact model."""
    ablator, outside = audit.ablator, audit.ablator.outside(audit.units)
    harms = ablator.carried(outside).mean(1) * [outside.get(u) == u for u in ablator.units]
    harms = -harms if opposing else harms
    least = max(0.1 * harms.max(), _WORTH_ADDING * abs(ablator.searched.whole.value))
    top = [ablator.units[i] for i in np.argsort(-harms)[:_SUGGESTED] if harms[i] > least]
    placed = " Or widen its spans." * any(unit.at for unit in audit.units)
    if not top and not audit.options.circuit:
        return "The proposal did not carry over to these prompts. Try more varied ones, or other --units."
    if not top and audit.options.of_edges:
        return f"No outside edge matters much by itself. Find a larger circuit with `lesion circuit`.{placed}"
    if not top:
        return f"Try other kinds of unit, or leave out --circuit to have one proposed.{placed}"
    what = "work most against the answer" if opposing else "matter most"
    return f"Try adding the outside {ablator.noun}s that {what}: {join(top)}.{placed}"
