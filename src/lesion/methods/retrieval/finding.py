"""Judge the ablations, and say in plain words what was found."""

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
_NAMED = 5
# Under this many needles, no two intervals of accuracy can be apart.
_FEW = 4
_RIVALS = {"attention": "attention alone", "token_matching": "token matching"}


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
    if round(intact * n_trials) >= FEWEST_PASSED and ours["accuracy_high"] < random["accuracy_low"]:
        gone = ours["accuracy"] < _GONE * intact and random["accuracy"] > (1 - _GONE) * intact
        verdict = "confirmed" if gone else "partial"
    ablated = {name: row["accuracy"] for (name, size), row in rows.items() if size == k}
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


def describe(summary: dict[str, Any], scores: pd.DataFrame) -> str:
    verdict, n = summary["verdict"], summary["n_trials"] - summary["n_held_out"]
    rates = (
        f"{summary['accuracy']:.0%} of {n} trials with {_needles(summary['n_needles'])}, and "
        f"{summary['accuracy_no_needle']:.0%} without the needle"
    )
    if verdict == "too_few_passed":
        return (
            f"No heads were ranked: the model answers only {summary['n_passed']} of {n} trials, and "
            f"{FEWEST_PASSED} are needed. Try shorter contexts, a prefix for the reply, or more trials."
        )
    if verdict == "needle_unused":
        return f"No heads were ranked: the model answers {rates}, so it hardly uses the needle."
    sentences = [f"The model answers {rates}.", *_leaders(scores, min(len(summary["heads"]), _NAMED))]
    if verdict == "not_validated":
        return " ".join([*sentences, "No ablation tested this."])
    after, passed = summary["accuracy_ablated"], round(summary["accuracy_held_out"] * summary["n_held_out"])
    if passed < FEWEST_PASSED:
        few = f"It answers {passed} of {summary['n_held_out']} with other needles, too few to test this on."
        return " ".join([*sentences, few])
    others = _needles(summary["n_needles_held_out"], "other ")
    outcome = {
        "confirmed": "so retrieval needs these heads",
        "partial": "so these heads matter more than others, though not by the margin that confirms them",
        "inconclusive": "which is inconclusive"
        + " on so few needles" * (summary["n_needles_held_out"] < _FEW),
    }
    sentences.append(
        f"On {summary['n_held_out']} trials with {others}, ablating the top {summary['k']} takes "
        f"accuracy from {summary['accuracy_held_out']:.0%} to {after[OURS]:.0%}, against "
        f"{after['random']:.0%} for random heads matched by layer, {outcome[verdict]}."
    )
    rival = min((name for name in _RIVALS if name in after), key=lambda name: after[name])
    as_good = ", which is no worse a choice" * (after[rival] <= after[OURS])
    sentences.append(f"Choosing by {_RIVALS[rival]} leaves {after[rival]:.0%}{as_good}.")
    sentences += _specificity(summary) if verdict != "inconclusive" else []
    return " ".join([*sentences, *_uses(summary)])


def _needles(count: int, which: str = "") -> str:
    return f"{count} {which}needle{'s' * (count != 1)}"


def _leaders(scores: pd.DataFrame, count: int) -> list[str]:
    """`scores` is in order of rank. A head against the answer is named if it outweighs one of the leaders."""
    positive = scores[scores["score"] > 0]
    if positive.empty:
        return ["No head writes the answer from the needle along the direct path."]
    top, last = positive.head(count), scores.iloc[-1]
    subject = "head that writes" if len(top) == 1 else "heads that write"
    sentences = [
        f"The {subject} the most from the needle {'is' if len(top) == 1 else 'are'} {join(top['unit'])}, "
        f"with {top['score'].sum() / positive['score'].sum():.0%} of all heads' positive score."
    ]
    if -last["score"] > top["score"].min():
        sentences.append(
            f"{last['unit']} writes against the answer: it scores {last['score']:.2f}, and the leader "
            f"{top['score'].max():.2f}."
        )
    return sentences


def _specificity(summary: dict[str, Any]) -> list[str]:
    kept = summary["kept"]
    if summary["specific"] is None:
        return ["No control could show whether other skills are spared."]
    tasks = [task for task in ("recall", "arithmetic") if task in kept]
    shares = join(f"{kept[task]:.0%} of {task}" for task in tasks)
    recalibrated = join(f"{kept[f'{task}_recalibrated']:.0%}" for task in tasks)
    if summary["specific"] == "yes":
        return [f"The same ablation keeps {shares}, so its damage is specific."]
    return [
        f"The heads are not specific: the same ablation keeps {shares}.",
        f"With the mean taken on those tasks instead, it keeps {recalibrated}.",
    ]


def _uses(summary: dict[str, Any]) -> list[str]:
    sentences = []
    if asked := summary["questions"]:
        sentences.append(
            f"On your questions, the ablation takes accuracy from {asked['none']:.0%} to {asked[OURS]:.0%}, "
            f"against {asked['random']:.0%} for random heads."
        )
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
