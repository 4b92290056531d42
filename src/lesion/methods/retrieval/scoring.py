"""From what heads read and write at each position to one score a trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lesion.data.needles.trials import NEEDLE
from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.methods.common.dataset import check_finite
from lesion.methods.retrieval.contributions import Contributions, Steps, contributions
from lesion.methods.retrieval.questions import QuestionSet, Replies
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.units import Kind


@dataclass(frozen=True)
class Scores:
    """Each score is [heads, trials], and higher is more like retrieval."""

    trials: list[int]
    """Indices into the questions."""
    locos: Floats
    attention: Floats
    token_matching: Floats
    first: Contributions | None
    """Of the first trial, for the report."""


def score_replies(
    runner: Runner, questions: QuestionSet, replies: Replies, bare: bool, progress: Progress
) -> Scores:
    """Over the trials that the intact model gets right, at the steps where it says the answer."""
    right = np.flatnonzero(replies.right).tolist()
    steps = {trial: questions.answer_steps(trial, replies.tokens[trial]) for trial in right}
    said = [replace(e, answers=(reply,)) for e, reply in zip(questions.examples, replies.tokens, strict=True)]
    return _score(runner, said, {trial: found for trial, found in steps.items() if found}, bare, progress)


def score_answers(runner: Runner, examples: Sequence[Example], bare: bool, progress: Progress) -> Scores:
    """Over all examples, with the right answer put straight after the prompt."""
    steps = [list(enumerate(example.answers[0], len(example.context) - 1)) for example in examples]
    return _score(runner, examples, dict(enumerate(steps)), bare, progress)


def _score(
    runner: Runner, examples: Sequence[Example], by_trial: dict[int, Steps], bare: bool, progress: Progress
) -> Scores:
    """Each trial's prompt is followed by its first answer, up to its last step."""
    steps, said = list(by_trial.values()), []
    for trial, found in by_trial.items():
        example = examples[trial]
        after = example.answers[0][: found[-1][0] + 1 - len(example.context)]
        said.append(replace(example, answers=(), wrong_answers=(), after=after))
    batches = Batches(runner, said, kept=runner.model.points(Kind.V))

    def work(indices: list[int]) -> Arrays:
        """All trials' contributions would be too much to keep, so only the first trial's are."""
        found = contributions(runner, batches.of(indices), [steps[i] for i in indices], bare=bare)
        scores = np.array([of_trial(said[i], steps[i], own) for i, own in zip(indices, found, strict=True)])
        return (scores, *found[indices.index(0)]) if 0 in indices else (scores,)

    values, first = np.zeros((3, len(runner.model.heads), len(said))), None
    for indices, (scores, *whole) in loop.by_batch(batches, ("contributions", steps, bare), work, progress):
        values[..., indices] = np.moveaxis(scores, 0, -1)
        first = Contributions(*whole) if whole else first
    check_finite(values)
    return Scores(list(by_trial), values[0], values[1], values[2], first)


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
