"""Is anything missing: a unit that carries much, or units that take over when members are removed?"""

import math
from dataclasses import replace
from functools import partial

import pandas as pd

from lesion.engine.forward.edits import INTACT, Edits
from lesion.methods.audit import takeover
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.finding import some
from lesion.methods.audit.scale import FEW, ScaledPrompts
from lesion.methods.audit.takeover import Substitutes, Takeover
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, Contest, judged, skipped
from lesion.methods.common.part import PartialResult
from lesion.stats.estimate import Estimate, percent
from lesion.units import Target, join


def complete(audit: Audit) -> Check:
    """Measure again, on fresh prompts, what the search found."""
    if not audit.can_search:
        return skipped("One side of the split does not show the behaviour, so no search was made.", owed=True)
    if (found := audit.backups) is None:
        return skipped(
            f"The circuit holds every {audit.ablator.noun} of its kinds, so nothing is outside it."
        )
    ablator, worst, band = audit.ablator, found.worst, audit.options.bands["complete"]
    effect, again = taken_over(ablator, ablator.fresh, worst), dict[Target, Estimate]()
    made_up, noun = effect if effect.value > 0 else "none", ablator.noun
    reading = (
        f"No outside {noun} carries or takes over much: the strongest make up {made_up} of the behaviour."
    )
    check, missing = judged(reading, effect, Estimate(), band), list[Target]()
    if check.verdict != PASS:
        again, confirmed = _confirmed(audit, found)
        missing = _missing(ablator, worst, confirmed, check)
        check = judged(_reading(worst, effect, missing, noun), effect, Estimate(), band)
    wang = _widest_gap(audit)

    def overruled() -> bool:
        return wang.verdict != PASS and check.verdict not in (FAIL, wang.verdict)

    check = check if overruled() else _beside_random(audit, check, worst)
    names = [str(unit) for unit in missing]
    by_name = {str(unit): share for unit, share in again.items()}
    fresh = [by_name.get(unit, Estimate()).columns("held_out") for unit in found.table["unit"]]
    table = found.table.join(pd.DataFrame(fresh)).assign(missing=found.table["unit"].isin(names))
    blind = "The metric has no gradient, so backups that other backups cover completely were not looked for."
    part = PartialResult({"missing": names}, {"takeover": table}, [] if ablator.has_gradients else [blind])
    rests = [unit for unit in missing if unit.spared]
    everywhere = f" The claim has {join(rests)} at some positions only." if rests else ""
    advice = f"Add {join(missing or worst.units)} to the circuit, and audit again.{everywhere}"
    if overruled():
        check = wang.saying(
            f"The strongest outside {noun}s that were found make up {made_up} of the behaviour."
        )
        advice = (
            f"{advice if missing else ''} More is spread over many {noun}s, so try a larger circuit.".strip()
        )
    elif wang.verdict == FAIL:
        check = check.saying(wang.reading)
    return replace(check, part=part | wang.part).advised(advice)


def taken_over(ablator: Ablator, prompts: ScaledPrompts, group: Substitutes) -> Estimate:
    return takeover.shares(ablator, prompts, [group])[0]


def _confirmed(audit: Audit, found: Takeover) -> tuple[dict[Target, Estimate], list[Target]]:
    """Each named unit's takeover on the fresh prompts, and those that show there too.

    Later backups mask an earlier one, so it also counts if its direct effect grows.
    """
    ablator, again, clear = audit.ablator, dict[Target, Estimate](), set[Target]()
    bar = takeover.NAMED * audit.options.bands["complete"][1]
    for look in ablator.fresh.looks():
        hopeless = {unit for unit, share in again.items() if share.high < bar}
        waiting = {unit: group for unit, group in found.named.items() if unit not in clear | hopeless}
        again |= zip(waiting, takeover.shares(ablator, look, list(waiting.values())), strict=True)
        clear |= {unit for unit in waiting if again[unit].low > 0}
        if len(look.examples) > 3 * FEW:
            break
    rest = [u for u, group in found.named.items() if u not in clear and group.name == takeover.WHOLE]
    if rest and ablator.has_gradients:
        prompts, bases = ablator.fresh.first(2 * FEW), [ablator.without(audit.units), INTACT]
        after, before = ablator.effects(bases, (), direct=True, prompts=prompts)
        places = [ablator.units.index(replace(unit, spared=frozenset())) for unit in rest]
        growths = zip(rest, prompts.shares((after - before)[places]), strict=True)
        clear |= {unit for unit, growth in growths if growth.low > bar}
    return again, [unit for unit in found.named if unit in clear]


