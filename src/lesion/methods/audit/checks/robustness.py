"""Do the verdicts survive another kind of ablation, other counterfactuals, and other groups of prompts?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lesion.methods.audit.ablator import Ablator
from lesion.methods.audit.checks.behaviour import kept, lost
from lesion.methods.audit.checks.completeness import taken_over
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.options import Band
from lesion.methods.audit.scale import ScaledPrompts
from lesion.methods.audit.verdicts import FAIL, FEWEST, INCONCLUSIVE, PASS, Check, skipped
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.units import join

_OTHERS = "other prompts' counterfactuals"


@dataclass(frozen=True)
class _Variant:
    name: str
    check: str
    prompts: ScaledPrompts
    effect: Estimate
    reference: float
    """The size of the behaviour on all the prompts, under this ablation."""
    pooled: bool = False


def robust(audit: Audit) -> Check:
    """The effect is how far the worst variant lands on the other side of a check's threshold, if any does."""
    checks = [c for c in ("necessary", "sufficient", "complete") if audit.done[c].verdict in (PASS, FAIL)]
    if "complete" in checks and not audit.done["complete"].drawn:  # The gap decided it, and not the takeover.
        checks.remove("complete")
    groups = [variant for check in checks for variant in _by_group(audit, check)]
    datasets = {f"{audit.prompts.second.ablation} ablation": audit.prompts.second}
    datasets |= {_OTHERS: audit.prompts.shuffled} if audit.prompts.shuffled else {}
    variants = list[_Variant]()
    progress = audit.options.progress.at("Trying other ablations")
    for name, dataset in progress.track(datasets.items(), len(datasets)) if checks else ():
        audit.ablator.make_room()
        ablator = audit.ablator.under(dataset, audit.prompts.groups)
        variants += [
            _again(replace(audit, ablator=ablator, tested=ablator.tested), audit, c, name) for c in checks
        ]
        ablator.release()
    column, variants = audit.prompts.group_column, variants + groups
    covered = f"with {join(datasets)}, and for each {column}"
    if not groups:
        covered = f"with {join(datasets)}. No groups of prompts were compared, as --group-by would do"
    elif any(variant.pooled for variant in groups):
        covered += f". Groups of under {FEWEST} prompts were pooled, which can hide a failure"
    rows = [
        {"check": variant.check, "variant": variant.name, "n_prompts": len(variant.prompts.examples)}
        | variant.effect.columns("effect")
        | Estimate().columns("control")
        for variant in variants
    ]
    check = _judged(audit.done, variants, audit.options.bands["robust"], covered)
    return replace(check, part=PartialResult(tables={"variants": pd.DataFrame(rows)} if rows else {}))


def _prompts(audit: Audit, check: str) -> ScaledPrompts:
    return audit.ablator.fresh if check == "complete" else audit.tested


def _effect(audit: Audit, ablator: Ablator, check: str, prompts: ScaledPrompts) -> Estimate:
    if not prompts.has_scale:
        return Estimate()
    if check == "complete" and audit.backups:
        return taken_over(ablator, prompts, audit.backups.worst)
    return (lost if check == "necessary" else kept)(ablator, prompts, audit.units)


def _again(other: Audit, audit: Audit, check: str, name: str) -> _Variant:
    """The check's effect under another ablation, on as many prompts as it takes."""

    def on(prompts: ScaledPrompts) -> _Variant:
        return _Variant(
            name, check, prompts, _effect(audit, other.ablator, check, prompts), prompts.whole.value
        )

    band = audit.options.bands["robust"]
    return on(_prompts(other, check).settle(lambda look: _crossing(on(look), audit.done[check]), band))


def _by_group(audit: Audit, check: str) -> Iterator[_Variant]:
    """These cost no pass."""
    if not (groups := audit.prompts.groups):
        return
    rows, every = dict[str, list[int]](), _prompts(audit, check)
    for row in sorted(example.row for example in every.examples):
        rows.setdefault(groups[row], []).append(row)
    pools = _pooled(rows)
    for names, members in pools if len(pools) > 1 else ():
        name = f"{audit.prompts.group_column} {join([*names[:3], 'others'] if len(names) > 4 else names)}"
        prompts = every.only(set(members))
        effect = _effect(audit, audit.ablator, check, prompts)
        yield _Variant(name, check, prompts, effect, every.whole.value, len(names) > 1)


