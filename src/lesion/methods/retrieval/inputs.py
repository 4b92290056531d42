"""Every prompt that will be asked, written and checked before the model is run."""

import json
from dataclasses import dataclass, replace

import pandas as pd

from lesion.data.needles import built_in
from lesion.data.needles.needle import gist
from lesion.data.needles.trials import Builder, Trial, split_needles
from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.encoder import Encoder
from lesion.errors import LesionError
from lesion.methods.retrieval.options import RetrievalOptions
from lesion.methods.retrieval.questions import QuestionSet, Replies


@dataclass(frozen=True)
class TrialSet:
    """The trials to detect with, or those held out, in each form in which they are asked."""

    trials: list[Trial]
    questions: QuestionSet
    without_needle: QuestionSet
    literal: QuestionSet | None
    """With questions whose answers stand in the needle. Only built-in needles have them."""

    def table(self, replies: Replies, *, held_out: bool, keep_text: bool) -> pd.DataFrame:
        table = pd.DataFrame(
            {
                "held_out": held_out,
                "depth": [trial.depth for trial in self.trials],
                "length": [trial.length for trial in self.trials],
                "n_tokens": [len(example.context) for example in self.questions.examples],
                "right": replies.right > 0,
                "needle_number": self.questions.needles,
            }
        )
        if not keep_text:
            return table
        return table.assign(
            relation=[trial.needle.relation for trial in self.trials],
            needle=[trial.needle.text for trial in self.trials],
            prompt=list(map(_written, self.questions.prompts)),
            answers=[json.dumps(answers, ensure_ascii=False) for answers in self.questions.answers],
            reply=self.questions.texts(replies.tokens),
        )


def _written(prompt: Prompt) -> str:
    messages = [{"role": role, "content": content} for role, content in prompt.messages]
    return json.dumps(messages, ensure_ascii=False) if messages else prompt.text


class RetrievalPrompts:
    """The trials, the control tasks, and the user's `--questions`."""

    def __init__(self, encoder: Encoder, options: RetrievalOptions) -> None:
        self._encoder, self._options = encoder, options
        self.warnings: list[str] = []
        detecting, held = self._trials()
        self.detecting = self._trial_set(detecting)
        self.held = self._trial_set(held) if held else None
        self.literal = self.detecting.literal if options.needles is None else self._literal(len(detecting))
        """What token matching ranks on, if not on the needles themselves."""
        self.controls = self._controls() if held else {}
        rows = given.needles if (given := options.sources["questions"]) else []
        # A question's context is all filler.
        asked = [Trial(replace(row, text=""), row.text, fact=gist(row.text)) for row in rows]
        self.questions = self._questions(asked, self.warnings) if asked else None

    def _trials(self) -> tuple[list[Trial], list[Trial]]:
        """(to detect with, held out)."""
        options, given = self._options, self._options.sources["needles"]
        if (limit := self._encoder.max_tokens) and max(options.length) > limit:
            raise LesionError(
                f"A length of {max(options.length):,} exceeds the model's context of {limit:,}."
            )
        pool = given.needles if given else built_in.needles()
        pool = [needle.literal or needle for needle in pool] if options.literal else pool
        found, held = split_needles(pool, options.holdout, options.seed)
        if options.n_held_out and not held:
            self.warnings.append("All needles share a text or an answer, so none could be held out.")
        builder = Builder(self._encoder, options.sources["haystack"], options.seed, strict=given is not None)
        rows, first_held = range(options.trials), options.trials - options.n_held_out * bool(held)
        trials = (
            builder.trials(found, rows[:first_held], options.length, options.depths),
            builder.trials(held, rows[first_held:], options.length, options.depths),
        )
        if builder.skipped:
            self.warnings.append(
                f"The haystack holds {len(builder.skipped)} of the built-in answers. "
                "Those sentences were left out of their trials."
            )
        if given and len(rows) < len(pool):
            self.warnings.append(
                f"Only {len(rows)} trials were run for {len(pool):,} needles. Raise --trials."
            )
        return trials

    def _trial_set(self, trials: list[Trial]) -> TrialSet:
        from_user = self._options.needles is not None or self._options.haystack is not None
        warnings, unheard = (self.warnings, list[str]()) if from_user else (None, None)
        without = [replace(trial, needle=replace(trial.needle, text="")) for trial in trials]
        twins = [replace(trial, needle=trial.needle.literal) for trial in trials if trial.needle.literal]
        asked = self._questions(trials, warnings), self._questions(without, unheard)
        return TrialSet(trials, *asked, self._questions(twins, warnings) if twins else None)

    def _literal(self, count: int) -> QuestionSet | None:
        """The built-in literal needles, in the user's haystack."""
        options, pool = self._options, [needle.literal or needle for needle in built_in.needles()]
        builder = Builder(self._encoder, options.sources["haystack"], options.seed, strict=False)
        try:
            return self._questions(builder.trials(pool, range(count), options.length, options.depths), None)
        except LesionError:  # The model cannot take them.
            return None

    def _questions(self, trials: list[Trial], warnings: list[str] | None) -> QuestionSet:
        return QuestionSet(
            self._encoder,
            [trial.prompt(self._encoder.chat) for trial in trials],
            begun=all(trial.needle.prefix for trial in trials),
            facts=[trial.fact for trial in trials],
            new_tokens=self._options.max_new_tokens,
            warnings=warnings,
        )

    def _controls(self) -> dict[str, QuestionSet]:
        """Plain text to be continued, also for a chat model."""
        encoder, tasks = replace(self._encoder, chat=False), {}
        for task, prompts in built_in.controls().items():
            try:
                tasks[task] = QuestionSet(encoder, prompts, begun=True)
            except LesionError:
                self.warnings.append(
                    f"The {task} control was skipped, since the model cannot take its prompts."
                )
        return tasks
