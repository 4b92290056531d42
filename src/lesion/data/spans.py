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
    """The example with its alignment. None if its lengths differ, and not just inside its spans."""
    if example.donor is None or len(example.donor) == len(example.context):
        return example
    pieces = _pair(example, example.donor)
    return None if pieces is None else replace(example, alignment=_alignment(pieces))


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
    context, inside = example.context, {p for _, positions in example.spans for p in positions}
    runs = [list(run) for _, run in groupby(range(len(context)), inside.__contains__)]
    pieces: Pieces = []
    start = 0
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        own, end = range(run[0], run[-1] + 1), start + len(run)
        if run[0] in inside:
            gap = tuple(context[p] for p in following)
            # The span ends where the text after it is found, and keeps its length if it can.
            ends = [end, *range(start + 1, len(donor))]
            if not following or following[-1] == len(context) - 1:
                ends = [len(donor) - len(gap)]
            end = next((e for e in ends if e > start and donor[e : e + len(gap)] == gap), -1)
            if end < 0:
                return None
            while min(len(own), end - start) > 1 and context[own[0]] == donor[start]:
                pieces.append((own[:1], range(start, start + 1)))
                own, start = own[1:], start + 1
        elif donor[start:end] != context[own.start : own.stop]:
            return None
        pieces.append((own, range(start, end)))
        start = end
    return pieces if start == len(donor) else None


def _alignment(pieces: Pieces) -> tuple[int, ...]:
    """Last token to last token. A longer stretch repeats the other's first token."""
    return tuple(other[max(len(other) - len(own) + i, 0)] for own, other in pieces for i in range(len(own)))
