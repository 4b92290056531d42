"""From a batch's logits to one number an example.

Logits may have a leading axis, for sets of edits that were run together. The numbers then have it too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Metric, Scorer, Tokens
from lesion.engine.devices import send
from lesion.engine.forward.users_functions import call_on_device
from lesion.engine.packing.prefix_tree import Batch
from lesion.errors import LesionError
from lesion.stats.seeds import stream


@dataclass(frozen=True)
class Swept:
    """What a sweep gives. Each is [interventions, examples]."""

    energy: NDArray[np.float64]
    """Variance of the change in logits from the base, under the intact next-token distribution."""
    metric: NDArray[np.float64]
    """The metric under all the intervention's edits."""
    correct: NDArray[np.float64]
    """1 where the answer wins under all the intervention's edits, else 0."""
    top_choice: NDArray[np.float64]
    """1 where greedy decoding gives an answer, else 0. It is `correct` unless there are wrong answers."""


def _likeliest(logits: Tensor) -> Tensor:
    """[R, vocabulary] → [R] tokens. On a CPU, NumPy's argmax is vectorised and torch's is not."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


class Fisher:
    """Measures a change in the logits by the Fisher metric of `clean`, the intact [R, vocabulary] logits."""

    def __init__(self, batch: Batch, clean: Tensor) -> None:
        self._batch, self._clean = batch, clean
        self._counts = [len(example.energy_positions) for example in batch.examples]

    def _read(self, logits: Tensor) -> Tensor:
        """[R, vocabulary] → [E, vocabulary]."""
        if self._batch.examples[0].reading.positions == "last":
            return logits[..., : len(self._counts), :]
        return logits[..., self._batch.energy_reads, :]

    @cached_property
    def _weights(self) -> Tensor:
        logits, top = self._read(self._clean), self._batch.examples[0].reading.top
        if top is None or top >= logits.shape[1]:
            return logits.softmax(-1)
        kept, tokens = logits.topk(top)
        return torch.zeros_like(logits).scatter_(1, tokens, kept.softmax(-1))

    def energy(self, logits: Tensor, base: Tensor) -> Tensor:
        """[B] the variance of `logits − base` under the intact distribution."""
        energies = []
        pieces = map(_few_rows, (self._weights, self._read(logits), self._read(base)))
        for p, after, before in zip(*pieces, strict=True):
            change = after - before
            change -= (p * change).sum(-1, keepdim=True)
            energies.append(change.square_().mul_(p).sum(-1))
        by_read = torch.cat(energies, -1)
        if max(self._counts) == 1:
            return by_read
        return torch.stack([positions.mean(-1) for positions in by_read.split(self._counts, -1)], -1)

    def direction(self, seed: int, draw: int) -> Tensor:
        """[R, vocabulary] a random v. Over an example's reads, (v · change)² has the energy as its mean."""
        direction = torch.zeros_like(self._clean)
        places, weights = self._batch.energy_reads.split(self._counts), self._weights.split(self._counts)
        for example, reads, p in zip(self._batch.examples, places, weights, strict=True):
            bits = stream(seed, f"signs {draw}", example.row).integers(2, size=p.shape, dtype=np.int8)
            scaled = (p / len(p)).sqrt_().mul_(send(2 * bits - 1, p.device))
            direction[reads] = scaled.addcmul_(p, scaled.sum(-1, keepdim=True), value=-1)
        return direction


def _few_rows(rows: Tensor) -> Sequence[Tensor]:
    """On a CPU, a few rows of the vocabulary at a time stay in the processor's cache."""
    return torch.split(rows, 4, -2) if rows.device.type == "cpu" else [rows]


