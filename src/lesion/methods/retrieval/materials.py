"""Every prompt of a retrieval study, written and checked before the model is run."""

import json
from dataclasses import dataclass, replace

import pandas as pd

from lesion.data.corpus.corpus import Corpus
from lesion.data.needles import built_in
from lesion.data.needles.needle import gist
from lesion.data.needles.reading import NeedleSet
from lesion.data.needles.trials import Builder, Trial, ask, split_needles
from lesion.data.tokens.encoder import Encoder
from lesion.errors import LesionError
from lesion.methods.retrieval.quiz import Marks, Quiz
from lesion.methods.retrieval.request import Request


@dataclass(frozen=True)
class Side:
    """The trials to detect with, or those held out."""

    trials: list[Trial]
    quiz: Quiz
    without: Quiz
    """With no needle."""
    literal: Quiz | None

    def table(self, marks: Marks, *, keep_text: bool) -> pd.DataFrame:
        table = pd.DataFrame(
            {
                "depth": [trial.depth for trial in self.trials],
                "length": [trial.length for trial in self.trials],
                "n_tokens": [len(example.context) for example in self.quiz.examples],
                "right": marks.right[0] > 0,
                "needle_number": self.quiz.needles,
            }
        )
        if not keep_text:
            return table
        prompts = [trial.prompt(self.quiz.encoder.chat) for trial in self.trials]
        listed = ([{"role": role, "content": content} for role, content in p.messages] for p in prompts)
        return table.assign(
            relation=[trial.needle.relation for trial in self.trials],
            needle=[trial.needle.text for trial in self.trials],
            prompt=[
                json.dumps(own, ensure_ascii=False) if own else p.text
                for own, p in zip(listed, prompts, strict=True)
            ],
            answers=[json.dumps(answers, ensure_ascii=False) for answers in self.quiz.answers],
            reply=self.quiz.texts(marks.tokens[0]),
        )


class Materials:
    def __init__(self, encoder: Encoder, new_tokens: int | None, seed: int) -> None:
        self._encoder, self._new_tokens, self._seed = encoder, new_tokens, seed
        self.warnings: list[str] = []

    def sides(
        self,
        needles: NeedleSet | None,
        haystack: Corpus | None,
        request: Request,
        holdout: float,
        literal: bool,
    ) -> tuple[Side, Side | None]:
        if (limit := self._encoder.max_tokens) and max(request.lengths) > limit:
            raise LesionError(
                f"A length of {max(request.lengths):,} exceeds the model's context of {limit:,}."
            )
        pool = needles.needles if needles else built_in.needles()
        pool = [needle.literal or needle for needle in pool] if literal else pool
        found, held = split_needles(pool, holdout, self._seed)
        builder = Builder(self._encoder, haystack, self._seed, strict=needles is not None)
        first, total = request.counts[0], sum(request.counts)
        if total > first and not held:
            self.warnings.append("All needles share a text or an answer, so none could be held out.")
            first = total
        trials = [
            builder.trials(own, rows, request.lengths, request.depths) if own else []
            for own, rows in ((found, range(first)), (held, range(first, total)))
        ]
        if builder.skipped:
            self.warnings.append(
                f"The haystack holds {len(builder.skipped)} of the built-in answers. "
                "Those sentences were left out of their trials."
            )
        if total < len(pool) and needles:
            self.warnings.append(f"Only {total} trials were run for {len(pool):,} needles. Raise --trials.")
        own = needles is not None or haystack is not None
        return self._side(trials[0], own), self._side(trials[1], own) if trials[1] else None

    def _side(self, trials: list[Trial], users: bool) -> Side:
        def quiz(*, literal: bool = False, hidden: bool = True) -> Quiz:
            needles = [
                trial.needle.literal if literal and trial.needle.literal else trial.needle for trial in trials
            ]
            return Quiz.of(
                self._encoder,
                [trial.prompt(self._encoder.chat, literal=literal, hidden=hidden) for trial in trials],
                [needle.answers for needle in needles],
                begun=all(needle.prefix for needle in needles),
                facts=[trial.fact for trial in trials],
                new_tokens=self._new_tokens,
                warnings=(self.warnings if hidden else []) if users else None,
            )

        twins = all(trial.needle.literal for trial in trials)
        return Side(trials, quiz(), quiz(hidden=False), quiz(literal=True) if twins else None)

    def questions(self, given: NeedleSet) -> Quiz:
        rows = given.needles
        return Quiz.of(
            self._encoder,
            [replace(ask(row, row.text, self._encoder.chat), spans={}) for row in rows],
            [row.answers for row in rows],
            begun=all(row.prefix for row in rows),
            facts=[gist(row.text) for row in rows],
            new_tokens=self._new_tokens,
            warnings=self.warnings,
        )

    def controls(self) -> dict[str, Quiz]:
        """Plain text to be continued, also for a chat model."""
        encoder, quizzes = replace(self._encoder, chat=False), {}
        for task, prompts in built_in.controls().items():
            try:
                quizzes[task] = Quiz.of(
                    encoder, prompts, [tuple(p.written_answers) for p in prompts], begun=True
                )
            except LesionError:
                self.warnings.append(
                    f"The {task} control was skipped, since the model cannot take its prompts."
                )
        return quizzes
