"""Named spans, and where they are in a prompt."""

import re

from lesion.errors import LesionError, quote
from lesion.units import RESERVED_NAMES, SPAN_NAME


def span_name(column: str) -> str | None:
    """The NAME of a normalised column `span:NAME`, or None for any other column."""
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
    starts = occurrences(text, wanted)
    if len(starts) > 1:
        raise LesionError(
            f"{where}, {quote(wanted)}, occurs {len(starts)} times in the prompt. Add #1 for the first, "
            f"#2 for the second, or give characters, such as {starts[0]}:{starts[0] + len(wanted)}."
        )
    if starts:
        return starts[0], starts[0] + len(wanted)
    if found := re.fullmatch(r"(?s)(.+?) *#([1-9][0-9]{0,5})", wanted):
        if starts := occurrences(text, found[1])[int(found[2]) - 1 :]:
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


def occurrences(text: str, wanted: str) -> list[int]:
    """Where `wanted` starts. Whole words are preferred, so that `Ann` is not found again in `Anna`."""
    escaped = re.escape(wanted)
    whole = [found.start() for found in re.finditer(rf"(?<!\w)(?={escaped}(?!\w))", text)]
    return whole or [found.start() for found in re.finditer(f"(?={escaped})", text)]
