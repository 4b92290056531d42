"""Do the answers survive another kind of ablation, and other groups of prompts?"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from lesion.methods.audit.ablator import ScaledPrompts
from lesion.methods.audit.circuit import AuditedCircuit
from lesion.methods.audit.options import Band
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, skipped
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, percent
from lesion.units import join

# Smaller groups are pooled, since their intervals would say nothing.
_GROUP = 8


@dataclass(frozen=True)
class Measure:
    """One check's effect, which can be read again on any of its prompts."""

    prompts: ScaledPrompts
    values: Callable[[ScaledPrompts], Floats]
    """→ [1 + random sets, prompts]."""
    controls: Controls


@dataclass(frozen=True)
class _Variant:
    name: str
    check: str
    prompts: ScaledPrompts
    effect: Estimate
    control: Estimate
    reference: float
    """The size of the behaviour on all the prompts, under this ablation."""
    pooled: bool = False


def measures(circuit: AuditedCircuit, names: Collection[str]) -> dict[str, Measure]:
    """Those of the named checks that can be read again."""
    tested = circuit.ablator.tested
    found = {
        "necessary": Measure(tested, circuit.lost, circuit.controls),
        "sufficient": Measure(tested, circuit.kept, circuit.controls),
    }
    if "complete" in names and circuit.can_search and circuit.backups:
        backups, controls = circuit.backups
        found["complete"] = Measure(
            circuit.ablator.fresh, partial(backups.values, controls=controls), controls
        )
    return {name: measure for name, measure in found.items() if name in names}


def _variant(name: str, check: str, measure: Measure, prompts: ScaledPrompts) -> _Variant:
    found = (
        prompts.compared(measure.values(prompts), measure.controls)
        if prompts.has_scale
        else (Estimate(), Estimate())
    )
    return _Variant(name, check, prompts, *found, measure.prompts.whole.value)


def by_group(measures: Mapping[str, Measure], column: str, groups: Sequence[str]) -> list[_Variant]:
    """These cost no pass."""
    variants = []
    for check, measure in measures.items():
        rows: dict[str, list[int]] = {}
        for example in sorted(measure.prompts.examples, key=lambda example: example.row):
            rows.setdefault(groups[example.row], []).append(example.row)
        if len(pools := _pooled(rows)) > 1:
            for names, members in pools:
                listed = join([*names[:3], "others"] if len(names) > 4 else names)
                variant = _variant(f"{column} {listed}", check, measure, measure.prompts.only(set(members)))
                variants.append(replace(variant, pooled=len(names) > 1))
    return variants


def _pooled(rows: dict[str, list[int]]) -> list[tuple[list[str], list[int]]]:
    pools = [([name], members) for name, members in rows.items() if len(members) >= _GROUP]
    small: list[tuple[list[str], list[int]]] = []
    for name, members in rows.items():
        if len(members) < _GROUP:
            names, before = small.pop() if small and len(small[-1][1]) < _GROUP else ([], [])
            small.append(([*names, name], before + members))
    pools += small
    if len(pools) > 1 and len(pools[-1][1]) < _GROUP:
        (names, members), (more, rest) = pools[-2:]
        pools[-2:] = [(names + more, members + rest)]
    return pools


def by_ablation(measures: Mapping[str, Measure], ablation: str) -> list[_Variant]:
    return [
        _variant(f"{ablation} ablation", check, measure, measure.prompts)
        for check, measure in measures.items()
    ]


def tried(ablation: str, column: str | None, groups: Sequence[_Variant]) -> str:
    """What a pass covers."""
    if not groups:
        return f"under {ablation} ablation. No groups of prompts were compared"
    if not any(variant.pooled for variant in groups):
        return f"under {ablation} ablation and across each {column}"
    return (
        f"under {ablation} ablation and by {column}. Groups of under {_GROUP} prompts were pooled with "
        "others, which can hide a failure"
    )


