"""The tables `claims` and `checks`, their counts, and the finding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from lesion.papers import rule
from lesion.papers.claims import Claim, Log
from lesion.stats.estimate import Estimate

_COLUMNS = {
    "claim": "str",
    **dict.fromkeys(("reported", "measured", "low", "high"), "float64"),
    **dict.fromkeys(("status", "reason", "stand_in", "stand_in_status"), "str"),
    **dict.fromkeys(("baseline", "reported_to", "accept_low", "accept_high"), "float64"),
    "exact": "bool",
    **dict.fromkeys(("command", "quantity"), "str"),
}
_WORDS = {rule.FIGURE: "the figure matches", rule.DIRECTION: "only the direction matches"}


def judge_claims(name: str, claims: Sequence[Claim], log: Log) -> pd.DataFrame:
    """A stand-in can neither bear a paper out nor contradict it, so its outcome has a separate column."""
    rows = []
    for claim in claims:
        evidence, row = _weigh(name, claim, log)
        row |= {"status": evidence.claim, "stand_in": "", "stand_in_status": ""}
        if claim.stand_in and evidence is not rule.Evidence.MISSING:
            row.update(status=rule.INCONCLUSIVE, stand_in=claim.stand_in, stand_in_status=evidence.claim)
        rows.append(row)
    return _table(rows)


def judge_checks(name: str, checks: Sequence[Claim], log: Log) -> pd.DataFrame:
    weighed = (_weigh(name, check, log) for check in checks)
    table = _table([row | {"status": evidence.check} for evidence, row in weighed])
    return table.drop(columns=["stand_in", "stand_in_status", "reported_to"]).rename(
        columns={"claim": "check", "reported": "expected"}
    )


def summarise(name: str, paper: str, claims: pd.DataFrame, checks: pd.DataFrame) -> dict[str, Any]:
    theirs, ours = _count(claims["status"], rule.OUTCOMES), _count(checks["status"], rule.CHECK_OUTCOMES)
    stood = _count(claims["stand_in_status"], rule.OUTCOMES[:-1])
    finding = f"The {len(claims)} claims about {name} from {paper}: {_listed(theirs, zeros=True)}."
    if count := claims["reason"][claims["status"] == rule.DIRECTION].eq(rule.Evidence.DIFFERS.reason).sum():
        finding += f" Where only the direction matches, the figure is ruled out for {count}."
    if count := sum(stood.values()):
        finding += (
            f" Of the inconclusive, {count} {'was' if count == 1 else 'were'} measured only on a stand-in "
            f"for the paper's setting. On the stand-in: {_listed(stood)}."
        )
    if len(checks):
        finding += f" lesion's own checks, which are no claims of the paper: {_listed(ours)}."
    return {
        "finding": finding,
        "paper": paper,
        "claims": theirs,
        "stand_ins": stood,
        "checks": ours,
        "n_reproduced": theirs[rule.FIGURE],
        "n_not_reproduced": len(claims) - theirs[rule.FIGURE] - theirs[rule.NOT_RUN],
        "n_not_run": theirs[rule.NOT_RUN],
    }


def _weigh(name: str, claim: Claim, log: Log) -> tuple[rule.Evidence, dict[str, Any]]:
    """What the log shows, and the columns that claims and checks share."""
    found = log.estimate(claim.key)
    if found and claim.exact:
        found = Estimate(found.value, found.value, found.value)
    evidence, runnable = rule.weigh(claim, found), found is None and claim.flags is not None
    row: dict[str, Any] = {
        "claim": claim.text,
        "reported": claim.figure,
        "reported_to": claim.up_to,
        "baseline": claim.baseline,
        "exact": claim.exact and found is not None,
        "reason": evidence.reason,
        "command": f"lesion reproduce {name} {claim.flags}".strip() if runnable else "",
        "quantity": claim.key,
    }
    row["accept_low"], row["accept_high"] = rule.accepted(claim)
    return evidence, row | ({"measured": found.value, "low": found.low, "high": found.high} if found else {})


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _count(statuses: "pd.Series[str]", outcomes: Iterable[str]) -> dict[str, int]:
    return {outcome: int((statuses == outcome).sum()) for outcome in outcomes}


def _listed(counts: Mapping[str, int], *, zeros: bool = False) -> str:
    return ", ".join(
        f"{_WORDS[outcome]} for {count}" if outcome in _WORDS else f"{count} {outcome}"
        for outcome, count in counts.items()
        if count or zeros
    )
