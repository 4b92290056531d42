"""Attention heads, and how users spell them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

from lesion.errors import LesionError, quote

HeadLike = str | tuple[int, int]

_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"L(\d{1,6})\.?H(\d{1,6})",
        r"(\d{1,6})[.-](\d{1,6})",
        r"a(\d{1,6})\.h(\d{1,6})",
        r"\(\s*(\d{1,6})\s*,\s*(\d{1,6})\s*\)",
    )
]
_LIST_ITEM = re.compile(r"\([^()]*\)[^\s,;]*|[^\s,;]+")


@dataclass(frozen=True, order=True)
class Head:
    """One attention head (a query head, under grouped queries). Both numbers count from 0."""

    layer: int
    index: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.index}"


def parse_head(value: object) -> Head:
    """Read `L9H9`, `9.9`, `a9.h9`, `9-9` or `(9, 9)`."""
    match value:
        case Head():
            return value
        case str():
            for spelling in _SPELLINGS:
                if found := spelling.fullmatch(value.strip()):
                    return Head(int(found[1]), int(found[2]))
        case (Integral() as layer, Integral() as index):
            return Head(int(layer), int(index))
        case Integral():
            raise LesionError(f"{value} is not a head. Give a list, such as ['L9H9'] or [(9, 9)].")
        case Real():
            raise LesionError(
                f"The head {value} is a float, and as floats 9.10 and 9.1 are the same. "
                "Write it as text, such as 'L9H10'."
            )
    raise LesionError(f"{quote(value)} is not a head. Write the layer and the head as in L9H6 or 9.6.")


def split_list(text: str) -> list[str]:
    """The items between commas, semicolons or spaces. `(9, 9)` stays whole."""
    return _LIST_ITEM.findall(text)


def join(units: Iterable[object]) -> str:
    """`L9H9, L9H6 and L10H0`."""
    *most, last = [str(unit) for unit in units]
    return f"{', '.join(most)} and {last}" if most else last
