"""A fact to hide, and a question about it."""

from dataclasses import dataclass

from lesion.errors import LesionError, quote
from lesion.stats.overlap import holds, words

TEMPLATE = "{haystack}\n\nQuestion: {question}"


@dataclass(frozen=True)
class Needle:
    text: str
    question: str
    answers: tuple[str, ...]
    """Any of them is right."""
    prefix: str = ""
    """The start of the reply."""
    relation: str = ""
    literal: "Needle | None" = None
    """The same text, with a question whose answer stands in it."""
    names: tuple[str, ...] = ()
    """One of these takes the place of `{CHAR}` in each trial."""
    template: str = TEMPLATE
    system: str = ""
    place: str = "a built-in needle"
    """Where it came from, for messages."""

    def check_hidden(self) -> None:
        if given := [answer for answer in self.answers if holds(f"{self.question} {self.prefix}", answer)]:
            raise LesionError(
                f"The answer {quote(given[0])} at {self.place} is in its own question or prefix."
            )


def gist(text: str) -> str:
    """The same for two spellings that differ only in case, spaces and punctuation."""
    return " ".join(words(text)) or text
