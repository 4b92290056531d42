"""Every check of the audit, and the order in which they run."""

from collections.abc import Callable

from lesion.methods.audit import behaviour, members, other_methods, robustness
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.options import THRESHOLDS
from lesion.methods.audit.verdicts import ASKED, NO_SCALE, Check

CHECKS: dict[str, Callable[[Audit], Check | None]] = {
    "competent": behaviour.competent,
    "complete": behaviour.complete,
    "necessary": behaviour.necessary,
    "sufficient": behaviour.sufficient,
    "minimal": members.minimal,
    "specific": behaviour.specific,
    "robust": robustness.robust,
    "retrieval": other_methods.retrieval,
    "dictionary": other_methods.dictionary,
}
"""In the order that lets them share their passes. One that gives None does not apply, and is not reported.

`probe` is not here, since it runs the model by itself, after these.
"""
_IN_SHARES = ("complete", "necessary", "sufficient", "minimal", "robust")
"""These read their effects as shares of the behaviour, so there must be some."""


def run_checks(audit: Audit) -> dict[str, Check]:
    for name, run in CHECKS.items():
        if not audit.options.wants(name):
            audit.done[name] = ASKED
        elif name in _IN_SHARES and not audit.ablator.tested.has_scale:
            audit.done[name] = NO_SCALE
        elif check := run(audit):
            audit.done[name] = check
    return {name: audit.done[name] for name in THRESHOLDS if name in audit.done}
