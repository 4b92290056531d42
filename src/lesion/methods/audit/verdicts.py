"""From an effect, its interval and its control to a verdict."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lesion.methods.audit.options import Band
from lesion.methods.common.controls import Controls
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Bootstrap
from lesion.stats.estimate import Estimate, percent
from lesion.stats.sequential import beats_most
from lesion.units import Target

PASS, FAIL, INCONCLUSIVE, SKIPPED = "pass", "fail", "inconclusive", "skipped"
FEWEST = 8
"""On fewer distinct prompts, intervals miss too often to give one."""
# Random sets that are only shown beside a verdict, and do not decide it.
_SHOWN_SETS = 3
_HOPELESS = 50


@dataclass(frozen=True)
class Check:
    verdict: str
    reading: str
    """What was found, in a sentence or two."""
    advice: str = ""
    """What to try next, unless it passed."""
    effect: Estimate = field(default_factory=Estimate)
    control: Estimate = field(default_factory=Estimate)
    band: Band = (-math.inf, math.inf)
    part: PartialResult = field(default_factory=PartialResult)
    owed: bool = False
    """Whether it was skipped although the claim needs it."""
    drawn: Sequence[float] = ()
    """The effect of each random set that was measured."""
    needed: float = math.nan
    """About how many prompts would settle it."""

    def row(self) -> dict[str, Any]:
        least, most = (end if math.isfinite(end) else math.nan for end in self.band)
        return (
            {"verdict": self.verdict}
            | self.effect.columns("effect")
            | self.control.columns("control")
            | {"at_least": least, "at_most": most, "reading": self.reading, "advice": self.advice}
            | {"n_controls": len(self.drawn), "prompts_needed": self.needed}
        )

    def saying(self, sentence: str) -> "Check":
        return replace(self, reading=f"{self.reading} {sentence}")

    def advised(self, on_failure: str) -> "Check":
        advice = {FAIL: on_failure, INCONCLUSIVE: self.advice}
        return replace(self, advice=advice.get(self.verdict, ""))

    def with_prompts_needed(self, given: int, fewest: int) -> "Check":
        """Say what would settle it, unless other advice does. `fewest` would give it an interval."""
        if self.verdict != INCONCLUSIVE or self.advice:
            return self
        if math.isnan(self.effect.low):
            advice = f"{given} distinct prompts are too few for an interval. Give at least {fewest}."
            return replace(self, advice=advice, needed=fewest)
        value, low, high = self.effect.value, self.effect.low, self.effect.high
        threshold = min(self.band, key=lambda end: abs(end - value))
        reach = high - value if threshold > value else value - low
        if reach**2 >= _HOPELESS * (threshold - value) ** 2:
            return replace(self, advice="It is so near the threshold that more prompts may not settle it.")
        # An interval shrinks with the root of the number of prompts.
        needed = given * max((reach / (threshold - value)) ** 2, 1.25)
        step = 10 ** max(int(math.log10(needed)) - 1, 1)
        needed = math.ceil(needed / step) * step
        return replace(self, advice=f"About {needed:,} prompts would settle it.", needed=needed)


def skipped(reason: str, *, owed: bool = False) -> Check:
    return Check(SKIPPED, reason, owed=owed)


ASKED = skipped("It was skipped on request.")
NO_SCALE = skipped(
    "The intact model does not clearly beat one with everything ablated, so there is no behaviour to "
    "explain.",
    owed=True,
)


def verdict_of(effect: Estimate, band: Band) -> str:
    """The whole interval must lie on one side of the threshold."""
    inside = band[0] <= effect.low and effect.high <= band[1]
    return PASS if inside else FAIL if effect.high < band[0] or effect.low > band[1] else INCONCLUSIVE


def judged(reading: str, effect: Estimate, control: Estimate, band: Band) -> Check:
    """Unless it passes, the reading goes on to say what would."""
    check, (least, most) = Check(verdict_of(effect, band), reading, "", effect, control, band), band
    ends = [percent(end) for end in band if math.isfinite(end)]
    asked = " to ".join(ends) + " or more" * math.isinf(most) + " or less" * math.isinf(least)
    doubt = interval(effect) * (check.verdict == INCONCLUSIVE)
    return check if check.verdict == PASS else check.saying(f"A pass needs {asked}{doubt}.")


def interval(effect: Estimate) -> str:
    """A clause that shows why a check is inconclusive."""
    ends = f"{percent(effect.low)} to {percent(effect.high)}"
    return "" if math.isnan(effect.low) else f", and the 95% interval runs from {ends}"


def outside(value: float, band: Band) -> float:
    """How far a value is from a band. It is 0 inside."""
    return max(band[0] - value, value - band[1], 0)


@dataclass(frozen=True)
class Contest:
    """An effect beside that of random sets of units, measured one by one until the winner is clear."""

    controls: Controls
    measure: Callable[[Sequence[Target]], Estimate]
    bootstrap: Bootstrap

    def run(self, beats: Callable[[float], bool] | None) -> tuple[bool, Estimate, list[float]]:
        """Whether most random sets are beaten, their mean, and each one's effect. None only shows a few."""
        if not self.controls.sets[0]:
            return False, Estimate(), []
        drawn = [self.measure(units) for units in self.controls.sets[:_SHOWN_SETS]]

        def wins(beaten: Callable[[float], bool]) -> Iterator[bool]:
            for place, units in enumerate(self.controls.sets):
                drawn.extend([self.measure(units)] if place == len(drawn) else [])
                yield beaten(drawn[place].value)

        won, values = beats is not None and beats_most(wins(beats)), [each.value for each in drawn]
        draws = self.controls.pooled(np.stack([each.draws for each in drawn]))
        return won, Estimate.of(float(np.mean(values)), draws, self.bootstrap), values

    def guard(self, check: Check, own: Sequence[Target], advice: str) -> Check:
        """A pass says nothing unless most random sets miss the threshold, and by more than the circuit."""

        def beats(value: float) -> bool:
            return outside(value, check.band) > outside(self.measure(own).value, check.band)

        won, control, drawn = self.run(beats if check.verdict == PASS else None)
        check = replace(check, control=control, drawn=drawn)
        check = check.saying(f"Random sets get {control}." if drawn else "Nothing is left for a control.")
        if check.verdict != PASS or (won and outside(control.value, check.band)):
            return check
        check = check.saying("Too many of them do as well.") if drawn else check
        return replace(check, verdict=INCONCLUSIVE, advice=advice if drawn else "Audit a smaller circuit.")
