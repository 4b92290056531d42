"""Questions put to the model, and how its replies are graded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeVar

import numpy as np
import pandas as pd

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
from lesion.stats.estimate import Estimate
from lesion.stats.ridge import Indices
from lesion.stats.shares import grouped_share

# Tokens allowed beyond the answer: for a reply that is already begun, and for a free one.
_AFTER_PREFIX, _FREE = 2, 20
Key = TypeVar("Key")


@dataclass(frozen=True)
class Replies:
    """Each array is [questions], and a mean if there were several sets of edits."""

    right: Floats
    rouge: Floats
    accuracy: Estimate
    tokens: list[Tokens]
    """Under the first set."""


class QuestionSet:
    def __init__(
        self,
        encoder: Encoder,
        prompts: Sequence[Prompt],
        *,
        begun: bool,
        facts: Sequence[str] | None = None,
        new_tokens: int | None = None,
        warnings: list[str] | None = None,
    ) -> None:
        """`begun` says that the prompts end inside the reply. Equal `facts` mark questions about one needle.

        Prompts with no list for `warnings` are built in, and the tokenizer must know their words.
        """
        self.encoder, self.prompts = encoder, prompts
        self.answers = [prompt.written_answers for prompt in prompts]
        self.needles: Indices = pd.factorize(pd.Series(facts or range(len(prompts))))[0]
        """[questions]. Those about one needle, or one context, share a number. Intervals count these."""
        firsts = [replace(prompt, answers=prompt.answers[:1]) for prompt in prompts]
        self.examples = encoder.examples(
            firsts, [] if warnings is None else warnings, built_in=warnings is None
        )
        longest = max(len(encoder.raw(f" {answer}")) for answer in chain(*self.answers))
        self._room = room = new_tokens or longest + (_AFTER_PREFIX if begun else _FREE)
        for example, prompt in zip(self.examples, prompts, strict=True):
            if encoder.max_tokens and len(example.context) + room - 1 > encoder.max_tokens:
                raise LesionError(
                    f"The prompt for {prompt.place or 'a control'} leaves no room for a reply of {room} "
                    f"tokens in the model's context of {encoder.max_tokens:,}. "
                    "Shorten it, or lower --length or --max-new-tokens."
                )

    def ask(self, runner: Runner, progress: Progress) -> Replies:
        """The intact model's replies."""
        return self.compare(runner, {"intact": [INTACT]}, progress)["intact"]

    def compare(
        self,
        runner: Runner,
        conditions: Mapping[Key, Sequence[Edits]],
        progress: Progress,
        marked: Sequence[Example] = (),
    ) -> dict[Key, Replies]:
        """A condition is one set of edits, or some random ones. `marked` are the examples with more spans.

        Greedy on the bare logits that the scores explain: a penalty on repeats would hide copying.
        """
        stop = runner.model.stop_tokens | ({self.encoder.tokenizer.eos_token_id} - {None})
        strings, edit_sets = stop_strings(runner.model), list(dict.fromkeys(chain(*conditions.values())))
        made = generate_each(runner, marked or self.examples, edit_sets, Decoding(self._room, stop), progress)
        tokens = {
            edits: [
                self._ended(e, reply, stop, strings) for e, reply in zip(self.examples, replies, strict=True)
            ]
            for edits, replies in zip(edit_sets, made, strict=True)
        }
        return {key: self._graded([tokens[edits] for edits in draws]) for key, draws in conditions.items()}

    def _graded(self, draws: list[list[Tokens]]) -> Replies:
        texts = list(map(self.texts, draws))
        right = np.mean([list(map(overlap.is_right, said, self.answers)) for said in texts], axis=0)
        rouge = np.mean([list(map(overlap.rouge_l, said, self.answers)) for said in texts], axis=0)
        return Replies(right, rouge, grouped_share(right, self.needles), draws[0])

    def texts(self, replies: Sequence[Tokens]) -> list[str]:
        return [_first_line(self._text(*pair)) for pair in zip(self.examples, replies, strict=True)]

    def answer_steps(self, index: int, reply: Tokens) -> Steps:
        """Where a right reply predicts the first use of each of its answer's words."""
        example = self.examples[index]
        text = self._text(example, reply)
        answer = next(
            answer for answer in self.answers[index] if overlap.is_right(_first_line(text), [answer])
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


def _first_line(reply: str) -> str:
    """A base model goes on to ask itself other questions."""
    return reply.strip().partition("\n")[0]
