"""Prompts as text, before tokenising."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

Messages = tuple[tuple[str, str], ...]
"""Each message's role and content."""

LAST_TOKEN = (-1, -1)
"""A span that is the last token that the model sees, even after a chat template's own text."""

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
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each name's characters in `text`, from the first up to but not the second."""
    messages: Messages = ()
    """For a conversation. `text` is then their contents, a line each."""
    counterfactual_messages: Messages = ()
    at_once: bool = False
    """Ask the chat template for a reply with no reasoning before it, where it has that switch."""


def cautions(prompts: Sequence[Prompt]) -> Iterator[str]:
    """Warnings about input that was taken as written, but may not have been meant so."""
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
    if listed := [p for p in prompts if any(re.fullmatch(r"""\[['"].*['"]\]""", a) for a in p.answers)]:
        yield f"The answer at {listed[0].place} looks like a list, but was read as text. Lists need JSON."
    first = prompts[0]
    if not first.answers and (
        ids := [name for name in first.labels if re.search("(correct|answer).*_(idx|ids?)$", name)]
    ):
        yield f"The column {ids[0]!r} was kept as a label. Decode it to text, in an 'answer' column."
    for column, given, lookalikes in (
        ("answer", first.answers, ["target", "expected", "completion", "label"]),
        ("wrong_answer", first.wrong_answers, ["distractor", "foil"]),
        ("counterfactual", first.counterfactual, []),
    ):
        near = [name for name in first.labels if get_close_matches(name, [column, *lookalikes], cutoff=0.8)]
        if near and not given:
            yield f"The column {near[0]!r} was kept as a label. If it is the {column!r} column, name it so."
