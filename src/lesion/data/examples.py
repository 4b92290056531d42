"""A prompt as the engine takes it."""

from dataclasses import dataclass
from enum import StrEnum

Tokens = tuple[int, ...]


class Metric(StrEnum):
    """What is measured on a prompt. The answers that it comes with decide which."""

    LOGIT_DIFFERENCE = "logit_difference"
    """log P(answer) − log P(wrong answer), which for single tokens is the difference of their logits."""
    LOG_PROBABILITY = "log_probability"
    """log P(answer)."""
    KL = "kl"
    """KL(intact ‖ edited) of the next token, in nats."""

    @property
    def label(self) -> str:
        return {
            Metric.LOGIT_DIFFERENCE: "logit difference",
            Metric.LOG_PROBABILITY: "answer's log-probability",
            Metric.KL: "KL from the intact model",
        }[self]

    @property
    def better(self) -> int:
        """+1 where a larger value means that more of the behaviour is left, else −1."""
        return -1 if self is Metric.KL else 1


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

    @property
    def metric(self) -> Metric:
        if self.wrong_answers:
            return Metric.LOGIT_DIFFERENCE
        return Metric.LOG_PROBABILITY if self.answers else Metric.KL

    @property
    def stems(self) -> list[Tokens]:
        """What must follow the context for all answers to be scored: each but its last token."""
        stems = dict.fromkeys(answer[:-1] for answer in self.answers + self.wrong_answers)
        return [stem for stem in stems if stem] or [()]

    @property
    def length(self) -> int:
        """The longest sequence that the model sees for this prompt."""
        return len(self.context) + max(map(len, self.stems))
