"""Named spans: where they are in a prompt, and how they line it up with a counterfactual."""

import re
from dataclasses import replace
from itertools import groupby

from lesion.data.examples import Example, Tokens
from lesion.errors import LesionError, quote
from lesion.targets import RESERVED_NAMES, SPAN_NAME

Pieces = list[tuple[range, range]]
"""Stretches of a prompt, each with the counterfactual's stretch that stands for it."""


def span_name(column: str) -> str | None:
    """From a normalised column name, if it is `span:NAME`."""
    found = re.fullmatch("span:(.*)", column)
    if found and (not SPAN_NAME.fullmatch(found[1]) or found[1] in RESERVED_NAMES):
        raise LesionError(
            f"The column {quote(column)} cannot name a span. Use letters, digits and _, start with a letter, "
            f"and avoid {', '.join(RESERVED_NAMES)}."
        )
    return found[1] if found else None


def locate(text: str, cell: str, where: str) -> tuple[int, int]:
    """The characters that a cell names: a substring, `substring#2` for its second use, or `start:end`."""
    wanted = cell.strip(" ")
    starts = _occurrences(text, wanted)
    if len(starts) > 1:
        raise LesionError(
            f"{where}, {quote(wanted)}, occurs {len(starts)} times in the prompt. Add #1 for the first, "
            f"#2 for the second, or give characters, such as {starts[0]}:{starts[0] + len(wanted)}."
        )
    if starts:
        return starts[0], starts[0] + len(wanted)
    if found := re.fullmatch(r"(?s)(.+?) *#([1-9][0-9]{0,5})", wanted):
        if starts := _occurrences(text, found[1])[int(found[2]) - 1 :]:
            return starts[0], starts[0] + len(found[1])
    elif found := re.fullmatch(r"[\[(]? *([0-9]{1,9}) *[:,-] *([0-9]{1,9}) *[\])]?", wanted):
        start, end = int(found[1]), int(found[2])
        if not start < end <= len(text):
            raise LesionError(
                f"{where}, {quote(wanted)}, is no range of the prompt's {len(text)} characters. "
                "Count from 0, and leave the end out."
            )
        # A space at the end would pull in the next word's token.
        return start, start + (len(text[start:end].rstrip(" ")) or end - start)
    raise LesionError(f"{where}, {quote(wanted)}, is not in the prompt, {quote(text)}.")


def _occurrences(text: str, wanted: str) -> list[int]:
    """As a whole word if it ever is one, so that `Ann` is not found again in `Anna`."""
    escaped = re.escape(wanted)
    whole = [found.start() for found in re.finditer(rf"(?<!\w)(?={escaped}(?!\w))", text)]
    return whole or [found.start() for found in re.finditer(f"(?={escaped})", text)]


def aligned(example: Example) -> Example | None:
    """The example with its alignment. None if its lengths differ and its spans do not say how."""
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
    if pieces := _pair(example, donor):
        return replace(example, alignment=_alignment(pieces))
    return example if level else None


def swapped(example: Example) -> Example:
    """The counterfactual as the prompt, and the prompt as its donor. The pair must be aligned."""
    assert example.donor is not None
    other = replace(example, context=example.donor, donor=example.context, denoising=True)
    if example.alignment is None:
        return other
    back = _alignment([(b, a) for a, b in _pair(example, example.donor) or ()])
    spans = []
    for name, own in example.spans:
        there = {example.alignment[p] for p in own} | {q for q, p in enumerate(back) if p in own}
        spans.append((name, tuple(sorted(there))))
    return replace(other, alignment=back, spans=tuple(spans))


def _pair(example: Example, donor: Tokens) -> Pieces | None:
    """Cut the donor as the spans cut the prompt. None unless one way to do so keeps the most unchanged.

    Text outside the spans must be unchanged, and each stretch inside one takes at least a token.
    """
    context = example.context
    names = [frozenset(name for name, own in example.spans if p in own) for p in range(len(context))]
    # Donor tokens used so far → the most tokens kept unchanged, and the cut if only one achieves that.
    best: dict[int, tuple[int, Pieces | None]] = {0: (0, [])}
    for inside, run in groupby(range(len(context)), names.__getitem__):
        positions = list(run)
        own, text = range(positions[0], positions[-1] + 1), tuple(context[p] for p in positions)
        reached: dict[int, tuple[int, Pieces | None]] = {}
        for start, (kept, pieces) in best.items():
            same = start + len(own) if donor[start : start + len(own)] == text else None
            for end in range(start + 1, len(donor) + 1) if inside else filter(None, [same]):
                score = kept + len(own) * (end == same)
                if score > reached.get(end, (-1,))[0]:
                    reached[end] = score, None if pieces is None else [*pieces, (own, range(start, end))]
                elif score == reached[end][0]:
                    reached[end] = score, None
        best = reached
    return best.get(len(donor), (0, None))[1]


def _alignment(pieces: Pieces) -> tuple[int, ...]:
    """Last token to last token. A longer stretch repeats the other's first token."""
    return tuple(other[max(len(other) - len(own) + i, 0)] for own, other in pieces for i in range(len(own)))