def robust(checks: Mapping[str, Check], variants: Sequence[_Variant], band: Band, covered: str) -> Check:
    """The effect is how far the worst variant lands on the other side of a check's threshold."""
    table = pd.DataFrame(
        [
            {"check": variant.check, "variant": variant.name, "n_prompts": len(variant.prompts.examples)}
            | variant.effect.columns("effect")
            | variant.control.columns("control")
            for variant in variants
        ]
    )
    part = PartialResult(tables={"variants": table} if variants else {})
    usable = [
        v for v in variants if checks[v.check].verdict in (PASS, FAIL) and not math.isnan(v.effect.value)
    ]
    if not usable:
        return replace(
            skipped("None of necessary, sufficient and complete has an answer to test again."), part=part
        )
    crossings = [_crossing(variant, variant.effect, checks[variant.check]) for variant in usable]
    # Among many variants one would cross by chance, so a failure needs a bound that holds for all at once.
    bounds = [
        float(variant.prompts.bootstrap.lower_bound(np.array([c.value]), c.draws[None], len(usable))[0])
        for variant, c in zip(usable, crossings, strict=True)
    ]
    failed = max(bounds) > band[1]
    place = max(range(len(usable)), key=lambda i: bounds[i] if failed else crossings[i].high)
    worst, effect = usable[place], crossings[place]
    control = _crossing(worst, worst.control, checks[worst.check])
    where = "With" if worst.name.endswith(" ablation") else "On"
    verdict, advice = FAIL if failed else PASS if effect.high <= band[1] else INCONCLUSIVE, ""
    before = checks[worst.check].effect
    reading = f"{where} {worst.name}, `{worst.check}` goes from {before} to {worst.effect}."
    if verdict == PASS:
        reading = f"The answers {'nearly ' * (effect.value > 0)}hold {covered}."
    elif verdict == INCONCLUSIVE:
        reading = (
            f"{where} {worst.name}, `{worst.check}` is {worst.effect}, but too uncertain to rule out the "
            "other answer."
        )
    if verdict == PASS and (doubt := _doubt(checks, variants, usable, band)):
        verdict, (reading, advice) = INCONCLUSIVE, doubt
    remedy = (
        "Say which ablation the claim is for" if where == "With" else "Limit the claim to the other prompts"
    )
    return Check(verdict, reading, advice, effect, control, band, part).advised(
        f"{remedy}, or audit {'with that one' if where == 'With' else 'those prompts alone'} to see what "
        "differs."
    )


def _doubt(
    checks: Mapping[str, Check], variants: Sequence[_Variant], usable: Sequence[_Variant], band: Band
) -> tuple[str, str] | None:
    """A reading and advice, if some group has too little behaviour for `_crossing` to count it."""
    for variant in usable:
        check, size = checks[variant.check], variant.prompts.whole.value
        if (
            size < variant.reference
            and _crossing(replace(variant, reference=size), variant.effect, check).low > band[1]
        ):
            return (
                f"On {variant.name}, `{variant.check}` goes from {check.effect} to {variant.effect}, but the "
                f"behaviour there has only {percent(size / variant.reference)} of its usual size.",
                "Audit those prompts alone, or leave them out of the claim.",
            )
    if blank := [variant.name for variant in variants if math.isnan(variant.effect.value)]:
        reading = f"No behaviour could be measured for {blank[0]}. Elsewhere the answers hold."
        return reading, "Use more prompts there, or leave them out of the claim."
    return None


def _crossing(variant: _Variant, share: Estimate, check: Check) -> Estimate:
    """How far a share is from the check's nearest threshold: positive on the side with the other answer.

    It is in units of the behaviour on all prompts. Dividing by a small group's own would be unstable.
    """
    if math.isnan(share.value):
        return share
    (least, most), value, whole = check.band, variant.effect.value, variant.prompts.whole
    if check.verdict == FAIL:
        sign, threshold = (1, least) if check.effect.value < least else (-1, most)
    else:
        sign, threshold = (-1, least) if value - least < most - value else (1, most)
    scale = sign / variant.reference
    draws = scale * (share.draws - threshold) * whole.draws
    return Estimate.of(scale * (share.value - threshold) * whole.value, draws, variant.prompts.bootstrap)
