"""A prompt as the engine takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from lesion.units import CONTINUATION, Place, split_span

Tokens = tuple[int, ...]
Scorer = Callable[[Any, Any], Any]
"""A user's metric: ([B, vocabulary] next-token logits, [B] rows of the input) → [B], as torch tensors."""


class Metric(StrEnum):
    """What is measured on a prompt. `Example.metric` says which applies, and `Readout` computes it."""

    label: str
    """Its name in a sentence or on an axis."""
    better: int
    """+1 where a larger value means that more of the behaviour is left, else −1."""
    accuracy_label: str
    """What `accuracy` counts, where the prompts' answers call for this metric."""

    LOGIT_DIFFERENCE = "logit_difference", "logit difference", +1, "answer beats the wrong one"
    """log P(answer) − log P(wrong answer), which for single tokens is the difference of their logits."""
    LOG_PROBABILITY = "log_probability", "answer's log-probability", +1, "answer is the top choice"
    """log P(answer)."""
    KL = "kl", "KL from the intact model", -1, "top token is unchanged"
    """KL(intact ‖ edited) of the next token, in nats."""
    CUSTOM = "custom", "custom metric", +1
    """A function that the user gave."""

    def __new__(cls, value: str, label: str = "", better: int = 1, accuracy_label: str = "accuracy") -> Self:
        metric = str.__new__(cls, value)
        metric._value_ = value
        metric.label, metric.better, metric.accuracy_label = label, better, accuracy_label
        return metric


@dataclass(frozen=True)
class Reading:
    """Where energies are read, and over which tokens of the vocabulary."""

    positions: str = "last"
    """`last`, `all`, or `earlier` for all but the last. The energy is the mean over them."""
    top: int | None = None
    """Keep this many of the intact model's likeliest tokens, and renormalise."""


@dataclass(frozen=True)
class Example:
    row: int
    """The prompt's place in the input, from 0. Its random draws depend on this and the seed alone."""
    context: Tokens
    """The prompt. The next-token distribution is read at its last token."""
    answers: tuple[Tokens, ...] = ()
    """Right continuations. Their probabilities add."""
    wrong_answers: tuple[Tokens, ...] = ()
    donor: Tokens | None = None
    """The prompt whose activations replace this one's when resampling."""
    spans: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each named span's positions."""
    alignment: tuple[int, ...] | None = None
    """The donor's position for each context token, where the two had to be lined up."""
    after: Tokens = ()
    """Tokens that already follow the prompt. The distribution is then read at the last of these."""
    scorer: Scorer | None = None
    denoising: bool = False
    """Whether the context is the counterfactual. The KL is then measured from the donor's distribution."""
    reading: Reading = Reading()
    template: str | None = None
    """The input's name for the sentence frame. Means are taken within one."""
    copies: int | None = None
    """An earlier row with the same prompt, if there is one."""
    turns: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """A chat's last turns. They are named as spans are, but play no part in means or alignments."""

    @property
    def original(self) -> int:
        """The first row with this prompt. Rows that share one are a single piece of evidence."""
        return self.row if self.copies is None else self.copies

    @property
    def energy_positions(self) -> range:
        """Where the energy is read. A prompt of one token has no earlier one, so that token is used."""
        last = len(self.context) + len(self.after) - 1
        if self.reading.positions == "last":
            return range(last, last + 1)
        return range(last + 1 if self.reading.positions == "all" else max(last, 1))

    @property
    def metric(self) -> Metric:
        return self.answer_metric if self.scorer is None else Metric.CUSTOM

    @property
    def answer_metric(self) -> Metric:
        """The metric that the answers call for, whatever the scorer. It decides what counts as right."""
        if self.wrong_answers:
            return Metric.LOGIT_DIFFERENCE
        return Metric.LOG_PROBABILITY if self.answers else Metric.KL

    @property
    def stems(self) -> list[Tokens]:
        """Each answer without its last token: what must follow the prompt for all answers to be scored."""
        stems = dict.fromkeys(answer[:-1] for answer in self.answers + self.wrong_answers)
        return [stem for stem in stems if stem] or [()]

    @property
    def length(self) -> int:
        """The longest sequence that the model sees for this prompt."""
        return len(self.context) + len(self.after) + max(map(len, self.stems))

    def positions(self, place: Place) -> list[int]:
        """The place's positions, in order. Numbers and spans must be ones that the example has."""
        if place is None:
            return list(range(self.length))
        found: set[int] = set()
        for part in place:
            if isinstance(part, int):
                found.add(range(len(self.context))[part])
            else:
                name, taken = split_span(part)
                after = range(len(self.context), self.length)
                found.update((after if name == CONTINUATION else dict(self.turns + self.spans)[name])[taken])
        return sorted(found)

    def attends(self, queries: Place, keys: Place) -> bool:
        """Whether any of the keys comes early enough for one of the queries to see it."""
        return min(self.positions(keys), default=self.length) <= max(self.positions(queries), default=-1)

    def donor_positions(self) -> list[int]:
        """The donor's position for each of `length` tokens.

        Without an alignment, a start that the two share stays, and the rest is counted from their ends.
        """
        if self.donor is None:
            raise ValueError(f"row {self.row} has no donor")
        shift, earliest = len(self.donor) - len(self.context), min(len(self.donor) - 1, 1)
        kept = max(shared_start(self.context[:-1], self.donor[:-1]), 1) if shift else 1
        positions = [
            *range(kept),
            *(max(position + shift, earliest) for position in range(kept, self.length)),
        ]
        return [*self.alignment, *positions[len(self.context) :]] if self.alignment else positions


def shared_start(a: Tokens, b: Tokens) -> int:
    """How many tokens both start with."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
