"""Pair prompts with others that differ from them in a label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.errors import LesionError, quote
from lesion.methods.probes.places import Position
from lesion.methods.probes.split import Side
from lesion.methods.probes.variables import Variable
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream
from lesion.units import join

_CANDIDATES = 256


def any_other(target: Variable, held: Side) -> Indices:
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


def differing_in(
    factor: str,
    factors: Mapping[str, Indices],
    examples: Sequence[Example],
    held: Side,
    sources: Sequence[Position],
    usable: NDArray[np.bool_],
) -> dict[int, int]:
    """Held-out row → the closest of the [prompts] usable ones that differ in this factor and in no other.

    Its sources stand at the same positions, since a key carries its position. It may have another answer
    only if the factor accounts for that. If any pairs do, only those are given.
    """
    own, rest = factors[factor], _rest(factor, factors)
    layouts = [tuple(tuple(e.positions((source.span,))) for source in sources) for e in examples]
    pools = defaultdict(list)
    for row in stream(held.seed, f"donors {factor}").permutation(np.flatnonzero(usable)).tolist():
        pools[rest[row], layouts[row]].append(row)
    # With the other factors fixed, either of the factor and the answer settles the other.
    triples = set(zip(rest, own.tolist(), (example.answers for example in examples), strict=True))
    settled = len(triples) in (len({t[:2] for t in triples}), len({t[::2] for t in triples}))

    def fair(row: int, other: int) -> bool:
        a, b = examples[row], examples[other]
        if settled or a.answers == b.answers:
            return True
        changed = {place for place, (x, y) in enumerate(zip_longest(a.context, b.context)) if x != y}
        return any(changed <= set(span) for span in layouts[row])

    pairs = {}
    for row in held.rows[usable[held.rows]].tolist():
        pool = np.array(pools[rest[row], layouts[row]])
        if others := [
            other for other in pool[own[pool] != own[row]][:_CANDIDATES].tolist() if fair(row, other)
        ]:
            pairs[row] = min(others, key=lambda other: _distance(examples[row], examples[other]))
    return {a: b for a, b in pairs.items() if examples[a].answers != examples[b].answers} or pairs


def check_factors(factors: Mapping[str, Indices], held: Side) -> None:
    for name, own in factors.items():
        rest, values = _rest(name, factors), defaultdict(set)
        for key, level in zip(rest, own.tolist(), strict=True):
            values[key].add(level)
        if not any(len(values[rest[row]]) > 1 for row in held.rows):
            same = [quote(other) for other in factors if other != name]
            raise LesionError(
                f"There are no valid donors for {quote(name)}: no prompt differs from a held-out one in it"
                + (f" and has the same {join(same)}. Name fewer --factors." if same else ".")
            )


def _rest(factor: str, factors: Mapping[str, Indices]) -> list[bytes]:
    """[prompts] equal where the other factors are."""
    keys = np.array([0 * factors[factor], *(own for name, own in factors.items() if name != factor)])
    return [key.tobytes() for key in keys.T]


def _distance(example: Example, other: Example) -> tuple[bool, int]:
    changed = sum(a != b for a, b in zip_longest(example.context, other.context))
    return example.answers == other.answers, changed


def with_donor(example: Example, donor: Example) -> Example:
    """Each token lines up with the donor's at the same position."""
    alignment = tuple(min(place, len(donor.context) - 1) for place in range(len(example.context)))
    return replace(example, donor=donor.context, alignment=alignment)
