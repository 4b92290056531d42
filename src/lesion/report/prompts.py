"""A result's prompts beside their counterfactuals, and the names of its shares of right answers."""

import json
from difflib import SequenceMatcher
from typing import Any

from lesion.data.tokens.examples import Metric
from lesion.report.record import Record


class PromptPair:
    """One row's tokens. A list is empty where the result does not hold them."""

    def __init__(self, row: dict[Any, Any], denoise: bool) -> None:
        self.prompt_text, self.counterfactual_text = row["prompt"], row["counterfactual"]
        self.answers, self.wrong_answers = (
            json.loads(row[f"{x}_tokens"]) for x in ("answer", "wrong_answer")
        )
        tokens = [json.loads(row.get(name, "[]")) for name in ("tokens", "counterfactual_tokens")]
        # An early denoising sweep saved only the tokens that it ran, which were the counterfactual's.
        swapped = denoise and "counterfactual_tokens" not in row
        self.prompt, self.counterfactual = tokens[::-1] if swapped else tokens
        self.shared = _shared(self.prompt, self.counterfactual)
        self.differs = sum(map(len, self.shared)) < sum(map(len, tokens))


def _shared(first: list[str], second: list[str]) -> tuple[set[int], set[int]]:
    """The positions in each text whose token the other has too. All of them if the other is missing."""
    if not first or not second:
        return set(range(len(first))), set(range(len(second)))
    if len(first) == len(second):
        same = {place for place, token in enumerate(first) if token == second[place]}
        return same, same
    runs = SequenceMatcher(None, first, second).get_matching_blocks()
    return {a + i for a, _, n in runs for i in range(n)}, {b + i for _, b, n in runs for i in range(n)}


def pairs(result: Record, count: int) -> list[PromptPair]:
    """The first rows, or none if the text was left out."""
    rows = result.tables["prompts"].head(count).to_dict("records")
    return [PromptPair(row, result.settings.get("denoise", False)) for row in rows if "tokens" in row]


def share_labels(result: Record) -> dict[str, str]:
    """What the columns `accuracy` and `top_choice` count. The second is left out where it is the first."""
    summary = result.summary
    metric = Metric(summary.get("answer_metric", summary["metric"]))
    labels = {"accuracy": metric.accuracy_label}
    if metric is Metric.LOGIT_DIFFERENCE and "answer_metric" in summary:
        labels["top_choice"] = Metric.LOG_PROBABILITY.accuracy_label
    return labels
