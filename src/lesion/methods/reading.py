"""What only the model can tell about its prompts: how an answer is spelled, and which column holds one."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

from lesion.data import joins, unread
from lesion.data.examples import Example
from lesion.data.sources import PromptSet
from lesion.data.tokens import Encoder, Judge
from lesion.engine import capture
from lesion.engine.edits import INTACT
from lesion.engine.model import Model
from lesion.engine.runner import running
from lesion.errors import LesionError

_LIKELY = 0.005
"""A typical probability of a label's first token, above which the label may be the answer."""
_ROW_NUMBER = re.compile(r"(.*_)?(id|idx|index|row)|column_[0-9]+|unnamed.*")


def judge(model: Model) -> Judge:
    def scores(examples: Sequence[Example]) -> list[float]:
        with running(model) as runner:
            return capture.score(runner, examples, INTACT, keep_logits=False)[0].tolist()

    return scores


def check_labels(encoder: Encoder, source: PromptSet, examples: Sequence[Example]) -> None:
    """Refuse to fall back on the KL while a label, whatever its name, is what the model says next."""
    if examples[0].answers or not encoder.judge or not source.is_open("answer"):
        return
    for name in unread.candidates(source.prompts, source.roles, ()):
        trials = []
        for example in examples[: unread.SAMPLE]:
            prompt = source.prompts[example.row]
            if (cell := prompt.labels.get(name, "").strip()[:40]) and not prompt.text.strip().startswith(
                cell
            ):
                spelled = {cell, *joins.spellings(prompt.text, cell)}
                firsts = sorted(
                    {
                        own[:1]
                        for own in map(encoder.raw, spelled)
                        if own and encoder.pieces(own[:1])[0].strip()
                    }
                )
                trials += [Example(example.row, example.context, tuple(firsts))] * bool(firsts)
        # A small vocabulary makes every token likely.
        floor = math.log(max(_LIKELY, 100 / encoder.vocabulary))
        if (
            trials
            and floor < 0
            and not _ROW_NUMBER.fullmatch(name)
            and statistics.median(encoder.judge(trials)) > floor
        ):
            raise unread.refusal("answer", name)


def check_ids(encoder: Encoder, source: PromptSet, examples: Sequence[Example]) -> None:
    """Refuse token ids that the model finds far less likely than a blind guess: another tokenizer's."""
    if not encoder.judge or "answer_id" not in source.roles:
        return
    trials = [replace(example, wrong_answers=()) for example in examples[: unread.SAMPLE]]
    if statistics.median(encoder.judge(trials)) < -math.log(encoder.vocabulary) - 2:
        raise LesionError(
            f"The token ids in {source.roles['answer_id']!r} seem to be another tokenizer's: the model "
            f"hardly predicts them, and reads the first as {encoder.pieces(examples[0].answers[0])[0]!r}. "
            "Use the model that the file was made for, or give the answers as text."
        )
