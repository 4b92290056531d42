"""Which prompts fit the probes and which test them. Near-duplicates always stay together."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lesion.data.prompts.prompt import Prompt
from lesion.errors import LesionError, quote
from lesion.methods.probes.repeats import bare
from lesion.methods.probes.variables import Variable, levels_of
from lesion.stats.overlap import words
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream

FOLDS, _FEWEST_FITTED, _FEWEST_HELD = 5, 16, 6


@dataclass(frozen=True)
class Side:
    rows: Indices
    groups: Indices
    """[rows] numbered from 0."""
    seed: int

    @property
    def folds(self) -> list[Indices]:
        """Places in `rows`. They ignore the labels, so that shuffled labels meet the same test."""
        order = stream(self.seed, "folds").permutation(self.groups.max() + 1)[self.groups] % FOLDS
        return [np.flatnonzero(order == fold) for fold in np.unique(order)]

    def shuffle(self, levels: Indices, draw: int) -> Indices:
        """[rows] whose labels each row takes. Groups move whole, since each is one piece of evidence."""
        rng, own = stream(self.seed, "shuffle", draw), levels[self.rows]
        moved, firsts = rng.permutation(self.groups.max() + 1), np.unique(self.groups, return_index=True)[1]
        if (own == own[firsts][self.groups]).all():
            sources: Indices = firsts[moved][self.groups]
            return sources
        # Groups of unequal size overlap their neighbours a little.
        order = np.empty_like(self.groups)
        order[np.argsort(self.groups, kind="stable")] = np.argsort(moved[self.groups] + rng.random(len(own)))
        return order


def split(
    prompts: Sequence[Prompt], target: Variable, group_by: str | None, holdout: float, seed: int
) -> tuple[Side, Side | None]:
    """(to fit on, held out). Both get their share of each class, or of each range of a number."""
    groups = _groups(prompts, group_by)
    firsts = np.unique(groups, return_index=True)[1]
    strata = target.levels[firsts]
    if target.corners is None:
        strata = strata * FOLDS // (target.levels.max() + 1)
    order = np.lexsort((stream(seed, "holdout").random(len(firsts)), strata))
    taken = np.diff(np.floor(np.arange(len(order) + 1) * holdout + 0.5)) > 0
    held = np.isin(groups, order[taken])

    def side(inside: Indices, fewest: int, fewest_groups: int, use: str) -> Side:
        names, own = np.unique(groups[inside], return_inverse=True)
        if len(inside) < fewest:
            raise LesionError(
                f"There are too few rows: {len(prompts)} different ones leave {len(inside)} {use}, and that "
                f"needs {fewest}. Add prompts, a few hundred if you can."
            )
        if len(names) < fewest_groups:
            source = f"values of {quote(group_by)}" if group_by else "different prompts"
            raise LesionError(
                f"There are too few {source}: {len(firsts)} leave {len(names)} {use}, and that needs "
                f"{fewest_groups}."
            )
        return Side(inside, own, seed)

    fitted = side(np.flatnonzero(~held), _FEWEST_FITTED, 3, "to fit probes on")
    if len(set(target.levels[fitted.rows])) < 2:
        raise LesionError(
            f"The target {quote(target.name)} is constant once some prompts are held out. Add prompts with "
            "its rarer values."
        )
    return fitted, side(np.flatnonzero(held), _FEWEST_HELD, 2, "to hold out") if holdout else None


def _groups(prompts: Sequence[Prompt], group_by: str | None) -> Indices:
    """The user's; or prompts with the same words, and counterfactuals with their prompts.

    Either link is dropped if it would put over a tenth of the prompts in one group.
    """
    keys: list[list[Hashable]] = [[bare(prompt.text)] for prompt in prompts]
    if group_by is not None:
        return _linked([[*own, level] for own, level in zip(keys, levels_of(prompts, group_by), strict=True)])
    known = {bare(prompt.text) for prompt in prompts}
    for links in (
        [tuple(sorted(words(prompt.text))) for prompt in prompts],
        [other if (other := bare(p.counterfactual or p.text)) in known else bare(p.text) for p in prompts],
    ):
        wider = [[*own, link] for own, link in zip(keys, links, strict=True)]
        keys = wider if np.bincount(_linked(wider)).max() <= max(len(prompts) / 10, 2) else keys
    return _linked(keys)


def _linked(keys: list[list[Hashable]]) -> Indices:
    """Rows that share a key are in one group."""
    firsts: dict[Hashable, int] = {}
    ends = np.array([(row, firsts.setdefault(key, row)) for row, own in enumerate(keys) for key in own]).T
    graph = coo_array((np.ones(ends.shape[1]), (ends[0], ends[1])), shape=(len(keys), len(keys)))
    return connected_components(graph, directed=False)[1].astype(np.intp)
