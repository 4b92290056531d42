"""Pair prompts with others that differ from them in a label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lesion.data.examples import Example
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
    usable: NDArray[np.bool_],
) -> dict[int, int]:
    """Held-out row → the closest of the [prompts] usable ones that differ in this factor and in no other.

    If any such pairs have different answers, only those are given.
    """
    keys = np.array([0 * factors[factor], *(own for name, own in factors.items() if name != factor)]).T
    pools = defaultdict(list)
    for row in stream(held.seed, f"donors {factor}").permutation(np.flatnonzero(usable)).tolist():
        pools[keys[row].tobytes()].append(row)
    pairs = {}
    for row in held.rows[usable[held.rows]].tolist():
        pool = np.array(pools[keys[row].tobytes()])
        if others := pool[factors[factor][pool] != factors[factor][row]][:_CANDIDATES].tolist():
            pairs[row] = min(others, key=lambda other: _distance(examples[row], examples[other]))
    return {row: own for row, own in pairs.items() if examples[row].answers != examples[own].answers} or pairs


def check_factors(factors: Mapping[str, Indices], examples: Sequence[Example], held: Side) -> None:
    for name in factors:
        if not differing_in(name, factors, examples, held, np.ones(len(examples), bool)):
            same = [quote(other) for other in factors if other != name]
            raise LesionError(
                f"There are no valid donors for {quote(name)}: no prompt differs from a held-out one in it"
                + (f" and has the same {join(same)}. Name fewer --factors." if same else ".")
            )


def _distance(example: Example, other: Example) -> tuple[bool, int, int]:
    pairs = zip(reversed(example.context), reversed(other.context), strict=False)
    longer = abs(len(example.context) - len(other.context))
    return example.answers == other.answers, longer, sum(a != b for a, b in pairs)


def with_donor(example: Example, donor: Example, positions: Sequence[Position]) -> Example:
    """Each position's tokens line up with the donor's, last to last. The rest count from the end."""
    paired = replace(example, donor=donor.context, alignment=None)
    alignment = paired.donor_positions()[: len(example.context)]
    # Where spans nest, the inner one has the last word.
    for position in sorted(positions, key=lambda own: -len(example.positions((own.span,)))):
        own, theirs = example.positions((position.span,)), donor.positions((position.span,))
        for back, token in enumerate(reversed(own) if theirs else (), 1):
            alignment[token] = theirs[max(len(theirs) - back, 0)]
    return replace(paired, alignment=tuple(alignment))
