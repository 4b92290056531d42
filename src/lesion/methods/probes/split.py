"""Count each prompt once, choose those that fit the probes and those that test them, and pair them."""

import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lesion.data.prompts.prompt import LAST_TOKEN, Prompt
from lesion.errors import LesionError, quote
from lesion.methods.probes.variables import Variable, read_labels
from lesion.stats.overlap import words
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream
from lesion.units import join

FOLDS, _FEWEST_FITTED, _FEWEST_HELD = 5, 16, 6


class Distinct:
    """One of each set of copies, in an order that does not depend on the input's.

    Rows are copies if their text, spans, answers and target agree, but for outer spaces.
    """

    def __init__(self, prompts: Sequence[Prompt], target: str) -> None:
        keys = list(zip(map(_key, prompts), read_labels(prompts, target).levels, strict=True))

        def rank(row: int) -> tuple[object, ...]:
            prompt = prompts[row]
            spaces = len(prompt.text) + sum(map(len, prompt.written_answers))
            return keys[row], spaces, prompt.text, prompt.counterfactual or "", sorted(prompt.labels.items())

        firsts: dict[object, int] = {}
        for row in sorted(range(len(prompts)), key=rank):
            firsts.setdefault(keys[row], row)
        self.rows = np.array(list(firsts.values()))
        """[distinct] their places in the input."""
        self.counted_as = np.array([firsts[key] for key in keys])
        """[input] for each row, the row of the copy that counts."""
        self.prompts = kept = [prompts[row] for row in self.rows]
        if len(kept) < len(prompts):
            # A column with a different value for every copy numbers the rows, and says nothing of the prompt.
            ids = {n for n in prompts[0].labels if len({p.labels.get(n) for p in prompts}) == len(prompts)}
            self.prompts = [
                replace(p, labels={n: v for n, v in p.labels.items() if n not in ids}) for p in kept
            ]


def _bare(text: str) -> str:
    """What copies of a text have in common."""
    return unicodedata.normalize("NFC", text).strip()


def _key(prompt: Prompt) -> tuple[object, ...]:
    lead = len(prompt.text) - len(prompt.text.lstrip())
    spans = {
        name: span if span == LAST_TOKEN else (max(span[0] - lead, 0), span[1] - lead)
        for name, span in prompt.spans.items()
    }
    return (
        tuple((role, _bare(content)) for role, content in prompt.messages or [("", prompt.text)]),
        tuple(sorted(spans.items())),
        tuple(sorted(_bare(str(answer)) for answer in prompt.answers)),
        tuple(sorted(_bare(str(answer)) for answer in prompt.wrong_answers)),
    )


@dataclass(frozen=True)
class Subset:
    """The prompts that fit the probes, or those held out. Near-duplicates share a group."""

    rows: Indices
    groups: Indices
    """[rows] numbered from 0."""
    seed: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def folds(self) -> list[Indices]:
        """Places in `rows`. They ignore the labels, so that shuffled labels meet the same test."""
        order = stream(self.seed, "folds").permutation(self.groups.max() + 1)[self.groups] % FOLDS
        return [np.flatnonzero(order == fold) for fold in np.unique(order)]

    def shuffle(self, levels: Indices, draw: int) -> Indices:
        """[rows] whose labels each row takes. Groups move whole, since each is one piece of evidence."""
        rng, labels = stream(self.seed, "shuffle", draw), levels[self.rows]
        moved, firsts = rng.permutation(self.groups.max() + 1), np.unique(self.groups, return_index=True)[1]
        if (labels == labels[firsts][self.groups]).all():
            sources: Indices = firsts[moved][self.groups]
            return sources
        # Groups of unequal size overlap their neighbours a little.
        order = np.empty_like(self.groups)
        order[np.argsort(self.groups, kind="stable")] = np.argsort(moved[self.groups] + rng.random(len(self)))
        return order


def held_out(
    prompts: Sequence[Prompt], target: Variable, group_by: str | None, holdout: float, seed: int
) -> tuple[Indices, NDArray[np.bool_]]:
    """[prompts] each one's group, and whether it is held out."""
    groups = _groups(prompts, group_by)
    firsts = np.unique(groups, return_index=True)[1]
    strata = target.levels[firsts]
    if target.numbers is not None:
        strata = strata * FOLDS // (target.levels.max() + 1)
    order = np.lexsort((stream(seed, "holdout").random(len(firsts)), strata))
    taken = np.diff(np.floor(np.arange(len(order) + 1) * holdout + 0.5)) > 0
    return groups, np.isin(groups, order[taken])


