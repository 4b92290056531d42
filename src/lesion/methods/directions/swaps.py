"""Which prompt lends its activations to which, and what the answer should then be."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lesion.data.files.columns import TEMPLATE
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Intervention
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import capture, sweep
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import check_finite
from lesion.methods.directions.classes import CONTRAST, FEWEST, Classes
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.estimate import Estimate, ratios
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream

Answers = tuple[Tokens, ...]
_TELLING, _TELLING_PROMPTS = 10, 64
_DRAWS = 16


@dataclass(frozen=True)
class Swaps:
    """P pairs of a base and a donor of another class. The arrays are [P].

    An example is the base, scored by the log-odds of the answer that the donor's class calls for against the
    base's own. So a gain is a move toward the donor.
    """

    examples: list[Example]
    bases: Indices
    donors: Indices
    before: Floats
    """The intact model's log-odds."""
    whole: Floats
    """The gain that would make the base as sure of the new answer as the donor is of its own."""
    seed: int
    tried: int
    """How many there were before those that the model gets wrong were left out."""

    def __len__(self) -> int:
        return len(self.examples)

    def first(self, n: int) -> "Swaps":
        arrays = {
            name: getattr(self, name)[:n] for name in ("examples", "bases", "donors", "before", "whole")
        }
        return replace(self, **arrays)

    @property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap([example.original for example in self.examples], self.seed, FEWEST)

    @property
    def groups(self) -> Indices:
        return np.unique([example.original for example in self.examples], return_inverse=True)[1]

    def shares(self, gains: Floats) -> list[Estimate]:
        """[arms, P] → each as a share of the way to the donors."""
        return ratios(gains, self.whole, self.bootstrap)

    def relabelled(self, levels: Indices, vocabulary: int) -> "Swaps":
        """With an arbitrary token as each class's answer. Its `before` and `whole` only serve training."""
        drawn = stream(self.seed, "arbitrary answers").choice(vocabulary, levels.max() + 1, replace=False)
        tokens = [((token,),) for token in drawn.tolist()]
        each = zip(self.examples, levels[self.donors], levels[self.bases], strict=True)
        examples = [replace(e, answers=tokens[a], wrong_answers=tokens[b]) for e, a, b in each]
        return replace(self, examples=examples, before=0 * self.before, whole=np.full(len(self), np.inf))


