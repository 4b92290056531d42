"""A fact to hide, and a question about it."""

from dataclasses import dataclass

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
