"""What only the model can tell about its prompts: how an answer is spelled, and which column holds one."""

import math
import re
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import filterfalse

from lesion.data.prompts import shapes
from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.sources import PromptSet
from lesion.data.tokens.encoder import Encoder, Judge
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import running
from lesion.engine.measure import capture
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote

_LIKELY = 0.005
"""A typical probability of a label's first token, above which the label may be the answer."""
_MARGIN = 2
"""In nats, around the log-probability of a blind guess."""
_ROW_NUMBER = re.compile(r"(.*_)?(id|idx|index|row)|column_[0-9]+|unnamed.*")


def judge(model: Model) -> Judge:
    """A function that scores examples on the intact model."""

    def scores(examples: Sequence[Example]) -> list[float]:
        with running(model, tokens=sum(example.length for example in examples)) as runner:
            return capture.score(runner, examples, INTACT, keep_logits=False)[0].tolist()

    return scores


def check_labels(
    encoder: Encoder, source: PromptSet, examples: Sequence[Example], used: Collection[str]
) -> None:
    """Refuse to fall back on the KL while a label, whatever its name, is what the model says next."""
    # A small vocabulary makes every token likely.
    floor = math.log(max(_LIKELY, 100 / encoder.vocabulary))
    if examples[0].answers or not encoder.judge or not source.is_open("answer") or floor >= 0:
        return
    for name in filterfalse(_ROW_NUMBER.fullmatch, shapes.candidates(source.prompts, source.roles, used)):
        as_answers = [
            Example(example.row, example.context, firsts)
            for example in examples[: shapes.N_INSPECTED]
            if (firsts := _first_tokens(encoder, source.prompts[example.row], name))
        ]
        if as_answers and statistics.median(encoder.judge(as_answers)) > floor:
            raise shapes.refusal("answer", name)


def _first_tokens(encoder: Encoder, prompt: Prompt, name: str) -> tuple[Tokens, ...]:
    """The tokens that the label would start with as an answer, with a space and without."""
    cell = prompt.labels.get(name, "").strip()[:40]
    if prompt.text.strip().startswith(cell):
        return ()
    firsts = {encoder.raw(spelled)[:1] for spelled in (cell, f" {cell}")}
    return tuple(sorted(first for first in firsts if "".join(encoder.pieces(first)).strip()))


def check_ids(encoder: Encoder, source: PromptSet, examples: Sequence[Example]) -> None:
    """Refuse another tokenizer's ids: answers far less likely than a blind guess, or stray parts of words."""
    if not encoder.judge or not any(isinstance(answer, int) for answer in source.prompts[0].answers):
        return
    inspected, guess = examples[: shapes.N_INSPECTED], -math.log(encoder.vocabulary)
    right = encoder.judge([replace(example, wrong_answers=()) for example in inspected])
    glued = [
        Example(example.row, example.context, (answer,))
        for example in inspected
        for answer in example.answers[:1] + example.wrong_answers[:1]
        if re.fullmatch(
            r"[a-z][a-z]",
            encoder.pieces(example.context)[-1][-1:] + encoder.text_after(example.context, answer)[:1],
        )
    ]
    stray = sum(score < guess + _MARGIN for score in encoder.judge(glued)) if glued else 0
    if statistics.median(right) < guess - _MARGIN or stray > len(inspected) / 2:
        answers = examples[0].answers[:1] + examples[0].wrong_answers[:1]
        first = ["".join(encoder.pieces(answer)) for answer in answers]
        raise LesionError(
            "The answers' token ids seem to be another tokenizer's: the model hardly predicts them, and "
            f"reads those at {source.prompts[0].place} as {quote(first)}. Use the model that the file was "
            "made for, or give the answers as text."
        )