class Pairing:
    """Makes swaps among the texts. Where the prompts have no answers, it first finds some."""

    def __init__(self, runner: Runner, classes: Classes) -> None:
        self._runner, self._classes, self._seed = runner, classes, classes.dataset.seed
        self._texts, self.telling = classes.texts, list[Answers]()
        """For prompts with no answers, the next tokens that most set each class apart."""
        if not self._texts[0].answers:
            self.telling = _telling_tokens(runner, classes)
            answers = (self.telling[level] for level in classes.levels)
            self._texts = [replace(text, answers=own) for text, own in zip(self._texts, answers, strict=True)]
        # With two classes, the other class calls for a prompt's wrong answer. With more, for the donor's.
        self._flips = len(classes.names) == 2 and bool(self._texts[0].wrong_answers)
        by_class = defaultdict[int, Counter[Answers]](Counter)
        for text, level in zip(self._texts, classes.levels.tolist(), strict=True):
            by_class[level][text.answers] += 1
        self._usual = {level: counts.most_common(1)[0][0] for level, counts in by_class.items()}

    def drawn(self, *, held: bool, fewest: int, most: int) -> Swaps:
        """Bases and donors from one side. A base takes its partner, or else any text of another class."""
        classes, side = self._classes, self._classes.side(held=held)
        if classes.mode == CONTRAST:
            bases = side[classes.levels[side] == 0][:most]
            return self._measured([(base, base + 1) for base in bases.tolist()])
        rng, pairs = stream(self._seed, "donors", held), list[tuple[int, int]]()
        for turn, base in enumerate(
            np.resize(side, min(max(len(side), fewest), most, 4 * len(side))).tolist()
        ):
            partner = int(classes.partners[base])
            offered = [partner] * (partner in side and turn < len(side)) + rng.choice(side, _DRAWS).tolist()
            pairs += [(base, donor) for donor in offered if self._differ(base, donor)][:1]
        return self._measured(list(dict.fromkeys(pairs)))

    def _differ(self, base: int, donor: int) -> bool:
        levels, texts = self._classes.levels, self._texts
        return levels[base] != levels[donor] and (self._flips or texts[base].answers != texts[donor].answers)

    def against_companions(self, target: str, most: int) -> Iterator[tuple[str, Swaps]]:
        """For the answer, and each column that goes along with the class: swaps in which the two part ways.

        Their bases are held out, and are not of the usual class for their value. Donors share the value.
        """
        classes, levels = self._classes, self._classes.levels
        prompts = [classes.dataset.source.prompts[row] for row in classes.rows]
        companions: dict[str, Sequence[Hashable]] = {"answer": [text.answers for text in self._texts]}
        for name in dict.fromkeys(name for prompt in prompts for name in prompt.labels):
            if name not in (target, TEMPLATE) and _goes_along(
                own := [p.labels.get(name) for p in prompts], levels
            ):
                companions[name] = own
        for name, values in companions.items():
            alike, pairs, rng = defaultdict[Hashable, list[int]](list), [], stream(self._seed, "companions")
            for place, value in enumerate(values):
                alike[value].append(place)
            for base in classes.side(held=True).tolist():
                others = np.array(alike[values[base]])
                if len(donors := others[levels[others] != levels[base]]) and _unusual(
                    levels[base], levels[others]
                ):
                    pairs.append((base, int(rng.choice(donors))))
            if pairs and (swaps := self._measured(pairs[:most])):
                yield name, swaps

    def _scored(self, base: int, donor: int) -> tuple[Example, Example] | None:
        """The base and the donor, each scored by the log-odds of what the donor's class calls for."""
        own, other = self._texts[base], self._texts[donor]
        if self._classes.mode == CONTRAST:
            return (question := replace(own, after=(), spans=())), question
        if self._flips:
            return replace(own, answers=own.wrong_answers, wrong_answers=own.answers), other
        wanted = other.answers if other.answers != own.answers else self._usual[self._classes.levels[base]]
        if set(wanted) & set(own.answers):
            return None
        scores = (wanted, own.answers) if wanted == other.answers else (own.answers, wanted)
        return replace(own, answers=wanted, wrong_answers=own.answers), replace(
            other, answers=scores[0], wrong_answers=scores[1]
        )

    def _measured(self, pairs: Sequence[tuple[int, int]]) -> Swaps:
        scored = [(pair, both) for pair in pairs if (both := self._scored(*pair))]
        examples = [replace(both[side], row=row) for side in (0, 1) for row, (_, both) in enumerate(scored)]
        contrast, size = self._classes.mode == CONTRAST, len(scored)
        metric = intact(self._runner, examples[: size if contrast else None]) if scored else np.zeros(0)
        before, donors = metric[:size], metric[-size:]
        # A prompt that the model gets wrong has no answer for a swap to change.
        right = (before < 0) & (donors > 0) | contrast | bool(self.telling)
        bases, lenders = np.array([pair for pair, _ in scored], dtype=np.intp).reshape(-1, 2)[right].T
        kept = [examples[place] for place in np.flatnonzero(right)]
        return Swaps(kept, bases, lenders, before[right], (donors - before)[right], self._seed, size)


def intact(runner: Runner, examples: Sequence[Example]) -> Floats:
    metric: Floats = sweep.measure(runner, examples, [Intervention(INTACT)]).metric[0]
    check_finite(metric)
    return metric


def _unusual(level: int, levels: Indices) -> bool:
    """Whether some other class is at least as common among these."""
    counts = np.bincount(levels, minlength=2)
    return bool(counts[level] <= np.delete(counts, level).max())


def _goes_along(values: Sequence[Hashable], levels: Indices) -> bool:
    """Whether a column of few values makes up a quarter or more of what a blind guess at the class lacks."""
    cells, best = Counter(zip(values, levels.tolist(), strict=True)), Counter[Hashable]()
    for (value, _), count in cells.items():
        best[value] = max(best[value], count)
    blind = np.bincount(levels).max()
    return bool(len(best) <= len(levels) / 16 and best.total() - blind >= (len(levels) - blind) / 4)


def _telling_tokens(runner: Runner, classes: Classes) -> list[Answers]:
    """For each class, up to ten next tokens that it makes likelier than any other class does."""
    fitted, means = classes.side(held=False), []
    for level in range(len(classes.names)):
        texts = [classes.texts[i] for i in fitted[classes.levels[fitted] == level][:_TELLING_PROMPTS]]
        logits = capture.score(runner, texts, INTACT, keep_logits=True)[2]
        assert logits is not None
        means.append(logits.softmax(-1).mean(0))
    best, (owners, _) = (top := torch.stack(means).topk(2, dim=0)).values, top.indices
    found: list[Answers] = []
    for level, name in enumerate(classes.names):
        leads, tokens = ((best[0] - best[1]) * (owners == level)).topk(_TELLING)
        if not leads.sum() >= 0.01:
            raise LesionError(
                f"The model predicts no other tokens for the class {quote(name)} than for the rest, so "
                "there is no behaviour to move. Give each prompt an answer and a wrong answer."
            )
        found.append(tuple((token,) for token in tokens[leads >= leads[0] / 20].tolist()))
    return found
