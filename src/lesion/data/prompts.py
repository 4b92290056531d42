"""Prompts as text, before tokenising."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\xa0\xad\u200b\u202f\u2060\ufeff]")


@dataclass(frozen=True)
class Prompt:
    text: str
    answers: tuple[str, ...] = ()
    wrong_answers: tuple[str, ...] = ()
    counterfactual: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """The input's other columns."""
    place: str = ""
    """Where it came from, for messages: `line 3 of prompts.csv`."""


def unseen_characters(prompts: Sequence[Prompt]) -> Iterator[str]:
    """Warnings about what changes the tokens and is easy to overlook. It is data, so it stays."""
    for prompt in prompts:
        if found := _UNSEEN.search("".join((prompt.text, *prompt.answers, *prompt.wrong_answers))):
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
