"""From what heads read and write at each position to one score a trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lesion.data.needles.trials import NEEDLE
from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import Runner
from lesion.methods.common.dataset import check_finite
from lesion.methods.retrieval.contributions import Contributions, Steps, summarise
from lesion.methods.retrieval.evidence import Labels, numbered
from lesion.methods.retrieval.quiz import Marks, Quiz
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats


@dataclass(frozen=True)
class Scores:
    """Each score is [heads, trials], and higher is more like retrieval."""

    trials: list[int]
    """Indices into the quiz."""
    needles: Labels
    locos: Floats
    attention: Floats
    token_matching: Floats
    first: Contributions | None
    """Of the first trial, for the report."""


def score_replies(runner: Runner, quiz: Quiz, marks: Marks, bare: bool, progress: Progress) -> Scores:
    """Over the trials that the intact model gets right, at the steps where it says the answer."""
    steps = {int(i): quiz.answer_steps(int(i), marks.tokens[0][i]) for i in np.flatnonzero(marks.right[0])}
    steps = {index: own for index, own in steps.items() if own}
    examples = [_saying(quiz.examples[i], marks.tokens[0][i], own) for i, own in steps.items()]
    return _score(runner, quiz, list(steps), examples, list(steps.values()), bare, progress)


def score_answers(runner: Runner, quiz: Quiz, bare: bool, progress: Progress) -> Scores:
    """Over all trials, with the right answer put straight after the prompt."""
    steps = [list(enumerate(e.answers[0], len(e.context) - 1)) for e in quiz.examples]
    examples = [_saying(e, e.answers[0], own) for e, own in zip(quiz.examples, steps, strict=True)]
    return _score(runner, quiz, list(range(len(examples))), examples, steps, bare, progress)


def _saying(example: Example, reply: tuple[int, ...], steps: Steps) -> Example:
    return replace(example, answers=(), after=reply[: steps[-1][0] + 1 - len(example.context)])


def _score(
    runner: Runner,
    quiz: Quiz,
    trials: list[int],
    examples: Sequence[Example],
    steps: Sequence[Steps],
    bare: bool,
    progress: Progress,
) -> Scores:
    summaries, first = summarise(runner, examples, steps, of_trial, bare, progress)
    values = np.zeros((3, len(runner.model.heads), len(examples)))
    for index, own in enumerate(summaries):
        values[..., index] = own
    check_finite(values)
    return Scores(trials, numbered(quiz.needles[trials]), values[0], values[1], values[2], first)


def of_trial(example: Example, steps: Steps, found: Contributions) -> tuple[Floats, Floats, Floats]:
    """[heads] each. The first two are the needle's sum, less that of an equally long stretch of the rest."""
    needle, (positions, tokens) = example.positions((NEEDLE,)), np.array(steps).T
    rescale = len(needle) / np.maximum(positions + 1 - len(needle), 1)[:, None]

    def contrast(values: np.ndarray) -> Floats:
        inside = values[..., needle].sum(-1, dtype=np.float64)
        mean: Floats = (inside - rescale * (values.sum(-1, dtype=np.float64) - inside)).mean(0)
        return mean

    top = found.reads.argmax(-1)
    copied = np.isin(top, needle) & (np.array(example.context + example.after)[top] == tokens[:, None])
    return contrast(found.writes), contrast(found.reads), copied.sum(0) / len(needle)