def split(
    prompts: Sequence[Prompt], target: Variable, group_by: str | None, holdout: float, seed: int
) -> tuple[Subset, Subset]:
    """(to fit on, held out). Both get their share of each class, or of each range of a number."""
    groups, held = held_out(prompts, target, group_by, holdout, seed)

    def subset(inside: Indices, fewest: int, fewest_groups: int, use: str) -> Subset:
        names, numbers = np.unique(groups[inside], return_inverse=True)
        if len(inside) < fewest:
            raise LesionError(
                f"There are too few rows: {len(prompts)} different ones leave {len(inside)} {use}, and that "
                f"needs {fewest}. Add prompts, a few hundred if you can."
            )
        if len(names) < fewest_groups:
            source = f"values of {quote(group_by)}" if group_by else "different prompts"
            raise LesionError(
                f"There are too few {source}: {groups.max() + 1} leave {len(names)} {use}, and that needs "
                f"{fewest_groups}."
            )
        return Subset(inside, numbers, seed)

    fitted = subset(np.flatnonzero(~held), _FEWEST_FITTED, 3, "to fit probes on")
    if len(set(target.levels[fitted.rows])) < 2:
        raise LesionError(
            f"The target {quote(target.name)} is constant once some prompts are held out. Add prompts with "
            "its rarer values."
        )
    fewest = (_FEWEST_HELD, 2) if holdout else (0, 0)
    return fitted, subset(np.flatnonzero(held), *fewest, "to hold out")


def _groups(prompts: Sequence[Prompt], group_by: str | None) -> Indices:
    """The user's; or prompts with the same words, and counterfactuals with their prompts.

    Either link is dropped if it would put over a tenth of the prompts in one group.
    """
    keys: list[list[Hashable]] = [[_bare(prompt.text)] for prompt in prompts]
    if group_by is not None:
        levels = read_labels(prompts, group_by).levels
        return _linked([[*key, level] for key, level in zip(keys, levels, strict=True)])
    known = {_bare(prompt.text) for prompt in prompts}
    for links in (
        [tuple(sorted(words(prompt.text))) for prompt in prompts],
        [other if (other := _bare(p.counterfactual or p.text)) in known else _bare(p.text) for p in prompts],
    ):
        wider = [[*key, link] for key, link in zip(keys, links, strict=True)]
        keys = wider if np.bincount(_linked(wider)).max() <= max(len(prompts) / 10, 2) else keys
    return _linked(keys)


def _linked(keys: list[list[Hashable]]) -> Indices:
    """Rows that share a key are in one group."""
    firsts: dict[Hashable, int] = {}
    ends = np.array([(row, firsts.setdefault(key, row)) for row, links in enumerate(keys) for key in links]).T
    graph = coo_array((np.ones(ends.shape[1]), (ends[0], ends[1])), shape=(len(keys), len(keys)))
    return connected_components(graph, directed=False)[1].astype(np.intp)


def swap_donors(target: Variable, held: Subset) -> Indices:
    """[held out] for each, the place of another whose target differs. Each serves as seldom as it can.

    They differ in other ways too, so that swapping a whole site shows all that the site can do.
    """
    levels, rng = target.levels[held.rows], stream(held.seed, "donors")
    if len(set(levels)) < 2:
        raise LesionError(
            f"There are no valid donors: every held-out prompt has the same {quote(target.name)}. Add "
            "prompts with its rarer values, or raise --holdout."
        )
    uses, donors = np.zeros(len(levels)), np.zeros_like(levels)
    for place, level in enumerate(levels):
        donors[place] = np.where(levels == level, np.inf, uses + rng.random(len(levels))).argmin()
        uses[donors[place]] += 1
    return donors


def check_factors(factors: Mapping[str, Indices], held: Subset) -> None:
    """Refuse a factor in which no prompt differs from a held-out one while it agrees in the others."""
    for name, levels in factors.items():
        choices = pd.Series(levels).groupby(other_factors(name, factors)).transform("nunique")
        if choices[held.rows].max() < 2:
            same = [quote(other) for other in factors if other != name]
            raise LesionError(
                f"There are no valid donors for {quote(name)}: no prompt differs from a held-out one in it"
                + (f" and has the same {join(same)}. Name fewer --factors." if same else ".")
            )


def other_factors(factor: str, factors: Mapping[str, Indices]) -> list[bytes]:
    """[prompts] keys that are equal where all factors but this one are."""
    keys = np.array([levels * (name != factor) for name, levels in factors.items()])
    return [key.tobytes() for key in keys.T]
