"""What the positions of a sweep are in the prompts: which spans hold them, and where the text is swapped."""

from collections.abc import Sequence
from dataclasses import replace

from lesion.data.tokens.examples import Example
from lesion.methods.sweep.grid import Grid
from lesion.units import Kind, Place, spell_place

_STREAM = (Kind.RESID_PRE, Kind.RESID_MID, Kind.RESID_POST)


def _holders(grid: Grid, examples: Sequence[Example]) -> dict[Place, str]:
    """For each numbered position, the smallest span that holds it in every prompt, if one does."""
    names = [name for name, _ in sorted(examples[0].spans, key=lambda span: len(span[1]))]
    found: dict[Place, str] = {}
    for place in dict.fromkeys([*grid.places, *grid.keys]):
        if place and all(isinstance(part, int) for part in place):
            for name in names:
                if all(set(e.positions(place)) <= set(e.positions((name,))) for e in examples):
                    found.setdefault(place, name)
    return found


def spans_at(grid: Grid, examples: Sequence[Example]) -> dict[str, str]:
    return {spell_place(place): name for place, name in _holders(grid, examples).items()}


def labels(grid: Grid, examples: Sequence[Example]) -> list[str]:
    """Each unit's name, with a span in place of a position that is the whole of that span."""
    same: dict[Place, Place] = {
        place: (name,)
        for place, name in _holders(grid, examples).items()
        if all(e.positions(place) == e.positions((name,)) for e in examples)
    }
    return [str(replace(u, at=same.get(u.at, u.at), keys=same.get(u.keys, u.keys))) for u in grid.units]


def swapped(grid: Grid, examples: Sequence[Example]) -> list[str]:
    """The places where, in half the pairs or more, a patch of the stream puts in another token."""
    if grid.points[0].kind not in _STREAM:
        return []
    differing = [
        {
            here
            for here, (token, there) in enumerate(zip(e.context, e.donor_positions(), strict=False))
            if token != (e.donor or ())[there]
        }
        for e in examples
    ]
    return [
        spell_place(place)
        for place in grid.places
        if 2
        * sum(
            not changed.isdisjoint(e.positions(place)) for e, changed in zip(examples, differing, strict=True)
        )
        >= len(examples)
    ]
