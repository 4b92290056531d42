"""Prompts to token ids. A prompt's tokens never depend on its answers."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from lesion.data.files.columns import TEMPLATE
from lesion.data.prompts import chat
from lesion.data.prompts.prompt import LAST_TOKEN, Answers, Prompt, spellings
from lesion.data.tokens.examples import Example, Tokens
from lesion.errors import LesionError, quote

Judge = Callable[[Sequence[Example]], Sequence[float]]
"""The intact model's metric on each example."""

ODDS = 10
"""How much likelier the model must find an answer's other spelling, for that to replace the usual one."""
_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    bos: bool
    """Start each prompt with a BOS token, if the tokenizer does not."""
    max_tokens: int | None
    vocabulary: int
    chat: bool = False
    """Write each prompt in the tokenizer's chat template, which then decides the special tokens."""
    judge: Judge | None = field(default=None, compare=False)
    """Settles whether an answer continues the last word. Without one, the usual spelling stands."""

    def pieces(self, tokens: Tokens) -> list[str]:
        """Tokens as text. Those that hold parts of one character are shown as one piece."""
        pieces: list[str] = []
        start = 0
        for end in range(1, len(tokens) + 1):
            piece = self._decode(tokens[start:end])
            if not piece.endswith("\ufffd") or end - start >= 8 or end == len(tokens):
                pieces.append(piece)
                start = end
        return pieces

    def text_after(self, context: Tokens, tokens: Tokens) -> str:
        """The text of `tokens`, decoded after the context since some tokenizers drop a first space."""
        before, whole = self._decode(context), self._decode(context + tokens)
        return whole[len(before) :] if whole.startswith(before) else self._decode(tokens)

    def _decode(self, tokens: Tokens) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def examples(
        self, prompts: Sequence[Prompt], warnings: list[str], *, built_in: bool = False
    ) -> list[Example]:
        if not self.chat and chat.any_messages(prompts):
            return replace(self, chat=True).examples(prompts, warnings, built_in=built_in)
        prompts = [self._decoded(prompt) if prompt.token_ids else prompt for prompt in prompts]
        self._check_longest(prompts)
        if self.chat:
            prompts = chat.all_templated(prompts, self.tokenizer)
        self._check_known(prompts, warnings, built_in)
        examples = [self._example(row, prompt) for row, prompt in enumerate(prompts)]
        if self.judge and not built_in:
            for row in (rows := self._respelled(self.judge, prompts, examples)):
                examples[row] = self._example(row, prompts[row], usual=False)
            if rows:
                warnings.append(
                    f"In {len(rows)} of the prompts (first at {prompts[rows[0]].place}), the model decided "
                    "whether a space comes before the answer. To decide yourself, start the answer with a "
                    "space, or pass --join space or --join none."
                )
        return examples

    def _decoded(self, prompt: Prompt) -> Prompt:
        """With the text of its ids, which decides how an answer joins it."""
        self._check_fits(Example(0, prompt.token_ids, donor=prompt.counterfactual_ids), prompt.place)
        return replace(prompt, text=self._decode(prompt.token_ids), counterfactual=None)

    def _as_given(self, ids: Tokens) -> Tokens:
        return self.prefix + ids if self.bos and ids and ids[: len(self.prefix)] != self.prefix else ids

    def _respelled(self, judge: Judge, prompts: Sequence[Prompt], examples: list[Example]) -> list[int]:
        """The rows whose answers the model expects in their other spelling, as `C` after `(NR`.

        Only first tokens are compared, so that a spelling gains nothing from being shorter.
        """
        rivals = []  # The other spelling as the answer, and the usual one as the wrong answer.
        for prompt, example in zip(prompts, examples, strict=True):
            text, endings = self._parted(prompt)
            if open_ := [pair for pair in endings if len(pair) == 2 and not self._is_name(text, pair[1])]:
                usual, other = (
                    {tail[:1] for tail in self._tails(text, example.context, spelled)}
                    for spelled in zip(*open_, strict=True)
                )
                if () not in usual | other and not usual & other and max(other)[0] < self.vocabulary:
                    rivals.append(Example(example.row, example.context, (*sorted(other),), (*sorted(usual),)))
        log_odds = judge(rivals) if rivals else []
        return [rival.row for rival, odds in zip(rivals, log_odds, strict=True) if odds > math.log(ODDS)]

    def _is_name(self, text: str, answer: str) -> bool:
        """Whether the answer clearly starts a word, as in `to` + `Mary` but not in `i` + `Phone`."""
        word = re.search(r"(?:\A|\s)([a-z]+)\Z", text[-40:])
        if not word or not answer[0].isupper():
            return False
        return len(self.raw(f" {word[1]}{answer}")) >= len(self.raw(f" {word[1]} {answer}"))

    def _check_longest(self, prompts: Sequence[Prompt]) -> None:
        """Refuse text that is far too long from its start alone, before the rest is tokenised."""
        if self.max_tokens is None or not prompts:
            return
        texts = ((t, p.place) for p in prompts for t in (p.text, p.counterfactual or "", *p.written_answers))
        text, place = max(texts, key=lambda placed: len(placed[0]))
        size = _CHARACTERS_A_TOKEN * self.max_tokens
        while size < len(text):
            if len(self.raw(text[:size])) > self.max_tokens + 1:
                raise LesionError(
                    f"The text at {place} is longer than the model's context of {self.max_tokens:,} tokens. "
                    "Shorten it or remove it."
                )
            size *= 4

    def _check_known(self, prompts: Sequence[Prompt], warnings: list[str], built_in: bool) -> None:
        tokenizer, unknown = self.tokenizer, self.tokenizer.unk_token_id
        # GPT-2 and others call their end-of-text token unknown, and never need it.
        if unknown in (None, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id):
            return
        notes: list[str] = []
        for prompt in prompts:
            cause = f"The tokenizer has no token for some of the text at {prompt.place}."
            if any(unknown in self.raw(answer) for answer in prompt.written_answers):
                raise LesionError(f"{cause} An answer that it cannot write cannot be scored.")
            if not notes and any(unknown in self.raw(t) for t in (prompt.text, prompt.counterfactual or "")):
                if built_in:
                    raise LesionError(f"{cause} Use prompts in the model's language instead.")
                notes.append(f"{cause} The model sees its unknown token there.")
        warnings += notes

    def raw(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def prefix(self) -> Tokens:
        """What the tokenizer puts before a text. What it puts after would end the prompt."""
        bare, full = self.raw("a"), tuple(self.tokenizer.encode("a"))
        added = next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), ())
        if self.chat and not self.bos:
            return ()
        if added or not self.bos:
            return added
        if self.tokenizer.bos_token_id is None:
            raise LesionError("This model's tokenizer has no BOS token. Leave out --bos.")
        return (self.tokenizer.bos_token_id,)

    def _encode(self, text: str) -> Tokens:
        tokens = self.raw(text)
        return tokens if tokens[: len(self.prefix)] == self.prefix else self.prefix + tokens

    def _parted(self, prompt: Prompt) -> tuple[str, list[tuple[str, ...]]]:
        """The prompt's text, and the spellings of each written answer that follows it.

        A last space goes to the answers, as tokenizers have it. One that ends an indent stays if it can.
        """
        text, answers = prompt.text, [answer.rstrip(" ") for answer in prompt.written_answers]
        if not prompt.answers:
            return text, []
        if text.endswith(" ") and (
            prompt.token_ids or (text.endswith("  ") and self.raw(f"{text}a")[:-1] == self.raw(text))
        ):
            return text, [(answer,) for answer in answers]
        if text.endswith(" "):
            return text[:-1], [(f" {answer.removeprefix(' ')}",) for answer in answers]
        # A reply starts right after a template's last marker.
        join = "none" if prompt.join == "auto" and text.endswith(self._markers) else prompt.join
        return text, [spellings(text, answer, join) for answer in answers]

    def _tails(self, text: str, context: Tokens, endings: Sequence[str]) -> list[Tokens]:
        """Each ending's tokens after the context: as in the whole text, unless one would span the join."""
        tails, size = [], len(context) if text else len(self.prefix)
        for ending in endings:
            whole = self._encode(text + ending)
            spans_join = whole[:size] != context[:size] or len(whole) == size
            tails.append(self._apart(context, ending) if spans_join else whole[size:])
        return tails

    def _apart(self, context: Tokens, ending: str) -> Tokens:
        """The ending tokenised alone. Some tokenizers add a space before a text, but none after a newline."""
        for anchor in ("", "\n", "0", "!"):
            before, whole = self.raw(anchor), self.raw(anchor + ending)
            tail = whole[len(before) :]
            if whole[: len(before)] == before and self.text_after(context[-8:], tail) == ending:
                return tail
        return ()

    def _example(self, row: int, prompt: Prompt, *, usual: bool = True) -> Example:
        text, endings = self._parted(prompt)
        context = self._as_given(prompt.token_ids) or self._encode(text)
        context = context or (self._opening if prompt.whole_sentences else ())
        written = iter(self._tails(text, context, [ending[0 if usual else -1] for ending in endings]))

        def tokens(answers: Answers) -> list[Tokens]:
            return [next(written) if isinstance(answer, str) else (answer,) for answer in answers]

        right, wrong, donor = (
            tokens(prompt.answers),
            tokens(prompt.wrong_answers),
            self._as_given(prompt.counterfactual_ids) or None,
        )
        if (other := prompt.counterfactual) is not None:
            stays = not right or (text == prompt.text and text.endswith(" "))
            donor = self._encode(other if stays else other.removesuffix(" "))
        if not context or not all(right + wrong) or donor == ():
            raise LesionError(
                f"The prompt at {prompt.place}, {quote(prompt.text)}, or a text beside it gets no separate "
                "token. Lengthen it, or start the answer with a space."
            )
        if set(right) & set(wrong) and not prompt.whole_sentences:  # Two equal sentences score 0.
            raise LesionError(f"The answer and the wrong answer at {prompt.place} are the same tokens.")
        spans, turns = (
            self._spans(named, text, len(context), prompt.place)
            for named in (prompt.spans, prompt.turns if getattr(self.tokenizer, "is_fast", False) else {})
        )
        answers, template = (_disjoint(right), _disjoint(wrong)), prompt.labels.get(TEMPLATE)
        example = Example(row, context, *answers, donor, spans, template=template, turns=turns)
        self._check_fits(example, prompt.place)
        return example

    @cached_property
    def _opening(self) -> Tokens:
        """The token that a sentence's first word is predicted from."""
        marks = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return tuple(mark for mark in marks if mark is not None)[:1]

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        return tuple(token for token in self.tokenizer.get_added_vocab() if token[:1] in "<[")

    def _spans(
        self, spans: dict[str, tuple[int, int]], text: str, n_tokens: int, place: str
    ) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """A span's tokens are those that hold any of its characters."""
        if not spans:
            return ()
        try:
            options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
            offsets = self.tokenizer(text, **options)["offset_mapping"]
        except (NotImplementedError, KeyError):
            raise LesionError("This tokenizer gives no character offsets, so spans cannot be used.") from None
        found, shift = [], n_tokens - len(offsets)
        for name, (start, end) in spans.items():
            positions = [i + shift for i, (a, b) in enumerate(offsets) if a < end and b > start]
            if (start, end) == LAST_TOKEN:
                positions = [n_tokens - 1]
            if not positions:
                raise LesionError(f"The span {quote(name)} at {place} covers no token.")
            found.append((name, tuple(range(positions[0], positions[-1] + 1))))
        return tuple(found)

    def _check_fits(self, example: Example, place: str) -> None:
        for what, length in (("prompt", example.length), ("counterfactual", len(example.donor or ()))):
            if self.max_tokens is not None and length > self.max_tokens:
                raise LesionError(
                    f"The {what} at {place} needs {length:,} tokens, which is longer than the model's "
                    f"context of {self.max_tokens:,}. Shorten it or remove it."
                )
        top = max(chain(example.context, example.donor or (), *example.answers, *example.wrong_answers))
        if top >= self.vocabulary:
            raise LesionError(
                f"The row at {place} holds token {top}, but the model has only {self.vocabulary:,}. "
                "Use the tokenizer that belongs to the model."
            )


def _disjoint(answers: list[Tokens]) -> tuple[Tokens, ...]:
    """Drop answers that begin with another, whose probability already includes theirs."""
    distinct = dict.fromkeys(answers)
    return tuple(a for a in distinct if not any(a[:end] in distinct for end in range(1, len(a))))
