"""Line a prompt up with its donor, token by token."""

from dataclasses import replace
from difflib import SequenceMatcher
from itertools import groupby

from lesion.data.tokens.examples import Example, Tokens, shared_start

Pieces = list[tuple[range, range]]
"""Stretches of a prompt, each with the donor's stretch that stands for it."""

Stretch = tuple[str, range]
"""An outermost span's name, or an empty one for the text between spans, and its positions."""


def stretches(example: Example) -> list[Stretch]:
    """The prompt, cut at the ends of its outermost spans."""
    names = [""] * len(example.context)
    for name, positions in sorted(example.spans, key=lambda span: len(span[1])):
        for position in positions:
            names[position] = name
    runs = ((name, list(run)) for name, run in groupby(range(len(names)), names.__getitem__))
    return [(name, range(run[0], run[-1] + 1)) for name, run in runs]


def aligned(example: Example) -> Example | None:
    """The example with its alignment. None if it is unclear which tokens of the donor stand for which."""
    donor = example.donor
    if donor is None:
        return example
    level = len(donor) == len(example.context)
    inside = {p for _, positions in example.spans for p in positions}
    if level and all(
        a == b or p in inside for p, (a, b) in enumerate(zip(example.context, donor, strict=True))
    ):
        return example
    # Even at equal lengths one span may have grown and another shrunk, as when two names swap.
    if pieces := _pieces(example, donor):
        here, there = pieces[0]
        # Only a first token can stand for a first token, whose activations are outliers.
        if (len(here) == 1) == (len(there) == 1):
            return replace(example, alignment=_positions(pieces))
        return None
    return example if level else None


def swapped(example: Example) -> Example:
    """The counterfactual as the prompt, and the prompt as its donor. The pair must be aligned."""
    assert example.donor is not None
    other = replace(example, context=example.donor, donor=example.context, denoising=True)
    if example.alignment is None:
        return other
    back = _positions([(b, a) for a, b in _pieces(example, example.donor) or ()])
    forth = example.alignment

    def moved(here: Tokens) -> Tokens:
        return tuple(sorted({forth[p] for p in here} | {q for q, p in enumerate(back) if p in here}))

    spans, turns = (tuple((name, moved(here)) for name, here in x) for x in (example.spans, example.turns))
    return replace(other, alignment=back, spans=spans, turns=turns)


def borrowing(example: Example, other: Example) -> Example:
    """The example with another prompt as its donor. Each span takes that prompt's span of the same name."""
    paired = replace(example, donor=other.context)
    by_ends = paired.donor_positions()[: len(example.context)]
    ours, theirs = stretches(example), stretches(other)
    alike = [name for name, _ in ours] == [name for name, _ in theirs]
    positions = list(
        _positions([(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True)]) if alike else by_ends
    )
    kept = shared_start(example.context[:-1], other.context[:-1])
    positions[:kept] = range(kept)
    for name, here in sorted(example.spans, key=lambda span: -len(span[1])):
        there = dict(other.spans)[name]
        piece = range(here[0], here[-1] + 1), range(there[0], there[-1] + 1)
        positions[here[0] : here[-1] + 1] = _positions([piece])
    positions = [0, *(max(position, min(len(other.context) - 1, 1)) for position in positions[1:])]
    return paired if positions == by_ends else replace(paired, alignment=tuple(positions))


def _pieces(example: Example, donor: Tokens) -> Pieces | None:
    """Match stretches by all spans, or else by the outermost ones, or else by shared text."""
    context, outer = example.context, stretches(example)
    names = [frozenset(name for name, span in example.spans if p in span) for p in range(len(context))]
    runs = ((inside, list(run)) for inside, run in groupby(range(len(context)), names.__getitem__))
    if pieces := _cut(context, donor, [(bool(inside), range(run[0], run[-1] + 1)) for inside, run in runs]):
        return pieces
    pieces = _cut(context, donor, [(bool(name), part) for name, part in outer])
    if not pieces and len(donor) != len(context):
        pieces = _by_text(context, donor, outer)
    return pieces and [part for piece in pieces for part in _lead_apart(example, *piece)]


def _cut(context: Tokens, donor: Tokens, parts: list[tuple[bool, range]]) -> Pieces | None:
    """Cut the donor as the prompt is cut. None unless one way to do so keeps the most unchanged.

    Only the parts marked True may change, and each of those takes at least a token.
    """
    # Donor tokens used so far → the most tokens kept unchanged, and the cut if only one achieves that.
    best: dict[int, tuple[int, Pieces | None]] = {0: (0, [])}
    for free, part in parts:
        text = context[part.start : part.stop]
        reached: dict[int, tuple[int, Pieces | None]] = {}
        for start, (kept, pieces) in best.items():
            same = start + len(part) if donor[start : start + len(part)] == text else None
            for end in range(start + 1, len(donor) + 1) if free else filter(None, [same]):
                score = kept + len(part) * (end == same)
                if score > reached.get(end, (-1,))[0]:
                    reached[end] = score, None if pieces is None else [*pieces, (part, range(start, end))]
                elif score == reached[end][0]:
                    reached[end] = score, None
        best = reached
    return best.get(len(donor), (0, None))[1]


def _by_text(context: Tokens, donor: Tokens, outer: list[Stretch]) -> Pieces | None:
    """Cut both at the text that they share, if that is half of the shorter and leaves no doubt."""
    shortest = min(len(context), len(donor))
    tail = shared_start(context[::-1], donor[::-1])
    head = min(shared_start(context, donor), shortest - tail)
    a, b = context[head : len(context) - tail], donor[head : len(donor) - tail]
    if not a or not b:  # Added words go with the token after them, or at the end with the one before.
        head, tail = (head, tail - 1) if tail else (head - 1, tail)
        middle, kept = [(range(head, len(context) - tail), range(head, len(donor) - tail))], shortest
    else:
        steps = SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
        middle = [(range(head + i, head + j), range(head + k, head + m)) for _, i, j, k, m in steps]
        kept = head + tail + sum(j - i for kind, i, j, _, _ in steps if kind == "equal")
        uneven = [here for here, there in middle if len(here) != len(there)]
        inside = all(
            any(here and here[0] in part and here[-1] in part for _, part in outer) for here in uneven
        )
        if not inside or not all(there for _, there in middle):
            return None
    ends = range(len(context) - tail, len(context)), range(len(donor) - tail, len(donor))
    pieces = [(range(head), range(head)), *middle, ends]
    return [piece for piece in pieces if piece[0]] if 2 * kept >= shortest else None


def _lead_apart(example: Example, here: range, there: range) -> Pieces:
    """A span that opens a longer one, such as a first name, is counted from the start."""
    leads = [len(span) for _, span in example.spans if span[0] == here.start and len(span) < len(here)]
    if not (lead := min(min(leads, default=0), len(there) - 1)):
        return [(here, there)]
    return [(here[: min(leads)], there[:lead]), (here[min(leads) :], there[lead:])]


def _positions(pieces: Pieces) -> tuple[int, ...]:
    """The donor's position for each of the prompt's, from the ends. A longer stretch repeats the first.

    A prompt's first token has outlying activations, so it goes to the other's first and to no other.
    """
    positions = []
    for here, there in pieces:
        opening = here.start == there.start == 0 and min(len(here), len(there)) > 1
        for i in range(len(here)):
            positions.append(0 if opening and i == 0 else there[max(len(there) - len(here) + i, opening)])
    return tuple(positions)
