"""A result's prompts beside their counterfactuals, and the names of its shares of right answers."""

import json
from dataclasses import dataclass
from difflib import SequenceMatcher

from lesion.data.tokens.examples import Metric
from lesion.report.record import Record


@dataclass(frozen=True)
class Pair:
    """One row's tokens. A side is empty where the result does not hold them."""

    prompt: list[str]
    counterfactual: list[str]
    prompt_text: str
    counterfactual_text: str
    answers: list[list[str]]
    wrong_answers: list[list[str]]

    @property
    def shared(self) -> tuple[set[int], set[int]]:
        """The tokens of each side that the other has too. All of them if there is nothing to compare with."""
        sides = self.prompt, self.counterfactual
        if not all(sides):
            return set(range(len(sides[0]))), set(range(len(sides[1])))
        if len(sides[0]) == len(sides[1]):
            same = {place for place, (a, b) in enumerate(zip(*sides, strict=True)) if a == b}
            return same, same
        blocks = SequenceMatcher(None, *sides).get_matching_blocks()
        return {a + i for a, _, n in blocks for i in range(n)}, {
            b + i for _, b, n in blocks for i in range(n)
        }

    @property
    def differs(self) -> bool:
        return sum(map(len, self.shared)) < len(self.prompt) + len(self.counterfactual)


def pairs(result: Record, count: int) -> list[Pair]:
    """The first rows, or none if the text was left out."""
    table = result.tables["prompts"]
    # A denoising sweep that saved one side's tokens saved those that it ran.
    ran_other = result.settings.get("denoise") and "counterfactual_tokens" not in table
    found = []
    for row in table.head(count).to_dict("records") if "tokens" in table else ():
        own, other = json.loads(row["tokens"]), json.loads(row.get("counterfactual_tokens", "[]"))
        own, other = (other, own) if ran_other else (own, other)
        answers, wrong = (json.loads(row[name]) for name in ("answer_tokens", "wrong_answer_tokens"))
        found.append(Pair(own, other, row["prompt"], row["counterfactual"], answers, wrong))
    return found


def share_labels(result: Record) -> dict[str, str]:
    """What the columns `accuracy` and `top_choice` count. The second is left out where it is the first."""
    summary = result.summary
    metric = Metric(summary.get("answer_metric", summary["metric"]))
    labels = {"accuracy": metric.accuracy_label}
    if metric is Metric.LOGIT_DIFFERENCE and "answer_metric" in summary:
        labels["top_choice"] = Metric.LOG_PROBABILITY.accuracy_label
    return labels
