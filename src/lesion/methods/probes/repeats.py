"""Repeated rows count once."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lesion.data.prompts.prompt import LAST_TOKEN, Prompt
from lesion.methods.probes.variables import levels_of
from lesion.stats.ridge import Indices


@dataclass(frozen=True)
class Distinct:
    """One of each set of copies, in an order that does not depend on the input's."""

    prompts: list[Prompt]
    rows: Indices
    """[distinct] their places in the input."""
    stands_for: Indices
    """[input] for each row, the place in `prompts` of the copy that counts."""


def bare(text: str) -> str:
    """What copies of a text have in common."""
    return unicodedata.normalize("NFC", text).strip()


def distinct(prompts: Sequence[Prompt], target: str) -> Distinct:
    """Rows are copies if their text, spans, answers and target agree, but for outer spaces."""
    keys = [(*_key(own), level) for own, level in zip(prompts, levels_of(prompts, target), strict=True)]

    def rank(row: int) -> tuple[object, ...]:
        own = prompts[row]
        spaces = len(own.text) + sum(map(len, own.written_answers))
        return keys[row], spaces, own.text, own.counterfactual or "", sorted(own.labels.items())

    firsts: dict[object, int] = {}
    for row in sorted(range(len(prompts)), key=rank):
        firsts.setdefault(keys[row], row)
    places = {key: place for place, key in enumerate(firsts)}
    kept = [prompts[row] for row in firsts.values()]
    if len(kept) < len(prompts):
        # A column with a value of its own for every copy numbers the rows, and says nothing of the prompt.
        ids = {n for n in prompts[0].labels if len({own.labels.get(n) for own in prompts}) == len(prompts)}
        kept = [replace(own, labels={n: v for n, v in own.labels.items() if n not in ids}) for own in kept]
    return Distinct(kept, np.array(list(firsts.values())), np.array([places[key] for key in keys]))


def _key(prompt: Prompt) -> tuple[object, ...]:
    lead = len(prompt.text) - len(prompt.text.lstrip())
    spans = {
        name: span if span == LAST_TOKEN else (max(span[0] - lead, 0), span[1] - lead)
        for name, span in prompt.spans.items()
    }
    return (
        tuple((role, bare(content)) for role, content in prompt.messages or [("", prompt.text)]),
        tuple(sorted(spans.items())),
        tuple(sorted(bare(str(answer)) for answer in prompt.answers)),
        tuple(sorted(bare(str(answer)) for answer in prompt.wrong_answers)),
    )
