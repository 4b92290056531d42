"""Prompts as text, before tokenising."""

from dataclasses import dataclass, field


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
