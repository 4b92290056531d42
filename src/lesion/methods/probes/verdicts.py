"""From evidence to a verdict, for a site and for the model."""

from typing import Any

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
_MINOR = "that site uses it, but the effect is inside the margin for the model's whole output"


def of_site(tests: pd.DataFrame, margin: float) -> tuple[str, str]:
    """The verdict and its reason, from a site's rows of the table `effects`."""
    first = tests.iloc[0]
    if not first["matters"]:
        return INCONCLUSIVE, "even swapping the whole site barely moves the answer"
    if tests["exceeds"].any():
        return USED, "the effect exceeds the margin and both controls"
    if not (tests["share_high"] < margin).all():
        return INCONCLUSIVE, _UNCLEAR
    if not max(first["score_after"], 0) < _LEFT * first["score_before"]:
        return INCONCLUSIVE, "the effect is small, but the erasure was not shown to work on held-out prompts"
    return UNUSED, "the erasure worked, and the effect is inside the margin"


def with_verdicts(sites: pd.DataFrame, effects: pd.DataFrame | None) -> pd.DataFrame:
    """Each site also gets the share of its stronger test."""
    columns = ["share", "share_low", "share_high", "verdict", "reason"]
    tested = {} if effects is None else _strongest(effects).set_index("site")[columns].to_dict("index")
    untested: dict[bool, dict[Any, Any]] = {
        True: {"verdict": INCONCLUSIVE, "reason": "it was not tested causally"},
        False: {"verdict": ABSENT, "reason": "the probe does not beat shuffled labels"},
    }
    rows = [
        tested.get(site, untested[own]) for site, own in zip(sites["site"], sites["represented"], strict=True)
    ]
    return sites.join(pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[:3], float)))


def overall(
    sites: pd.DataFrame, effects: pd.DataFrame | None, small: float, shuffled: float
) -> dict[str, Any]:
    """Effects under `small` count as none for the model, however much of their own site's they are.

    One site can show use, since its bounds allow for all tests. Non-use needs the erasure across layers,
    and no site in doubt.
    """
    if not sites["represented"].any():
        if shuffled > 2 * BLUNT or (sites["held_out_score"] > BLUNT).any():
            return {"verdict": INCONCLUSIVE, "reason": _NO_POWER, "evidence": None}
        return {"verdict": ABSENT, "reason": "no probe beats shuffled labels", "evidence": None}
    if effects is None:
        return {
            "verdict": INCONCLUSIVE,
            "reason": "no prompts were held out for causal tests",
            "evidence": None,
        }
    used = effects[effects["exceeds"] & effects["matters"]].sort_values("effect")
    unclear = effects[(effects["reason"] == _UNCLEAR) & (effects["effect_high"] >= small)]
    doubt = used if len(used) else unclear.sort_values("effect")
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
    if len(used) and row["effect"] < small:
        return {"verdict": INCONCLUSIVE, "reason": _MINOR, "evidence": evidence}
    return {"verdict": row["verdict"], "reason": row["reason"], "evidence": evidence}


def _strongest(effects: pd.DataFrame) -> pd.DataFrame:
    return effects.sort_values(["exceeds", "share"]).drop_duplicates("site", keep="last")
