"""Prompts as text, before tokenising, and whether a space stands before an answer."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

Messages = tuple[tuple[str, str], ...]
"""Each message's role and content."""

Answers = tuple[str | int, ...]
"""Each is text, or one token's id."""

LAST_TOKEN = (-1, -1)
"""A span that is the last token that the model sees, even after the text that a chat template adds."""

JOINS = ("auto", "space", "none")

_UNSPACED = re.compile("CJK|HIRAGANA|KATAKANA|THAI|LAO|KHMER|MYANMAR|TIBETAN|IDEOGRAPHIC|FULLWIDTH|HALFWIDTH")
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\xa0\xad\u200b\u202f\u2060\ufeff]")


@dataclass(frozen=True)
class Prompt:
    text: str
    """Empty for two sentences that differ in their first word."""
    answers: Answers = ()
    wrong_answers: Answers = ()
    counterfactual: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """The input's other columns."""
    place: str = ""
    """Where it came from, for messages: `line 3 of prompts.csv`."""
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each name's characters in `text`, from the first up to but not the second."""
    messages: Messages = ()
    """For a conversation. `text` is then their contents, a line each."""
    counterfactual_messages: Messages = ()
    at_once: bool = False
    """Ask the chat template for a reply with no reasoning before it, where it has that switch."""
    join: str = "auto"
    """What goes between the text and an answer where neither has a space: one of `JOINS`."""
    whole_sentences: bool = False
    """Whether `text` is only what the two sentences of a minimal pair start with."""
    source: int | None = None
    """What it was made from, such as a needle. Prompts that share one are a single piece of evidence."""
    turns: dict[str, tuple[int, int]] = field(default_factory=dict)
    """As `spans`: the user's last message and the assistant's reply, in a chat template."""
    token_ids: tuple[int, ...] = ()
    """For a prompt that was given as tokens, and next for such a counterfactual. The texts then list them."""
    counterfactual_ids: tuple[int, ...] = ()

    @property
    def written_answers(self) -> list[str]:
        """The right and wrong answers that are text, and not token ids."""
        return [answer for answer in self.answers + self.wrong_answers if isinstance(answer, str)]

    def respelled(self, spell: Callable[[str], str]) -> "Prompt":
        """The prompt with `spell` applied to each written answer. Token ids stay."""
        right, wrong = (
            tuple(spell(answer) if isinstance(answer, str) else answer for answer in answers)
            for answers in (self.answers, self.wrong_answers)
        )
        return replace(self, answers=right, wrong_answers=wrong)


def cautions(prompts: Sequence[Prompt]) -> Iterator[str]:
    """Warnings about input that was taken as written, but may not have been meant so."""
    for prompt in prompts:
        if found := _UNSEEN.search("".join((prompt.text, *prompt.written_answers))):
            yield (
                f"There is a no-break space or an invisible character (U+{ord(found[0]):04X}) at "
                f"{prompt.place}. Such characters were kept, and they change the tokens."
            )
            break
    if spaced := [prompt for prompt in prompts if prompt.text.endswith(" ") and not prompt.answers]:
        yield (
            f"A space ends {len(spaced)} of the prompts (first at {spaced[0].place}). It was kept, and most "
            "tokenizers make it a token of its own."
        )


def spellings(prompt: str, answer: str, join: str = "auto") -> tuple[str, ...]:
    """The answer as it follows the prompt. If the text leaves it open: the usual spelling, then the other."""
    if not prompt or prompt[-1].isspace() or answer[0].isspace() or join == "none":
        return (answer,)
    spaced = f" {answer}"
    last, first, end = prompt[-1], answer[0], prompt[-40:]
    if join == "space" or (re.search(r"[^\W\d_][:?!]\Z", end) and first.isalpha() and first.isascii()):
        return (spaced,)
    unspaced = [_UNSPACED.match(unicodedata.name(char, "")) for char in (last, first)]
    if (
        unicodedata.category(last) in ("Ps", "Pi")  # After an opening bracket.
        or (first == '"' and prompt.count('"') % 2 == 1)
        or unicodedata.category(first) in ("Pe", "Pf")
        or (first in ".,;:!?%" and not answer[1:2].isalnum())
        or all(unspaced)
    ):
        return (answer,)
    joined = (
        last in "-/_@#"
        or unicodedata.category(last) == "Sc"
        or any(unspaced)
        or (first in ".,;:!?%'" and not answer[1:2].isdigit())
        or re.search(r"""(\A|[\s(\[{=:])(["']|\*+|`+)\Z""", end)  # An opening quotation mark or emphasis.
        or (first.isdigit() and re.search(r"\d\.?\Z", end))
    )
    return (answer, spaced) if joined else (spaced, answer)
