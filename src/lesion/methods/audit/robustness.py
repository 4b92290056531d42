"""Do the answers survive another kind of ablation, and other groups of prompts?"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lesion.methods.audit.ablator import Ablator, ScaledPrompts
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.options import Band
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, skipped
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.units import join

# Smaller groups are pooled, since their intervals would say nothing.
_GROUP = 8
_RANDOM_SETS = 3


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


def robust(audit: Audit) -> Check:
    """The effect is how far the worst variant lands on the other side of a check's threshold."""
    checks = [c for c in ("necessary", "sufficient", "complete") if audit.done[c].verdict in (PASS, FAIL)]
    groups = [variant for check in checks for variant in _by_group(audit, check)]
    audit.ablator.release()
    second = Ablator(audit.ablator.runner, audit.prompts.second, audit.options)
    again = replace(audit, ablator=second, n_sets=_RANDOM_SETS)
    name, column = f"{audit.prompts.second.ablation} ablation", audit.prompts.group_column
    variants = [_variant(again, c, name) for c in checks if c != "complete" or again.backups] + groups
    covered = f"under {name} and across each {column}"
    if not groups:
        covered = f"under {name}. No groups of prompts were compared"
    elif any(variant.pooled for variant in groups):
        covered = (
            f"under {name} and by {column}. Groups of under {_GROUP} prompts were pooled with others, which "
            "can hide a failure"
        )
    rows = [
        {"check": variant.check, "variant": variant.name, "n_prompts": len(variant.prompts.examples)}
        | variant.effect.columns("effect")
        | variant.control.columns("control")
        for variant in variants
    ]
    check = _judged(audit.done, variants, audit.options.bands["robust"], covered)
    return replace(check, part=PartialResult(tables={"variants": pd.DataFrame(rows)} if rows else {}))


def _prompts(audit: Audit, check: str) -> ScaledPrompts:
    return audit.ablator.fresh if check == "complete" else audit.ablator.tested


def _variant(audit: Audit, check: str, name: str, rows: Collection[int] | None = None) -> _Variant:
    """The check's effect, read again on all of its prompts or on some."""
    every, backups = _prompts(audit, check), audit.backups if check == "complete" else None
    prompts = every if rows is None else every.only(rows)
    values = backups.values if backups else audit.lost if check == "necessary" else audit.kept
    effect = control = Estimate()
    if prompts.has_scale:
        effect, control = prompts.compared(values(prompts), (backups or audit).controls)
    return _Variant(name, check, prompts, effect, control, every.whole.value)


def _by_group(audit: Audit, check: str) -> Iterator[_Variant]:
    """These cost no pass."""
    if not (groups := audit.prompts.groups):
        return
    rows: dict[str, list[int]] = {}
    for row in sorted(example.row for example in _prompts(audit, check).examples):
        rows.setdefault(groups[row], []).append(row)
    pools = _pooled(rows)
    for names, members in pools if len(pools) > 1 else ():
        listed = join([*names[:3], "others"] if len(names) > 4 else names)
        variant = _variant(audit, check, f"{audit.prompts.group_column} {listed}", set(members))
        yield replace(variant, pooled=len(names) > 1)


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


def _judged(checks: Mapping[str, Check], variants: Sequence[_Variant], band: Band, covered: str) -> Check:
    if not (usable := [variant for variant in variants if not math.isnan(variant.effect.value)]):
        return skipped("None of necessary, sufficient and complete has an answer to test again.")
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
    where, remedy = "On", "Limit the claim to the other prompts, or audit those prompts alone"
    if worst.name.endswith(" ablation"):
        where, remedy = "With", "Say which ablation the claim is for, or audit with that one"
    subject, advice = f"{where} {worst.name}, `{worst.check}`", ""
    if failed:
        verdict, reading = FAIL, f"{subject} goes from {checks[worst.check].effect} to {worst.effect}."
    elif not effect.high <= band[1]:
        verdict = INCONCLUSIVE
        reading = f"{subject} is {worst.effect}, but too uncertain to rule out the other answer."
    elif doubt := _doubt(checks, variants, usable, band):
        verdict, (reading, advice) = INCONCLUSIVE, doubt
    else:
        verdict, reading = PASS, f"The answers {'nearly ' * (effect.value > 0)}hold {covered}."
    return Check(verdict, reading, advice, effect, control, band).advised(f"{remedy} to see what differs.")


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
