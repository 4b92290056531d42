"""What the positions of a sweep are in the prompts: which spans hold them, and where the text is swapped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lesion.data.tokens.examples import Example
from lesion.methods.sweep.grid import Grid
from lesion.units import Kind, Place, spell_place

_STREAM = (Kind.RESID_PRE, Kind.RESID_MID, Kind.RESID_POST)


def describe(grid: Grid, examples: Sequence[Example], paired: bool) -> tuple[list[str], dict[str, Any]]:
    """Each unit's name, with a span in place of a position that is all of it; and entries for the summary."""
    holders = _holders(grid, examples)
    same: dict[Place, Place] = {
        place: (name,)
        for place, name in holders.items()
        if all(e.positions(place) == e.positions((name,)) for e in examples)
    }
    labels = [str(replace(u, at=same.get(u.at, u.at), keys=same.get(u.keys, u.keys))) for u in grid.units]
    return labels, {
        "axes": {"at": list(map(spell_place, grid.places)), "keys": list(map(spell_place, grid.keys))},
        "spans": {spell_place(place): name for place, name in holders.items()},
        "swapped": _swapped(grid, examples) if paired and all(p.kind in _STREAM for p in grid.points) else [],
    }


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


def _swapped(grid: Grid, examples: Sequence[Example]) -> list[str]:
    """The places where, in a tenth of the pairs or more, a patch of the stream puts in another token."""
    counts = Counter[Place]()
    for e in examples:
        pairs = enumerate(zip(e.context, e.donor_positions(), strict=False))
        changed = {here for here, (token, there) in pairs if token != (e.donor or ())[there]}
        counts.update(place for place in grid.places if not changed.isdisjoint(e.positions(place)))
    return [spell_place(place) for place in grid.places if 10 * counts[place] >= len(examples)]
