"""From evidence to a verdict, for a site and for the model."""

from typing import Any

import numpy as np
import pandas as pd

USED, UNUSED, ABSENT, INCONCLUSIVE = "used", "represented_not_used", "not_represented", "inconclusive"
ACROSS = "all layers"
"""The name of the erasure at every represented site at once."""
# An erasure worked if a new probe keeps under this share of its score.
_LEFT = 0.2
BLUNT = 0.25
"""If shuffled labels reach this R², a real representation can go unseen."""
_NO_POWER = "there are too few prompts, or groups of them, to tell a working probe from chance"
_UNCLEAR = "the effect is neither clearly inside the margin nor clearly beyond it and the controls"
TIED = "the effect cannot be told from that of what the target goes along with"
_MINOR = "that site uses it, but the effect is inside the margin for the model's whole output"


def of_site(tests: pd.DataFrame, margin: float) -> tuple[str, str]:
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


def with_verdicts(sites: pd.DataFrame, effects: pd.DataFrame | None, shuffled: float) -> pd.DataFrame:
    """Each site also gets the share of its stronger test. `shuffled` is the best shuffle's R²."""
    columns = ["share", "share_low", "share_high", "verdict", "reason"]
    tested = {} if effects is None else _strongest(effects).set_index("site")[columns].to_dict("index")

    def untested(site: dict[Any, Any]) -> dict[Any, Any]:
        if site["represented"]:
            return {"verdict": INCONCLUSIVE, "reason": "it was not tested causally"}
        if shuffled > BLUNT or site["held_out_score"] > BLUNT:
            return {"verdict": INCONCLUSIVE, "reason": _NO_POWER}
        return {"verdict": ABSENT, "reason": "the probe does not beat shuffled labels"}

    rows = [tested.get(site["site"]) or untested(site) for site in sites.to_dict("records")]
    return sites.join(pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[:3], float)))


def overall(sites: pd.DataFrame, effects: pd.DataFrame | None, small: float) -> dict[str, Any]:
    """Effects under `small` count as none for the model, however much of their own site's they are.

    One site can show use, since its bounds allow for all tests. Non-use needs the erasure across layers,
    and no site in doubt.
    """
    if not sites["represented"].any():
        if (sites["verdict"] != ABSENT).any():
            return {"verdict": INCONCLUSIVE, "reason": _NO_POWER, "evidence": None}
        return {"verdict": ABSENT, "reason": "no probe beats shuffled labels", "evidence": None}
    if effects is None:
        return {
            "verdict": INCONCLUSIVE,
            "reason": "no prompts were held out for causal tests",
            "evidence": None,
        }
    # What is the target's own is the smaller of the effects with and without its ties held fixed.
    effects = effects.assign(own=np.fmin(effects["effect"], effects["apart"] * effects["whole"]))
    used = effects[effects["exceeds"] & effects["separate"] & effects["matters"]].sort_values("own")
    unclear = effects[effects["reason"].isin([_UNCLEAR, TIED]) & (effects["effect_high"] >= small)]
    doubt = used if len(used) else unclear.sort_values(["exceeds", "effect"])
    row = doubt.iloc[-1] if len(doubt) else effects[effects["site"] == ACROSS].iloc[0]
    numbers = (
        "effect",
        "share",
        "share_low",
        "share_high",
        "random",
        "chance",
        "score_before",
        "score_after",
    )
    evidence = {"site": row["site"], "test": row["test"]} | {name: float(row[name]) for name in numbers}
    if not np.isnan(row["apart"]):
        evidence |= {name: float(row[name]) for name in ("apart", "apart_low", "apart_high", "apart_chance")}
    if len(used) and row["own"] < small:
        return {"verdict": INCONCLUSIVE, "reason": _MINOR, "evidence": evidence}
    return {"verdict": row["verdict"], "reason": row["reason"], "evidence": evidence}


def _strongest(effects: pd.DataFrame) -> pd.DataFrame:
    return effects.sort_values(["exceeds", "separate", "share"]).drop_duplicates("site", keep="last")
