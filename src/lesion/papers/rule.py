"""The one rule that judges every claim of every paper, and lesion's own checks."""

import math
from enum import Enum

from lesion.papers.claims import Claim
from lesion.stats.estimate import Estimate

MARGIN = 0.1
"""As a share of the claimed effect. A probe's "not used" has the same default."""

OUTCOMES = ("figure matches", "direction only", "inconclusive", "contradicted", "not run")
FIGURE, DIRECTION, INCONCLUSIVE, CONTRADICTED, NOT_RUN = OUTCOMES
CHECK_OUTCOMES = ("passed", INCONCLUSIVE, "failed", NOT_RUN)


class Evidence(Enum):
    """What a measurement shows: its outcome for a paper's claim, its outcome for a check, and why."""

    MATCHES = FIGURE, "passed", "within the margin"
    HOLDS = DIRECTION, "passed", "no figure is claimed"
    UNSETTLED = DIRECTION, INCONCLUSIVE, "the interval does not settle the figure"
    DIFFERS = DIRECTION, "failed", "the interval rules out the figure"
    OPPOSES = CONTRADICTED, "failed", "the interval rules out the claim"
    SPANS = INCONCLUSIVE, INCONCLUSIVE, "the interval reaches the baseline"
    NO_INTERVAL = INCONCLUSIVE, INCONCLUSIVE, "no interval"
    MISSING = NOT_RUN, NOT_RUN, ""

    def __init__(self, claim: str, check: str, reason: str) -> None:
        self.claim, self.check, self.reason = claim, check, reason


def accepted(claim: Claim) -> tuple[float, float]:
    """Where the whole interval must lie: around the figure, or with none, on its side of the baseline."""
    if math.isnan(claim.figure):
        return (claim.baseline, math.inf) if claim.sign > 0 else (-math.inf, claim.baseline)
    last = claim.figure if math.isnan(claim.up_to) else claim.up_to
    return (
        round(claim.figure - MARGIN * abs(claim.figure - claim.baseline), 9),
        round(last + MARGIN * abs(last - claim.baseline), 9),
    )


def weigh(claim: Claim, found: Estimate | None) -> Evidence:
    """Only the interval counts, so noise can earn neither a match nor a contradiction."""
    if found is None:
        return Evidence.MISSING
    if any(map(math.isnan, (found.value, found.low, found.high))):
        return Evidence.NO_INTERVAL
    # As effects: 0 is the baseline, and the claim is positive.
    low, high = sorted(claim.sign * (end - claim.baseline) for end in (found.low, found.high))
    least, most = sorted(claim.sign * (end - claim.baseline) for end in accepted(claim))
    if low <= 0:
        return Evidence.OPPOSES if high <= 0 or high < least else Evidence.SPANS
    if math.isnan(claim.figure):
        return Evidence.HOLDS
    if least <= low and high <= most:
        return Evidence.MATCHES
    return Evidence.DIFFERS if high < least or most < low else Evidence.UNSETTLED