def _missing(ablator: Ablator, worst: Substitutes, missing: list[Target], check: Check) -> list[Target]:
    clear = replace(worst, units=[unit for unit in worst.units if unit in missing])
    if check.verdict == FAIL and (
        not clear.units or taken_over(ablator, ablator.fresh, clear).value < check.effect.value / 2
    ):
        missing += [unit for unit in worst.units if unit not in missing]  # They are clear only together.
    return missing


def _reading(worst: Substitutes, effect: Estimate, missing: Units, noun: str) -> str:
    """It names only what the advice names, and accounts for all of that."""
    named, size = [unit for unit in worst.units if unit in missing or not missing], len(worst.units)
    if not worst.part:
        does = "carries" if worst.sign > 0 else "holds back"
        reading = f"{worst.units[0]} is outside the circuit, and {does} {effect} of the behaviour."
    else:
        who = some(named, size - len(named), noun)
        reading = f"Without {worst.name}, {who} take{'s' * (size == 1)} over {effect} of the behaviour."
    if others := [unit for unit in missing if unit not in worst.units]:
        reading += f" {some(others)} {'is' if len(others) == 1 else 'are'} missing too."
    return reading


def _beside_random(audit: Audit, check: Check, worst: Substitutes) -> Check:
    """Here it is a failure that says nothing if random units do as much."""
    ablator, few = audit.ablator, audit.ablator.fresh.first(FEW)

    def measure(units: Units) -> Estimate:
        return taken_over(ablator, few, replace(worst, units=units))

    own, contest = (
        measure(worst.units),
        Contest(ablator.controls(worst.units, audit.units), measure, few.bootstrap),
    )
    # A unit that carries much is missing, however many others do.
    decides = check.verdict == FAIL and bool(worst.part)
    won, control, drawn = contest.run((lambda value: value < own.value / 2) if decides else None)
    check = replace(check, control=control, drawn=drawn)
    check = check.saying(f"Random sets get {control}.") if drawn else check
    # Few units are left in some layers, so the draws may be these very units.
    if decides and drawn and not won and control.value > check.band[1]:
        advice = "Everything matters more once that part is gone. Try the logit difference, or resampling."
        return replace(check, verdict=INCONCLUSIVE, advice=advice)
    return check


def _pair(audit: Audit, part: Units) -> tuple[Edits, Edits]:
    """The model without a part, and the circuit alone without it."""
    return audit.ablator.without(part), audit.ablator.alone([*audit.roles.keys() - set(part)])


def _gap(pair: tuple[Edits, Edits], prompts: ScaledPrompts) -> Estimate:
    return prompts.shares(prompts.harms([pair]))[0]


def _widest_gap(audit: Audit) -> Check:
    """Wang et al.'s test, which also finds what is spread over too many units to name.

    Without any part, the model may do no better than the circuit alone by more than `sufficient` allows.
    """
    ablator, bands, few = audit.ablator, audit.options.bands, audit.ablator.searched.first(FEW)
    pairs = {name: _pair(audit, part) for name, part in takeover.parts_of(audit.roles).items()}
    left = few.left([edits for pair in pairs.values() for edits in pair]).mean(1) / few.whole.value
    table = pd.DataFrame({"part": list(pairs), "model": left[::2], "circuit": left[1::2]})
    table["gap"] = table["model"] - table["circuit"]
    # Removing a part that opposes the answer magnifies all the rest, and the gap with it.
    gains = table["model"].clip(lower=1)
    place = int((table["gap"] / gains).argmax())
    most = float(gains[place]) * max(1 - bands["sufficient"][0], bands["complete"][1])
    name, band = list(pairs)[place], (-math.inf, most)
    gap = _gap(pairs[name], ablator.fresh.settle(partial(_gap, pairs[name]), band))
    values = {key: None if math.isnan(value) else value for key, value in gap.columns("gap").items()}
    summary = {"gap": {"part": name, "at_most": band[1]} | values}
    than = f"{'more' if gap.value > 0 else 'less'} of the behaviour than the circuit alone does"
    reading = f"Without {name}, the model keeps {than}, by {percent(abs(gap.value))}."
    wang = judged(reading, gap, Estimate(), band)
    return replace(wang, part=PartialResult(summary, {"gaps": table}))
