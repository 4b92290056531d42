"""Declare an option once: its default, its sentence and its check.

The Python signature, the docstring, the command's flag and the saved settings all come from that declaration.
Nothing here imports torch or pandas, so that `--help` and a mistyped option are answered at once.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

from lesion.errors import LesionError, quote
from lesion.units import split_list

T = TypeVar("T")
REQUIRED = MISSING
"""The default of an option that must be given."""


class BadValueError(Exception):
    """Its text is the remedy. The option adds its own name and the value."""


def _unchanged(value: Any) -> Any:
    return value


@dataclass(eq=False)
class Option(Generic[T]):
    """A field of a `Declared` dataclass. Setting it parses the value. With a default of None, None stays."""

    default: object
    help: str
    """One or two sentences. Name other options by their flags, and the docstring will respell them."""
    metavar: str | None = None
    parse: Callable[[Any], T] = _unchanged
    spell: Callable[[T], object] | None = _unchanged
    """Gives the value as JSON for the saved settings. None leaves it out."""
    typed: Any = str
    """Its type on the command line. `list[str]` may be repeated, and None is for Python alone."""
    python: str = ""
    """A further sentence, about what only Python can pass."""
    flag: str = ""
    """By default `--NAME`, or `--no-NAME` for a switch that starts on."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flag = self.flag or f"--{'no-' * (self.default is True)}{name.replace('_', '-')}"

    def __get__(self, instance: object, owner: type) -> T:
        value: T = self.default if instance is None else vars(instance)[self.name]  # type: ignore[assignment]
        return value

    def __set__(self, instance: object, value: object) -> None:
        try:
            vars(instance)[self.name] = None if value is None and self.default is None else self.parse(value)
        except BadValueError as remedy:
            raise LesionError(f"{self.flag} cannot be {quote(value)}. {remedy}") from None


@dataclass(kw_only=True)
class Declared:
    """A dataclass of `Option`s.

    Making one parses each value, calls `check`, and then evaluates every cached property. Those read the
    files that the options name. So all that can be refused without a model is refused here, once.
    """

    def __post_init__(self) -> None:
        self.check()
        for owner in reversed(type(self).__mro__):
            for name, member in vars(owner).items():
                if isinstance(member, cached_property):
                    getattr(self, name)

    def check(self) -> None:
        """Refuse options that contradict each other, or that would be ignored."""

    @classmethod
    def declared(cls) -> list[Option[Any]]:
        """The positional ones and the task, then the class's own, then those that it inherits."""
        found: dict[str, Option[Any]] = {}
        for owner in cls.__mro__:
            found |= {
                name: x for name, x in vars(owner).items() if isinstance(x, Option) and name not in found
            }
        leading = [field.name for field in fields(cls) if not field.kw_only or field.name == "task"]
        return [found[name] for name in dict.fromkeys([*leading, *found])]

    def settings(self) -> dict[str, Any]:
        """The values as a result records them, in a form that the entry point would take again."""
        values = ((option, getattr(self, option.name)) for option in self.declared())
        return {x.name: None if value is None else x.spell(value) for x, value in values if x.spell}


def refuse_if(wrong: object, message: str) -> None:
    if wrong:
        raise LesionError(message)


def switch(default: bool, help: str, **more: Any) -> Option[bool]:
    """If it starts on, the command's help puts "Do not" before the sentence."""
    return Option(default, help, None, bool, typed=bool, **more)


def count(default: int | None, help: str, *, least: int = 1, most: float = math.inf) -> Option[Any]:
    def parse(value: object) -> int:
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            span = f"{least} or more" if most == math.inf else f"from {least} to {most:,}"
            raise BadValueError(f"Give a whole number, {span}.")
        return int(value)

    return Option(default, help, "N", parse, typed=int)


def number(
    default: float | None, help: str, *, above: float = 0, least: float | None = None, below: float = math.inf
) -> Option[Any]:
    """`least` is a lower limit that may be reached, and takes the place of `above`."""

    def parse(value: object) -> float:
        real = float(value) if isinstance(value, Real) else math.nan
        if not (real > above if least is None else real >= least) or not real < below:
            span = f"above {above}" if least is None else f"of {least} or more"
            span += f" and below {below}" * (below < math.inf) + f", such as {default}" * bool(default)
            raise BadValueError(f"Give a number {span}.")
        return real

    return Option(default, help, "SHARE" if below == 1 else "X", parse, typed=float)


def one_of(choices: Sequence[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise BadValueError(f"Use one of: {', '.join(choices)}.")
        return value

    return parse


def choice(default: str | None, choices: Iterable[str], help: str) -> Option[Any]:
    names = list(choices)
    return Option(default, help, "|".join(names), one_of(names))


def listed(default: object, help: str, metavar: str, parse: Callable[[Any], Any], **more: Any) -> Option[Any]:
    """`parse` gets a string with commas, or whatever Python passed. `items` reads either."""
    return Option(default, help, metavar, parse, typed=list[str], **more)


def path(default: object, help: str, python: str = "", *, typed: type = str) -> Option[Any]:
    """An input, kept as it was given for a cached property to read. Only a file's name is saved."""
    return Option(default, help, "PATH", spell=path_of, typed=typed, python=python)


def path_of(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    # What was read earlier knows its file. A DataFrame's `path` would be a column.
    return getattr(value, "path", None) if is_dataclass(value) else None


def items(value: object) -> list[object]:
    """Those of a string with commas, of an iterable, or a single value."""
    found = split_list(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    if not (found := list[object](found)):
        raise BadValueError("The list is empty. Name some, or leave it out.")
    return found


def read_layers(value: object) -> list[int]:
    layers: set[int] = set()
    for item in items(value):
        found = isinstance(item, str | Integral) and re.fullmatch("([0-9]{1,4})(?:-([0-9]{1,4}))?", str(item))
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise LesionError(f"{quote(item)} is not a layer. Count from 0, as in 3,6,9 or 0-5.")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(layers)


def spell_all(values: Iterable[object]) -> list[str]:
    return [str(value) for value in values]
