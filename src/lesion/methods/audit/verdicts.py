"""From an effect, its interval and its control to a verdict."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lesion.methods.audit.options import Band
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Bootstrap
from lesion.stats.estimate import Estimate

PASS, FAIL, INCONCLUSIVE, SKIPPED = "pass", "fail", "inconclusive", "skipped"
MORE_PROMPTS = "Use more prompts, since the interval reaches across the threshold."


@dataclass(frozen=True)
class Check:
    verdict: str
    reading: str
    """What was found, in a sentence."""
    advice: str = ""
    """What to try next, unless it passed."""
    effect: Estimate = field(default_factory=Estimate)
    control: Estimate = field(default_factory=Estimate)
    band: Band = (-math.inf, math.inf)
    part: PartialResult = field(default_factory=PartialResult)
    owed: bool = False
    """Whether it was skipped although the claim needs it."""

    def row(self) -> dict[str, Any]:
        least, most = (end if math.isfinite(end) else math.nan for end in self.band)
        return (
            {"verdict": self.verdict}
            | self.effect.columns("effect")
            | self.control.columns("control")
            | {"at_least": least, "at_most": most, "reading": self.reading, "advice": self.advice}
        )

    def against_control(self, bootstrap: Bootstrap, advice: str) -> "Check":
        """A pass says nothing if random units pass too, or are not clearly further from the threshold."""
        effect, control, (least, most) = self.effect, self.control, self.band
        if self.verdict != PASS:
            return self
        if math.isnan(control.value):
            reading = f"{self.reading} No units are left for a control."
            return replace(self, verdict=INCONCLUSIVE, reading=reading, advice="Audit a smaller circuit.")
        side = 1 if control.value < least else -1 if control.value > most else 0
        if bootstrap.interval(side * (effect.draws - control.draws))[0] > 0:
            return self
        reading = f"{self.reading} Random units do {'almost ' * bool(side)}as well."
        return replace(self, verdict=INCONCLUSIVE, reading=reading, advice=advice)

    def advised(self, on_failure: str) -> "Check":
        advice = {FAIL: on_failure, INCONCLUSIVE: self.advice or MORE_PROMPTS}
        return replace(self, advice=advice.get(self.verdict, ""))


def skipped(reason: str, *, owed: bool = False) -> Check:
    return Check(SKIPPED, reason, owed=owed)


ASKED = skipped("It was skipped on request.")
NO_SCALE = skipped(
    "The intact model does not clearly beat one with everything ablated, so there is no behaviour to "
    "explain.",
    owed=True,
)


def judged(reading: str, effect: Estimate, control: Estimate, band: Band) -> Check:
    """The whole interval must lie on one side of the threshold."""
    inside = band[0] <= effect.low and effect.high <= band[1]
    outside = effect.high < band[0] or effect.low > band[1]
    return Check(PASS if inside else FAIL if outside else INCONCLUSIVE, reading, "", effect, control, band)
