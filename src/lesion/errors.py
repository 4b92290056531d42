"""Errors meant for users, limits on their input, and safe ways to show their values."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")


class LesionError(Exception):
    """Bad input, or a model that lesion cannot treat exactly. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Limit:
    """The most that an input may hold."""

    most: int
    what: str
    """What is counted, in the plural."""
    remedy: str = "Use a sample of it."

    def check(self, count: int, source: object) -> None:
        if count > self.most:
            amount = f"{self.most / 2**20:g} MB" if self.what == "bytes" else f"{self.most:,} {self.what}"
            raise LesionError(f"There are more than {amount} in {source}. {self.remedy}")

    def take(self, items: Iterable[_T], source: object) -> list[_T]:
        """All the items. It stops reading past the limit, so an endless iterable is refused too."""
        taken = list(islice(items, self.most + 1))
        self.check(len(taken), source)
        return taken


def quote(value: object, limit: int = 60) -> str:
    """Show a user's value in a message: short, on one line, with control characters escaped."""
    if isinstance(value, str):
        return repr(value if len(value) <= limit else value[: limit - 1] + "…")
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """Spell out the characters that are invisible, or that would control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
