"""Questions put to the model, and how its replies are graded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.generation import Decoding
from lesion.engine.measure.generation_rules import stop_strings
from lesion.errors import LesionError
from lesion.methods.retrieval.contributions import Steps
from lesion.methods.retrieval.replies import generate_each
from lesion.progress import Progress
from lesion.stats import overlap
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices

# Tokens allowed beyond the answer: for a reply that is already begun, and for a free one.
_AFTER_PREFIX, _FREE = 2, 20


def numbered(labels: Iterable[object]) -> Indices:
    """[labels] from 0 with no gaps, in order of first use."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], dtype=np.intp)


@dataclass(frozen=True)
class Replies:
    """Each is [edit sets, questions]."""

    right: Floats
    rouge: Floats
    tokens: list[list[Tokens]]


@dataclass(frozen=True)
class QuestionSet:
    encoder: Encoder
    examples: list[Example]
    answers: list[tuple[str, ...]]
    new_tokens: int
    needles: Indices
    """[questions]. Those about one needle, or one context, share a number. Intervals count these numbers."""

    @staticmethod
    def of(
        encoder: Encoder,
        prompts: Sequence[Prompt],
        answers: Sequence[tuple[str, ...]],
        *,
        begun: bool,
        facts: Sequence[str] | None = None,
        new_tokens: int | None = None,
        warnings: list[str] | None = None,
    ) -> "QuestionSet":
        """`begun` says that the prompts end inside the reply. Equal `facts` mark questions about one needle.

        Prompts with no list for `warnings` are built in, and the tokenizer must know their words.
        """
        examples = encoder.examples(prompts, [] if warnings is None else warnings, built_in=warnings is None)
        longest = max((len(encoder.raw(f" {answer}")) for right in answers for answer in right), default=0)
        room = int(new_tokens or longest + (_AFTER_PREFIX if begun else _FREE))
        for example, prompt in zip(examples, prompts, strict=True):
            if encoder.max_tokens and len(example.context) + room - 1 > encoder.max_tokens:
                raise LesionError(
                    f"The prompt for {prompt.place or 'a control'} leaves no room for a reply of {room} "
                    f"tokens in the model's context of {encoder.max_tokens:,}. "
                    "Shorten it, or lower --length or --max-new-tokens."
                )
        return QuestionSet(encoder, examples, list(answers), room, numbered(facts or range(len(examples))))

    def ask(self, runner: Runner, progress: Progress, edit_sets: Sequence[Edits] = (INTACT,)) -> Replies:
        """Greedy on the bare logits that the scores explain: a penalty on repeats would hide copying."""
        stop = runner.model.stop_tokens | ({self.encoder.tokenizer.eos_token_id} - {None})
        strings = stop_strings(runner.model)
        made = generate_each(runner, self.examples, edit_sets, Decoding(self.new_tokens, stop), progress)
        tokens = [
            [self._ended(e, reply, stop, strings) for e, reply in zip(self.examples, replies, strict=True)]
            for replies in made
        ]
        graded = [list(zip(self.texts(replies), self.answers, strict=True)) for replies in tokens]
        right, rouge = (
            np.array([[grade(text, answers) for text, answers in pairs] for pairs in graded], dtype=float)
            for grade in (overlap.is_right, overlap.rouge_l)
        )
        return Replies(right, rouge, tokens)

    def texts(self, replies: Sequence[Tokens]) -> list[str]:
        """Each reply's first line. A base model goes on to ask itself other questions."""
        return [
            self._text(e, tokens).strip().partition("\n")[0]
            for e, tokens in zip(self.examples, replies, strict=True)
        ]

    def answer_steps(self, index: int, reply: Tokens) -> Steps:
        """Where a right reply predicts the first use of each of its answer's words."""
        example = self.examples[index]
        text = self._text(example, reply)
        answer = next(
            a for a in self.answers[index] if overlap.is_right(text.strip().partition("\n")[0], [a])
        )
        wanted, found = overlap.words(answer), list(overlap.WORD.finditer(text))
        said = ["".join(overlap.words(word[0])) for word in found]
        # A word such as "the" may come earlier by itself, so the whole phrase is preferred.
        whole = (range(i, i + len(wanted)) for i in range(len(said)) if said[i : i + len(wanted)] == wanted)
        spans = [found[i].span() for i in next(whole, None) or [said.index(w) for w in wanted if w in said]]
        ends = [len(self._text(example, reply[:n]).rstrip("\ufffd")) for n in range(len(reply) + 1)]
        return [
            (len(example.context) - 1 + n, token)
            for n, token in enumerate(reply)
            # A token that holds only part of a character adds nothing to the text yet.
            if any(ends[n] < end and max(ends[n + 1], ends[n] + 1) > start for start, end in spans)
        ]

    def _ended(self, example: Example, reply: Tokens, stop: set[int], strings: Sequence[str]) -> Tokens:
        """Without its stop token, and up to the token that completes a stop string."""
        reply = reply[:-1] if reply[-1] in stop else reply
        for end in range(1, len(reply)) if strings else ():
            if any(text in self.encoder.text_after(example.context[-4:], reply[:end]) for text in strings):
                return reply[:end]
        return reply

    def _text(self, example: Example, reply: Tokens) -> str:
        special = set(self.encoder.tokenizer.all_special_ids)
        # The end of the prompt is enough to decode the first space.
        return self.encoder.text_after(example.context[-4:], tuple(t for t in reply if t not in special))
