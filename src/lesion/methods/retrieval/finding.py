"""Judge a retrieval study, and say in plain words what it found."""

from typing import Any

import pandas as pd

from lesion.methods.retrieval.ranking import OURS
from lesion.units import join

FEWEST_PASSED = 5
# A skill is gone when under this share of its accuracy is left, and spared when less than this is lost.
_GONE = 0.2
_WITHOUT_NEEDLE = 0.75
# A control that the intact model mostly fails cannot show that anything was spared.
_USABLE = 0.25


def obstacle(n_passed: int, accuracy: float, no_needle: float) -> str | None:
    """Why no head is ranked, as a verdict."""
    if n_passed < FEWEST_PASSED:
        return "too_few_passed"
    return "needle_unused" if no_needle >= _WITHOUT_NEEDLE * accuracy else None


def judge(curves: pd.DataFrame, n_trials: int) -> dict[str, Any]:
    """At the smallest k that ends retrieval, or else the largest."""
    rows = {(row["ranking"], row["k"]): row for row in curves.to_dict("records")}
    intact, top = rows["none", 0]["accuracy"], [k for name, k in rows if name == OURS]
    k = next((k for k in top if rows[OURS, k]["accuracy"] < _GONE * intact), top[-1])
    ours, random = rows[OURS, k], rows["random", k]
    verdict = "inconclusive"
    if round(intact * n_trials) >= FEWEST_PASSED:
        if ours["accuracy"] < _GONE * intact and random["accuracy"] > (1 - _GONE) * intact:
            verdict = "confirmed"
        elif ours["accuracy_high"] < random["accuracy_low"]:
            verdict = "partial"
    ablated = {name: row["accuracy"] for (name, own), row in rows.items() if own == k}
    return {"verdict": verdict, "k": k, "accuracy_held_out": intact, "accuracy_ablated": ablated}


def judge_controls(table: pd.DataFrame, k: int) -> dict[str, Any]:
    rows = table[(table["k"] == k) & (table["intact"] >= _USABLE)]
    controls = rows[rows["task"] != "literal"]
    kept = {
        f"{row['task']}{'_recalibrated' * (row['mean'] == 'own')}": row["kept"]
        for row in rows.to_dict("records")
    }
    spared = controls.groupby("mean")["kept"].min() >= 1 - _GONE
    specific = None
    if len(controls):
        specific = "yes" if spared["needles"] else "recalibrated" if spared["own"] else "no"
    return {"specific": specific, "kept": kept}


def describe(summary: dict[str, Any]) -> str:
    verdict, n = summary["verdict"], summary["n_trials"] - summary["n_held_out"]
    rates = (
        f"{summary['accuracy']:.0%} of {n} trials, and {summary['accuracy_no_needle']:.0%} without the needle"
    )
    if verdict == "too_few_passed":
        return (
            f"No heads were ranked: the model answers only {summary['n_passed']} of {n} trials, and "
            f"{FEWEST_PASSED} are needed. Try shorter contexts, a prefix for the reply, or more trials."
        )
    if verdict == "needle_unused":
        return f"No heads were ranked: the model answers {rates}, so it hardly uses the needle."
    heads = summary["heads"]
    leaders = f"The head that writes most of the answer from the needle is {heads[0]}."
    if len(heads) > 1:
        leaders = f"The heads that write most of the answer from the needle are {join(heads[:5])}."
    sentences = [f"The model answers {rates}.", leaders]
    if verdict == "not_validated":
        return " ".join([*sentences, "No ablation tested this."])
    after, passed = summary["accuracy_ablated"], round(summary["accuracy_held_out"] * summary["n_held_out"])
    if passed < FEWEST_PASSED:
        few = f"It answers {passed} of {summary['n_held_out']} with other needles, too few to test this on."
        return " ".join([*sentences, few])
    outcome = {
        "confirmed": "so retrieval needs these heads",
        "partial": "so these heads matter more than others, though not by the margin that confirms them",
        "inconclusive": "which is inconclusive",
    }
    sentences.append(
        f"On {summary['n_held_out']} trials with other needles, ablating the top {summary['k']} takes "
        f"accuracy from {summary['accuracy_held_out']:.0%} to {after[OURS]:.0%}, against "
        f"{after['random']:.0%} for random heads matched by layer, {outcome[verdict]}."
    )
    rival = ", which is no worse a choice" * (after["attention"] <= after[OURS])
    sentences.append(f"Choosing by attention alone leaves {after['attention']:.0%}{rival}.")
    sentences += _specificity(summary) if verdict != "inconclusive" else []
    return " ".join([*sentences, *_uses(summary)])


def _specificity(summary: dict[str, Any]) -> list[str]:
    kept = summary["kept"]
    if summary["specific"] is None:
        return ["No control could show whether other skills are spared."]
    tasks = [task for task in ("recall", "arithmetic") if task in kept]
    shares = join(f"{kept[task]:.0%} of {task}" for task in tasks)
    own = join(f"{kept[f'{task}_recalibrated']:.0%}" for task in tasks)
    if summary["specific"] == "yes":
        return [f"The same ablation keeps {shares}, so its damage is specific."]
    return [
        f"The heads are not specific: the same ablation keeps {shares}.",
        f"With the mean taken on those tasks instead, it keeps {own}.",
    ]


def _uses(summary: dict[str, Any]) -> list[str]:
    sentences = []
    if cache := summary["cache"]:
        sentences.append(
            f"Nine tenths of the accuracy needs {cache[OURS]:.0%} of the KV cache by this score, "
            f"{cache['attention']:.0%} by attention and {cache['uniform']:.0%} with a uniform window."
        )
    if failed := summary["rescue"]:
        clear = "" if failed["gap_low"] > 0 or failed["gap_high"] < 0 else ", which is no clear difference"
        sentences.append(
            f"The top heads score {failed['score_failed']:.2f} on the {failed['n_failed']} failed trials and "
            f"{failed['score_passed']:.2f} on the rest{clear}."
        )
    return sentences