def _pooled(rows: dict[str, list[int]]) -> list[tuple[list[str], list[int]]]:
    pools = [([name], members) for name, members in rows.items() if len(members) >= FEWEST]
    small: list[tuple[list[str], list[int]]] = []
    for name, members in rows.items():
        if len(members) < FEWEST:
            names, before = small.pop() if small and len(small[-1][1]) < FEWEST else ([], [])
            small.append(([*names, name], before + members))
    pools += small
    if len(pools) > 1 and len(pools[-1][1]) < FEWEST:
        (names, members), (more, rest) = pools[-2:]
        pools[-2:] = [(names + more, members + rest)]
    return pools


def _judged(checks: Mapping[str, Check], variants: Sequence[_Variant], band: Band, covered: str) -> Check:
    if not (usable := [variant for variant in variants if not math.isnan(variant.effect.low)]):
        return skipped("None of necessary, sufficient and complete has a verdict to test again.")
    crossings = [_crossing(variant, checks[variant.check]) for variant in usable]
    # Among many variants one would cross by chance, so a failure needs a bound that holds for all at once.
    bounds = [
        float(variant.prompts.bootstrap.lower_bound(np.array([c.value]), c.draws[None], len(usable))[0])
        for variant, c in zip(usable, crossings, strict=True)
    ]
    failed = max(bounds) > band[1]
    place = max(range(len(usable)), key=lambda i: bounds[i] if failed else crossings[i].high)
    worst, crossing = usable[place], crossings[place]
    low = min(crossing.low, bounds[place])
    effect = Estimate(max(crossing.value, 0), max(low, 0), max(crossing.high, 0))
    where, remedy = "On", "Limit the claim to the other prompts, or audit those prompts alone"
    if worst.name.endswith(" ablation"):
        where, remedy = "With", "Say which ablation the claim is for, or audit with that one"
    elif worst.name == _OTHERS:
        where, remedy = "With", "Say which counterfactuals the claim is for, or audit with broader ones"
    subject, advice = f"{where} {worst.name}, `{worst.check}`", ""
    if failed:
        verdict, reading = FAIL, f"{subject} goes from {checks[worst.check].effect} to {worst.effect}."
    elif not effect.high <= band[1]:
        verdict = INCONCLUSIVE
        reading = f"{subject} is {worst.effect}, but too uncertain to rule out the other verdict."
    elif doubt := _doubt(checks, variants, usable, band):
        verdict, (reading, advice) = INCONCLUSIVE, doubt
    else:
        names = list(dict.fromkeys(f"`{variant.check}`" for variant in usable))
        holds = f"{'nearly ' * (effect.value > 0)}hold{'s' * (len(names) == 1)}"
        verdict, reading = PASS, f"The verdict{'s' * (len(names) > 1)} on {join(names)} {holds} {covered}."
        reading += (
            f" The nearest to changing is `{worst.check}`, at {worst.effect} {where.lower()} {worst.name}."
        )
    return Check(verdict, reading, advice, effect, Estimate(), band).advised(f"{remedy} to see what differs.")


def _doubt(
    checks: Mapping[str, Check], variants: Sequence[_Variant], usable: Sequence[_Variant], band: Band
) -> tuple[str, str] | None:
    """A reading and advice, if some group has too little behaviour for `_crossing` to count it."""
    for variant in usable:
        check, size = checks[variant.check], variant.prompts.whole.value
        if size < variant.reference and _crossing(replace(variant, reference=size), check).low > band[1]:
            return (
                f"On {variant.name}, `{variant.check}` goes from {check.effect} to {variant.effect}, but the "
                f"behaviour there has only {percent(size / variant.reference)} of its usual size.",
                "Audit those prompts alone, or leave them out of the claim.",
            )
    if blank := [variant.name for variant in variants if math.isnan(variant.effect.low)]:
        reading = f"No behaviour could be measured for {blank[0]}. Elsewhere the verdicts hold."
        return reading, "Use more prompts there, or leave them out of the claim."
    return None


def _crossing(variant: _Variant, check: Check) -> Estimate:
    """How far its share is from the check's nearest threshold: positive on the side with the other answer.

    It is in units of the behaviour on all prompts. Dividing by a small group's own would be unstable.
    """
    if math.isnan((share := variant.effect).value):
        return share
    (least, most), value, whole = check.band, variant.effect.value, variant.prompts.whole
    if check.verdict == FAIL:
        sign, threshold = (1, least) if check.effect.value < least else (-1, most)
    else:
        sign, threshold = (-1, least) if value - least < most - value else (1, most)
    scale = sign / variant.reference
    draws = scale * (share.draws - threshold) * whole.draws
    return Estimate.of(scale * (share.value - threshold) * whole.value, draws, variant.prompts.bootstrap)
