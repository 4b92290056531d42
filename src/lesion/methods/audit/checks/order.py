"""Every check of the audit, and the order in which they run."""

from collections.abc import Callable, Mapping

from lesion.methods.audit.checks import (
    behaviour,
    completeness,
    members,
    other_methods,
    robustness,
    specificity,
)
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.options import THRESHOLDS
from lesion.methods.audit.verdicts import ASKED, NO_SCALE, Check

Run = Callable[[Audit], Check | None]
CHECKS: dict[str, Run] = {
    "competent": behaviour.competent,
    "complete": completeness.complete,
    "necessary": behaviour.necessary,
    "sufficient": behaviour.sufficient,
    "faithful": lambda audit: behaviour.with_divergence(audit, behaviour.faithful(audit)),
    "minimal": members.minimal,
    "specific": specificity.specific,
    "robust": robustness.robust,
    "retrieval": other_methods.retrieval,
    "dictionary": other_methods.dictionary,
}
"""In the order that lets them share their passes. One that gives None does not apply, and is not reported.

`probe` is not here, since it runs the model by itself, after these.
"""
OF_A_REPAIR = {
    "necessary": behaviour.necessary,
    "sufficient": behaviour.sufficient,
    "faithful": behaviour.faithful,
}
_IN_SHARES = ("complete", "necessary", "sufficient", "faithful", "minimal", "robust")
"""These read their effects as shares of the behaviour, so there must be some."""


def run_checks(audit: Audit, checks: Mapping[str, Run] = CHECKS) -> dict[str, Check]:
    counts = audit.prompts.counts(audit.options.holdout)
    for name, run in checks.items():
        if not audit.options.wants(name):
            audit.done[name] = ASKED
        elif name in _IN_SHARES and not audit.tested.has_scale:
            audit.done[name] = NO_SCALE
        elif check := run(audit):
            audit.done[name] = check.with_prompts_needed(*counts)
    return {name: audit.done[name] for name in THRESHOLDS if name in audit.done}
