"""Prompts to token ids, exactly as the model's tokenizer would write them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from lesion.data import chat
from lesion.data.examples import Example, Tokens
from lesion.data.prompts import LAST_TOKEN, Prompt
from lesion.errors import LesionError, quote

_UNSPACED_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HALFWIDTH",
)


def _continues_number(prompt: str, answer: str) -> bool:
    return answer[0].isdigit() and re.search(r"\d\.?\Z", prompt) is not None


def continuation(prompt: str, answer: str) -> str:
    """The answer as it follows the prompt once the prompt's trailing spaces are cut."""
    if answer[0].isspace():
        return answer
    if prompt.endswith(" "):
        return f" {answer}"
    last, first = prompt[-1], answer[0]
    joined = (
        last.isspace()
        or _continues_number(prompt, answer)
        or unicodedata.category(last) in ("Ps", "Pi", "Sc")  # After an opening bracket or a currency sign.
        or last in "-/_@#"
        or (last in "\"'" and (prompt[-2:-1] or " ") in " \n([{=:")
        or (first == '"' and prompt.count('"') % 2 == 1)
        or unicodedata.category(first) in ("Pe", "Pf")
        or (first in ".,;:!?%'" and not answer[1:2].isdigit())
        or any(unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS) for char in (last, first))
    )
    return answer if joined else f" {answer}"


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    bos: bool
    """Start each prompt with a BOS token, if the tokenizer does not."""
    max_tokens: int | None
    vocabulary: int
    chat: bool = False
    """Write each prompt in the tokenizer's chat template, which then decides the special tokens."""

    def pieces(self, tokens: Tokens) -> list[str]:
        """Tokens as text. Those that hold parts of one character are shown as one piece."""
        pieces: list[str] = []
        start = 0
        for end in range(1, len(tokens) + 1):
            piece = self.tokenizer.decode(tokens[start:end], clean_up_tokenization_spaces=False)
            if not piece.endswith("\ufffd") or end - start >= 8 or end == len(tokens):
                pieces.append(piece)
                start = end
        return pieces

    def text_after(self, context: Tokens, tokens: Tokens) -> str:
        """Decoded together, since some tokenizers drop the space that starts a text."""
        before, whole = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (context, context + tokens)
        )
        return str(whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(tokens))

    def examples(
        self, prompts: Sequence[Prompt], warnings: list[str], *, built_in: bool = False
    ) -> list[Example]:
        if self.chat:
            prompts = [chat.templated(prompt, self.tokenizer) for prompt in prompts]
        elif talk := next((p for p in prompts if p.messages or p.counterfactual_messages), None):
            raise LesionError(
                f"There are chat messages at {talk.place}. Pass --chat (chat=True from Python)."
            )
        self._check_known(prompts, warnings, built_in)
        examples = [self._example(row, prompt) for row, prompt in enumerate(prompts)]
        merged = [
            prompt.place
            for prompt, example in zip(prompts, examples, strict=True)
            if example.answers and len(example.context) < len(self._encode(prompt.text.rstrip(" ")))
        ]
        if merged:
            warnings.append(
                f"In {len(merged)} of the prompts (first at {merged[0]}), the last characters share a token "
                "with an answer. They were scored as part of the answer."
            )
        if numbers := [
            p for p in prompts if not built_in and any(_continues_number(p.text, a) for a in p.answers)
        ]:
            warnings.append(
                f"In {len(numbers)} of the prompts (first at {numbers[0].place}), the answer continues the "
                "last number, as 17 and 35 make 1735. For a new number, start the answer with a space."
            )
        return examples

    def _check_known(self, prompts: Sequence[Prompt], warnings: list[str], built_in: bool) -> None:
        tokenizer, unknown = self.tokenizer, self.tokenizer.unk_token_id
        # GPT-2 and others call their end-of-text token unknown, and never need it.
        if unknown in (None, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id):
            return
        for prompt in prompts:
            texts = (prompt.text, prompt.counterfactual or "", *prompt.answers, *prompt.wrong_answers)
            if any(unknown in self.raw(text) for text in texts):
                cause = f"The tokenizer has no token for some of the text at {prompt.place}."
                if built_in:
                    raise LesionError(f"{cause} Use prompts in the model's own language instead.")
                warnings.append(f"{cause} The model sees its unknown token there.")
                return

    def raw(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def prefix(self) -> Tokens:
        """What the tokenizer puts before a text. What it puts after would end the prompt."""
        bare, full = self.raw("a"), tuple(self.tokenizer.encode("a"))
        own = next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), ())
        if self.chat and not self.bos:
            return ()
        if own or not self.bos:
            return own
        if self.tokenizer.bos_token_id is None:
            raise LesionError("This model's tokenizer has no BOS token. Leave out --bos.")
        return (self.tokenizer.bos_token_id,)

    def _encode(self, text: str) -> Tokens:
        tokens = self.raw(text)
        return tokens if tokens[: len(self.prefix)] == self.prefix else self.prefix + tokens

    def _example(self, row: int, prompt: Prompt) -> Example:
        answers = prompt.answers + prompt.wrong_answers

        def trimmed(text: str) -> str:
            return text.rstrip(" ") if answers else text

        # A reply starts right after the template's last marker.
        glued = self.chat and prompt.text.endswith(self._markers)
        endings = [a.rstrip(" ") if glued else continuation(prompt.text, a.rstrip(" ")) for a in answers]
        # Tokenised together, since a token can span the join.
        wholes = [self._encode(trimmed(prompt.text) + ending) for ending in endings]
        alone = self._encode(trimmed(prompt.text))
        columns = zip(alone, *wholes, strict=False)
        context = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
        tails = [whole[len(context) :] for whole in wholes]
        right, wrong = tails[: len(prompt.answers)], tails[len(prompt.answers) :]
        donor = None if prompt.counterfactual is None else self._encode(trimmed(prompt.counterfactual))
        if donor and (moved := len(alone) - len(context)):  # Keep the two aligned at their ends.
            donor = donor[:-moved]
        if not context or not all(tails) or donor == ():
            raise LesionError(
                f"The prompt at {prompt.place}, {quote(prompt.text)}, or a text beside it leaves no token "
                "of its own. Lengthen it, or start the answer with a space."
            )
        if set(right) & set(wrong):
            raise LesionError(f"The answer and the wrong answer at {prompt.place} are the same tokens.")
        spans = self._spans(prompt, trimmed(prompt.text), len(alone), len(context))
        example = Example(row, context, _disjoint(right), _disjoint(wrong), donor, spans)
        self._check_fits(example, prompt.place)
        return example

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        return tuple(self.tokenizer.get_added_vocab())

    def _spans(
        self, prompt: Prompt, text: str, n_tokens: int, n_kept: int
    ) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """A span's tokens are those that hold any of its characters. The answer may have taken the last."""
        if not prompt.spans:
            return ()
        try:
            encoded = self.tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            offsets = encoded["offset_mapping"]
        except (NotImplementedError, KeyError):
            raise LesionError("This tokenizer gives no character offsets, so spans cannot be used.") from None
        found, shift = [], n_tokens - len(offsets)
        for name, (start, end) in prompt.spans.items():
            own = [i + shift for i, (a, b) in enumerate(offsets) if a < end and b > start]
            if (start, end) == LAST_TOKEN:
                own = [n_kept - 1]
            if not own:
                raise LesionError(f"The span {quote(name)} at {prompt.place} covers no token.")
            first, last = (min(position, n_kept - 1) for position in (own[0], own[-1]))
            found.append((name, tuple(range(first, last + 1))))
        return tuple(found)

    def _check_fits(self, example: Example, place: str) -> None:
        for what, length in (("prompt", example.length), ("counterfactual", len(example.donor or ()))):
            if self.max_tokens is not None and length > self.max_tokens:
                raise LesionError(
                    f"The {what} at {place} needs {length:,} tokens, which is longer than the model's "
                    f"context of {self.max_tokens:,}. Shorten it or remove it."
                )
        top = max(_all_tokens(example))
        if top >= self.vocabulary:
            raise LesionError(
                f"The row at {place} holds token {top}, but the model has only {self.vocabulary:,}. "
                "Use the tokenizer that belongs to the model."
            )


def _all_tokens(example: Example) -> set[int]:
    return set(example.context).union(example.donor or (), *example.answers, *example.wrong_answers)


def _disjoint(answers: list[Tokens]) -> tuple[Tokens, ...]:
    """Drop answers that begin with another, whose probability already includes theirs."""
    distinct = dict.fromkeys(answers)
    return tuple(a for a in distinct if not any(a[:end] in distinct for end in range(1, len(a))))