class _Answers:
    """Where the tokens of each example's answers are predicted, padded to [B, answers, tokens]."""

    def __init__(self, batch: Batch, answers: Sequence[tuple[Tokens, ...]]) -> None:
        most = max(map(len, answers))
        longest = max(len(answer) for choices in answers for answer in choices)
        table = [[[(0, 0, 0)] * longest for _ in range(most)] for _ in answers]
        for owner, choices in enumerate(answers):
            for choice, answer in enumerate(choices):
                for step, token in enumerate(answer):
                    table[owner][choice][step] = (batch.read_index[owner, answer[:step]], token, 1)
        self._reads, self.tokens, real = send(table, batch.tokens.device).unbind(-1)
        self._real = real.bool()

    def log_probability(self, logits: Tensor, normaliser: Tensor) -> Tensor:
        """[B] log of the answers' total probability."""
        steps = (logits[..., self._reads, self.tokens] - normaliser[..., self._reads]).where(self._real, 0)
        return steps.sum(-1).where(self._real[..., 0], -torch.inf).logsumexp(-1)

    def greedy(self, logits: Tensor) -> Tensor:
        """[B] whether greedy decoding gives one of the answers."""
        steps = (_likeliest(logits)[..., self._reads] == self.tokens) | ~self._real
        return (steps.all(-1) & self._real[..., 0]).any(-1)


class Readout:
    """Scores [R, vocabulary] logits against the intact model's, `clean`."""

    def __init__(self, batch: Batch, clean: Tensor) -> None:
        examples = batch.examples
        self._metric, self._scorer = examples[0].answer_metric, examples[0].scorer
        self._rows = send([example.row for example in examples], clean.device)
        self._clean = clean[: len(examples)].detach()
        self.fisher = Fisher(batch, clean.detach())
        if self._metric is Metric.KL:  # The intact model's own choice stands in for an answer.
            self._right = _Answers(batch, [((0,),)] * len(examples))
            self._right.tokens = _likeliest(self._clean).view(-1, 1, 1)
        else:
            self._right = _Answers(batch, [example.answers for example in examples])
        self._wrong = None
        if self._metric is Metric.LOGIT_DIFFERENCE:
            self._wrong = _Answers(batch, [example.wrong_answers for example in examples])

    @cached_property
    def _distribution(self) -> tuple[Tensor, Tensor]:
        """[B, vocabulary] the intact model's next-token probabilities, and their logs."""
        return self._clean.softmax(-1), self._clean.log_softmax(-1)

    def answer_score(self, logits: Tensor) -> Tensor:
        """[B] the user's metric, or else the answer's log-probability or log-odds. Differentiable."""
        return self._log_odds(logits) if self._scorer is None else self._custom(self._scorer, logits)

    def value(self, logits: Tensor) -> Tensor:
        """[B] the metric. Differentiable."""
        if self._metric is Metric.KL and self._scorer is None:
            following = logits[..., : len(self._rows), :]
            pieces = zip(*map(_few_rows, (*self._distribution, following)), strict=True)
            return torch.cat([(p * (log_p - rows.log_softmax(-1))).sum(-1) for p, log_p, rows in pieces], -1)
        return self.answer_score(logits)

    def metric(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[B] the metric, and [B] whether the answer wins: over the wrong one, or else over all tokens."""
        value = self.value(logits)
        if self._wrong is None:
            return value, self.top_choice(logits)
        return value, (value if self._scorer is None else self._log_odds(logits)) > 0

    def top_choice(self, logits: Tensor) -> Tensor:
        """[B] whether greedy decoding gives an answer, or with none the intact model's next token."""
        return self._right.greedy(logits)

    def _log_odds(self, logits: Tensor) -> Tensor:
        normaliser = torch.cat([rows.logsumexp(-1) for rows in _few_rows(logits)], -1)
        score = self._right.log_probability(logits, normaliser)
        return score if self._wrong is None else score - self._wrong.log_probability(logits, normaliser)

    def _custom(self, scorer: Scorer, logits: Tensor) -> Tensor:
        if logits.ndim == 3:
            return torch.stack([self._custom(scorer, own) for own in logits])
        # Copies, since the function may work in place.
        value = call_on_device(scorer, logits[: len(self._rows)].clone(), self._rows.clone())
        if not isinstance(value, Tensor) or value.shape != self._rows.shape:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise LesionError(
                f"The metric was given {len(self._rows)} prompts and returned {found}. "
                "It must return a tensor with one number for each prompt, not their mean."
            )
        if logits.requires_grad and not value.requires_grad:
            raise LesionError(
                "The metric has no gradient, which screening and proposing need. Write it with "
                "differentiable torch operations, or pass exact=True. For backups, also name the primaries, "
                "and leave out compare, known and until_gone."
            )
        return value.to(logits)


def slope_of(score: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """[R, vocabulary] the slope of the examples' [B] scores at these logits."""
    leaf = logits.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(score(leaf).sum(), leaf)[0]
