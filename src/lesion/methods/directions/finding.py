"""The verdict on a direction, and what it means in plain words."""

from collections.abc import Mapping
from typing import Any

from lesion.methods.audit.finding import overall
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check
from lesion.methods.directions.classes import CONTRAST, LABELLED
from lesion.units import join

STEERING = ("steers", "reliable", "harmless")
_FAILURES = {
    "native": (
        "illusion",
        "is an illusion: swapping it works, but through a path that the model does not use",
    ),
    "represented": ("not_represented", "does not tell the classes apart"),
    "distinct": ("correlated", "stands for something that only goes along with the classes"),
    "selective": ("invented", "does no more than the search can make up"),
    "sufficient": ("not_used", "tells the classes apart, but does not decide the answer"),
    "necessary": ("not_needed", "can decide the answer, but the model does without it"),
    "consistent": ("inconsistent", "decides the answer for only some of the prompts"),
}
"""By check, the reason that a failure gives. The first that applies is the one that is told."""
_AS_STEERING = {
    "represented": _FAILURES["represented"],
    "steers": ("not_steering", "steers no better than random directions do"),
    "selective": _FAILURES["selective"],
    "reliable": ("unreliable", "steers on average, but moves many prompts the wrong way"),
    "harmless": ("harmful", "steers, but at a cost to ordinary text"),
}


def conclude(checks: Mapping[str, Check], mode: str) -> dict[str, str]:
    """A contrast claims that the vector steers. Classes of prompts claim that the model uses it."""
    failures = _AS_STEERING if mode == CONTRAST else _FAILURES
    verdict = overall({name: checks[name] for name in failures})
    failed = (reason for name, (reason, _) in failures.items() if checks[name].verdict == FAIL)
    unfailed = "unclear" if verdict == INCONCLUSIVE else "steers" if mode == CONTRAST else "used"
    steers = overall({name: checks[name] for name in STEERING})
    return {"verdict": verdict, "reason": next(failed, unfailed), "steering_verdict": steers}


def describe(summary: dict[str, Any], checks: Mapping[str, Check]) -> str:
    contrast, rank = summary["mode"] == CONTRAST, summary["rank"]
    failures = _AS_STEERING if contrast else _FAILURES
    unsure = [name for name in failures if checks[name].verdict == INCONCLUSIVE]
    outcomes = dict(failures.values()) | {
        "used": "is real: the model uses it",
        "steers": "steers reliably, at little cost",
        "unclear": f"is neither confirmed nor refuted, since it is inconclusive on {join(unsure or ['it'])}",
    }
    what = "direction" if rank == 1 else f"subspace of rank {rank}"
    what += f" for {summary['target']!r}" * (summary["mode"] == LABELLED)
    where = summary["site"] + f"@{summary['at']}" * (not contrast and summary["at"] != "all")
    sentences = [f"The {what} at {where} {outcomes[summary['reason']]}."]
    told = [name for name, (reason, _) in failures.items() if reason == summary["reason"]]
    shown = ["steers", "reliable", "harmless"] if contrast else ["sufficient", *told]
    sentences += [checks[name].reading.split(". ")[0].rstrip(".") + "." for name in dict.fromkeys(shown)]
    if contrast:
        wins = f"The answer then beats the wrong one on {summary['wins']:.0%} of the prompts, against "
        weak = " So expect little change in generated text at this strength." * (summary["wins"] < 0.5)
        sentences.append(f"{wins}{summary['wins_intact']:.0%} without steering.{weak}")
    if not contrast and summary["steering_verdict"] == PASS:
        sentences.append(f"It steers at strength {summary['strength']:g}, at little cost to ordinary text.")
    return " ".join(sentences)
