"""A result's prompts beside their counterfactuals, and the names of its shares of right answers."""

import json
from dataclasses import dataclass
from difflib import SequenceMatcher

from lesion.data.tokens.examples import Metric
from lesion.report.record import Record


@dataclass(frozen=True)
class PromptPair:
    """One row's tokens. A list is empty where the result does not hold them."""

    prompt: list[str]
    counterfactual: list[str]
    prompt_text: str
    counterfactual_text: str
    answers: list[list[str]]
    wrong_answers: list[list[str]]

    @property
    def shared(self) -> tuple[set[int], set[int]]:
        """The positions in each text whose token the other has too. All of them if the other is missing."""
        first, second = self.prompt, self.counterfactual
        if not first or not second:
            return set(range(len(first))), set(range(len(second)))
        if len(first) == len(second):
            same = {place for place, token in enumerate(first) if token == second[place]}
            return same, same
        runs = SequenceMatcher(None, first, second).get_matching_blocks()
        return {a + i for a, _, n in runs for i in range(n)}, {b + i for _, b, n in runs for i in range(n)}

    @property
    def differs(self) -> bool:
        return sum(map(len, self.shared)) < len(self.prompt) + len(self.counterfactual)


def pairs(result: Record, count: int) -> list[PromptPair]:
    """The first rows, or none if the text was left out."""
    table = result.tables["prompts"]
    # An early denoising sweep saved only the tokens that it ran, which were the counterfactual's.
    swapped = result.settings.get("denoise") and "counterfactual_tokens" not in table
    found = []
    for row in table.head(count).to_dict("records") if "tokens" in table else ():
        tokens = json.loads(row["tokens"]), json.loads(row.get("counterfactual_tokens", "[]"))
        prompt, other = tokens[::-1] if swapped else tokens
        answers, wrong = (json.loads(row[name]) for name in ("answer_tokens", "wrong_answer_tokens"))
        found.append(PromptPair(prompt, other, row["prompt"], row["counterfactual"], answers, wrong))
    return found


def share_labels(result: Record) -> dict[str, str]:
    """What the columns `accuracy` and `top_choice` count. The second is left out where it is the first."""
    summary = result.summary
    metric = Metric(summary.get("answer_metric", summary["metric"]))
    labels = {"accuracy": metric.accuracy_label}
    if metric is Metric.LOGIT_DIFFERENCE and "answer_metric" in summary:
        labels["top_choice"] = Metric.LOG_PROBABILITY.accuracy_label
    return labels
