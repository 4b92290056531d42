"""From what heads read and write at each position to one score a trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lesion.data.needles.trials import NEEDLE
from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import Runner
from lesion.methods.common.dataset import check_finite
from lesion.methods.retrieval.contributions import Contributions, Steps, summarise
from lesion.methods.retrieval.questions import QuestionSet, Replies, numbered
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices


@dataclass(frozen=True)
class Scores:
    """Each score is [heads, trials], and higher is more like retrieval."""

    trials: list[int]
    """Indices into the questions."""
    needles: Indices
    locos: Floats
    attention: Floats
    token_matching: Floats
    first: Contributions | None
    """Of the first trial, for the report."""


def score_replies(
    runner: Runner, questions: QuestionSet, replies: Replies, bare: bool, progress: Progress
) -> Scores:
    """Over the trials that the intact model gets right, at the steps where it says the answer."""
    steps = {
        int(i): questions.answer_steps(int(i), replies.tokens[0][i]) for i in np.flatnonzero(replies.right[0])
    }
    steps = {trial: found for trial, found in steps.items() if found}
    examples = [_saying(questions.examples[i], replies.tokens[0][i], steps[i]) for i in steps]
    return _score(runner, questions, list(steps), examples, list(steps.values()), bare, progress)


def score_answers(runner: Runner, questions: QuestionSet, bare: bool, progress: Progress) -> Scores:
    """Over all trials, with the right answer put straight after the prompt."""
    steps = [list(enumerate(e.answers[0], len(e.context) - 1)) for e in questions.examples]
    examples = [_saying(e, e.answers[0], steps[i]) for i, e in enumerate(questions.examples)]
    return _score(runner, questions, list(range(len(examples))), examples, steps, bare, progress)


def _saying(example: Example, reply: tuple[int, ...], steps: Steps) -> Example:
    """The prompt, followed by the reply up to its last step."""
    return replace(example, answers=(), after=reply[: steps[-1][0] + 1 - len(example.context)])


def _score(
    runner: Runner,
    questions: QuestionSet,
    trials: list[int],
    examples: Sequence[Example],
    steps: Sequence[Steps],
    bare: bool,
    progress: Progress,
) -> Scores:
    summaries, first = summarise(runner, examples, steps, of_trial, bare, progress)
    values = np.zeros((3, len(runner.model.heads), len(examples)))
    for index, summary in enumerate(summaries):
        values[..., index] = summary
    check_finite(values)
    return Scores(trials, numbered(questions.needles[trials]), values[0], values[1], values[2], first)


def of_trial(example: Example, steps: Steps, found: Contributions) -> tuple[Floats, Floats, Floats]:
    """[heads] each: what a head writes, what it reads, and how often it copies a token of the needle.

    The first two are the needle's sum, less that of an equally long stretch of the rest.
    """
    needle, (positions, tokens) = example.positions((NEEDLE,)), np.array(steps).T
    rescale = len(needle) / np.maximum(positions + 1 - len(needle), 1)[:, None]

    def contrast(values: np.ndarray) -> Floats:
        inside = values[..., needle].sum(-1, dtype=np.float64)
        mean: Floats = (inside - rescale * (values.sum(-1, dtype=np.float64) - inside)).mean(0)
        return mean

    top = found.reads.argmax(-1)
    copied = np.isin(top, needle) & (np.array(example.context + example.after)[top] == tokens[:, None])
    return contrast(found.writes), contrast(found.reads), copied.sum(0) / len(needle)
