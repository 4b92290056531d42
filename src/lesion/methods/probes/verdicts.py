"""From evidence to a verdict, for a site and for the model."""

from typing import Any

import numpy as np
import pandas as pd

from lesion.methods.common.part import PartialResult

USED, UNUSED, ABSENT, INCONCLUSIVE = "used", "represented_not_used", "not_represented", "inconclusive"
ACROSS = "all layers"
"""The name of the erasure at every represented site at once."""
APART = ("apart", "apart_low", "apart_high", "apart_chance")
"""The columns of `effects` for the share with the target's ties held fixed."""
_EVIDENCE = ("effect", "share", "share_low", "share_high", "random", "chance", "score_before", "score_after")
# An erasure worked if a new probe keeps under this share of its score.
_LEFT = 0.2
BLUNT = 0.25
"""If shuffled labels reach this R², a real representation can go unseen."""
_NO_POWER = "there are too few prompts, or groups of them, to tell a working probe from chance"
_UNCLEAR = "the effect is neither clearly inside the margin nor clearly beyond it and the controls"
TIED = "the effect cannot be told from that of what the target goes along with"
_MINOR = "that site uses it, but the effect is inside the margin for the model's whole output"


def conclude(found: PartialResult, margin: float) -> PartialResult:
    """`found` holds the probes, and the causal tests if there were any."""
    effects, threshold = found.tables.get("effects"), found.summary["shuffled_best"]
    sites = _with_verdicts(found.tables["sites"], effects, threshold)
    row = sites.iloc[int(sites["score"].argmax())]
    numbers = ("score", "held_out_score", "accuracy", "untrained", "tokens")
    best = {"site": row["site"], "learned": bool(row["learned"])}
    best |= {name: None if np.isnan(row[name]) else float(row[name]) for name in numbers}
    verdict, reason, evidence = overall(sites, effects, margin * found.summary.get("reference", 0))
    summary = {
        "verdict": verdict,
        "reason": reason,
        "evidence": evidence,
        "margin": margin,
        "best": best,
        "n_sites": len(sites),
        "n_represented": int(sites["represented"].sum()),
        "n_tested": int(sites["share"].count()),
        "used_at": sites["site"][sites["verdict"] == USED].tolist(),
    }
    weak = f"Shuffled labels reach an R² of {threshold:.2f}, so weaker probes go unseen."
    warnings = [f"{weak} Add prompts, or groups of them."] * (threshold > BLUNT)
    return PartialResult(summary, {"sites": sites}, warnings)


def of_tests(effects: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Give each test the verdict on its site."""
    judged = {site: _of_site(tests, margin) for site, tests in effects.groupby("site", sort=False)}
    return effects.join(pd.DataFrame(judged, index=["verdict", "reason"]).T, on="site")


def _of_site(tests: pd.DataFrame, margin: float) -> tuple[str, str]:
    """The verdict and its reason, from a site's rows of the table `effects`."""
    first = tests.iloc[0]
    if not first["matters"]:
        return INCONCLUSIVE, "even swapping the whole site barely moves the answer"
    if (tests["exceeds"] & tests["separate"]).any():
        return USED, "the effect exceeds the margin and both controls"
    if tests["exceeds"].any():
        return INCONCLUSIVE, TIED
    if not (tests["share_high"] < margin).all():
        return INCONCLUSIVE, _UNCLEAR
    if not max(first["score_after"], 0) < _LEFT * first["score_before"]:
        return INCONCLUSIVE, "the effect is small, but the erasure was not shown to work on held-out prompts"
    return UNUSED, "the erasure worked, and the effect is inside the margin"


def _with_verdicts(sites: pd.DataFrame, effects: pd.DataFrame | None, shuffled: float) -> pd.DataFrame:
    """Each site also gets the share of its stronger test. `shuffled` is the best shuffle's R²."""
    columns = ["share", "share_low", "share_high", "verdict", "reason"]
    tests = (
        [] if effects is None else effects.sort_values(["exceeds", "separate", "share"]).to_dict("records")
    )
    tested = {test["site"]: test for test in tests}

    def untested(site: dict[Any, Any]) -> dict[Any, Any]:
        if site["represented"]:
            return {"verdict": INCONCLUSIVE, "reason": "it was not tested causally"}
        if shuffled > BLUNT or site["held_out_score"] > BLUNT:
            return {"verdict": INCONCLUSIVE, "reason": _NO_POWER}
        return {"verdict": ABSENT, "reason": "the probe does not beat shuffled labels"}

    rows = [tested.get(site["site"]) or untested(site) for site in sites.to_dict("records")]
    return sites.join(pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[:3], float)))


def overall(
    sites: pd.DataFrame, effects: pd.DataFrame | None, small: float
) -> tuple[str, str, dict[str, Any] | None]:
    """The verdict, its reason, and the test that it rests on.

    Effects under `small` count as none for the model, however large a share of their site's they are.
    One site can show use, since its bounds allow for all tests. Non-use needs the erasure across layers,
    and no site in doubt.
    """
    if not sites["represented"].any():
        if (sites["verdict"] != ABSENT).any():
            return INCONCLUSIVE, _NO_POWER, None
        return ABSENT, "no probe beats shuffled labels", None
    if effects is None:
        return INCONCLUSIVE, "no prompts were held out for causal tests", None
    # The target is credited with the smaller of its effects with and without its ties held fixed.
    effects = effects.assign(credit=np.fmin(effects["effect"], effects["apart"] * effects["whole"]))
    used = effects[effects["exceeds"] & effects["separate"] & effects["matters"]].sort_values("credit")
    unclear = effects[effects["reason"].isin([_UNCLEAR, TIED]) & (effects["effect_high"] >= small)]
    doubt = used if len(used) else unclear.sort_values(["exceeds", "effect"])
    row = doubt.iloc[-1] if len(doubt) else effects[effects["site"] == ACROSS].iloc[0]
    numbers = _EVIDENCE if np.isnan(row["apart"]) else (*_EVIDENCE, *APART)
    evidence = {"site": row["site"], "test": row["test"]} | {name: float(row[name]) for name in numbers}
    if len(used) and row["credit"] < small:
        return INCONCLUSIVE, _MINOR, evidence
    return row["verdict"], row["reason"], evidence
