"""Anything that can be edited or captured, and how users spell it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from numbers import Integral, Real
from typing import NamedTuple

from lesion.errors import LesionError, quote

Place = tuple[int | str, ...] | None
"""Positions in a prompt (negative ones count from its end) and names of spans. None is every token."""

CONTINUATION = "continuation"
"""The span of every token after the prompt."""
RESERVED_NAMES = (CONTINUATION, "all", "each")
SPAN_NAME = re.compile(r"[^\W\d]\w*")


class Kind(IntEnum):
    """What a layer computes, in order."""

    FEATURES = auto()
    """A dictionary's. They come first wherever its site is, so that a pass resumed here reaches them."""
    RESID_PRE = auto()
    Q_RAW = auto()
    """Queries as they leave their projection, before any norm and rotation."""
    Q = auto()
    K = auto()
    V = auto()
    ROUTE = auto()
    HEADS = auto()
    ATTN_OUT = auto()
    RESID_MID = auto()
    NEURONS = auto()
    MLP_OUT = auto()
    RESID_POST = auto()

    @property
    def word(self) -> str:
        return self.name.lower()


SITES = (Kind.RESID_PRE, Kind.ATTN_OUT, Kind.RESID_MID, Kind.MLP_OUT, Kind.RESID_POST)
TRANSITION = (Kind.RESID_PRE, Kind.ATTN_OUT, Kind.RESID_POST)
"""A layer as one step of a dynamical system: its state, its control, and the next state."""
UNITS = {"heads": Kind.HEADS, "mlps": Kind.MLP_OUT, "neurons": Kind.NEURONS, "features": Kind.FEATURES}
NOUNS = {Kind.HEADS: "head", Kind.MLP_OUT: "MLP", Kind.NEURONS: "neuron", Kind.FEATURES: "feature"}
OWN_KINDS = tuple(kind for kind in Kind if kind is not Kind.FEATURES)
"""Those that a model has without a dictionary."""
SCALARS = (Kind.NEURONS, Kind.FEATURES)
"""Units that are one number each, and come in thousands."""


class HookPoint(NamedTuple):
    """One activation of the model. Points sort in the order that they are computed."""

    layer: int
    kind: Kind


@dataclass(frozen=True)
class Target:
    layer: int
    kind: Kind
    index: int | None = None
    """A query head, a neuron or a feature. None is all of them."""
    at: Place = None
    """For a route, its queries."""
    keys: Place = None
    """For a route, its keys."""
    grouped: bool = False
    """Whether `index` counts KV heads, and so reaches every query head of a group."""
    spared: frozenset[tuple[int | None, Place]] = frozenset()
    """For a whole point: the units (None is all) that an edit leaves alone, each at its place."""

    @property
    def point(self) -> HookPoint:
        return HookPoint(self.layer, self.kind)

    def __str__(self) -> str:
        if self.kind is Kind.MLP_OUT:
            name = f"L{self.layer}MLP"
        elif self.index is None:
            name = f"{self.layer}.{self.kind.word}"
        elif self.kind is Kind.NEURONS:
            name = f"L{self.layer}N{self.index}"
        elif self.kind is Kind.FEATURES:
            name = f"F{self.index}"
        else:
            name = f"L{self.layer}{'KV' if self.grouped else 'H'}{self.index}"
            name += "" if self.kind is Kind.HEADS else f".{self.kind.word}"
        if self.keys is not None:
            return f"{name}@{spell_place(self.at)}:{spell_place(self.keys)}"
        return name if self.at is None else f"{name}@{spell_place(self.at)}"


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


def of_head(head: Head) -> Target:
    return Target(head.layer, Kind.HEADS, head.index)


def spell_place(place: Place) -> str:
    return "all" if place is None else "+".join(map(str, place))


def parse_place(value: object) -> Place:
    """Read `-1`, `subject`, `2+subject` or `all`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return (int(value),)
    words = [word.strip().lower() for word in value.split("+")] if isinstance(value, str) else [""]
    if words == ["all"]:
        return None
    place: list[int | str] = []
    for word in words:
        if re.fullmatch(r"-?[0-9]{1,9}", word):
            place.append(int(word))
        elif SPAN_NAME.fullmatch(word) and word not in ("all", "each"):
            place.append(word)
        else:
            raise LesionError(
                f"{quote(value)} is not a position. Write a token's number (0 is the first, -1 the last) "
                "or a span's name, and join several with +."
            )
    return tuple(dict.fromkeys(place))


_KINDS = {kind.word: kind for kind in OWN_KINDS} | {"z": Kind.HEADS}
# TransformerLens's hook_q and hook_k come before the rotation and ours after it, so they are no aliases.
# Nor is hook_pattern: editing a route changes its keys and values, not its weights.
_LENS = {f"hook_{kind.word}": kind for kind in SITES} | {
    "attn.hook_z": Kind.HEADS,
    "attn.hook_v": Kind.V,
    "mlp.hook_post": Kind.NEURONS,
}
_NUMBER = "([0-9]{1,7})"


def _parse_name(name: str) -> Target | None:
    if (found := re.fullmatch(rf"l?{_NUMBER}\.(\w+)", name)) and found[2] in _KINDS:
        return Target(int(found[1]), _KINDS[found[2]])
    if (found := re.fullmatch(rf"blocks\.{_NUMBER}\.(.+)", name)) and found[2] in _LENS:
        return Target(int(found[1]), _LENS[found[2]])
    if found := re.fullmatch(rf"l{_NUMBER}\.?mlp|m(?:lp)?{_NUMBER}", name):
        return Target(int(found[1] or found[2]), Kind.MLP_OUT)
    if found := re.fullmatch(rf"l{_NUMBER}\.?n{_NUMBER}", name):
        return Target(int(found[1]), Kind.NEURONS, int(found[2]))
    if found := re.fullmatch(rf"l{_NUMBER}\.?kv{_NUMBER}\.([kv])", name):
        return Target(int(found[1]), _KINDS[found[3]], int(found[2]), grouped=True)
    found = re.fullmatch(r"(.+)\.(q_raw|q|k|v|z|route)", name)
    try:
        head = parse_head(found[1] if found else name)
    except LesionError:
        return None
    return Target(head.layer, _KINDS[found[2]] if found else Kind.HEADS, head.index)


def parse_target(value: object) -> Target:
    if isinstance(value, Head | tuple | Real):
        return of_head(parse_head(value))
    name, placed, places = value.partition("@") if isinstance(value, str) else ("", "", "")
    target = _parse_name(name.strip().lower())
    if target is None:
        raise LesionError(
            f"{quote(value)} is not a unit. Write one as in L9H6, L9H6.q, L3MLP, L3N120, 6.resid_pre or "
            "5.route, with @POSITION after it if you wish."
        )
    queries, keyed, keys = places.partition(":")
    if keyed and target.kind is not Kind.ROUTE:
        raise LesionError(f"{quote(value)} has @QUERIES:KEYS, which only routes take. Join positions with +.")
    return replace(
        target, at=parse_place(queries) if placed else None, keys=parse_place(keys) if keyed else None
    )


def parse_targets(values: object) -> dict[str, Target]:
    """Read one unit, a list, or a string of them between commas. The keys are the spellings as given."""
    items: Iterable[object]
    if isinstance(values, str):
        items = split_list(values)
    elif isinstance(values, tuple) and len(values) == 2 and all(isinstance(v, Integral) for v in values):
        items = [values]
    else:
        items = values if isinstance(values, Iterable) else [values]
    targets = {
        item if isinstance(item, str) else str(parse_target(item)): parse_target(item) for item in items
    }
    if not targets:
        raise LesionError("The list of units is empty. Name some, such as L9H6 or 6.resid_pre.")
    return targets


def parse_units(values: object, *, places: bool = False) -> list[Target]:
    """Read whole heads, MLPs, neurons and features: a list, or a string of them between commas.

    Repeats count once. A feature's layer is 0 until `Model.placed` gives it its dictionary's. With `places`,
    each may have @POSITION after it.
    """
    items = split_list(values) if isinstance(values, str) else values
    units = []
    for item in items if isinstance(items, Iterable) else [items]:
        if places and isinstance(item, str) and "@" in item:
            name, _, place = item.partition("@")
            units.append(replace(parse_units([name])[0], at=parse_place(place)))
            continue
        if isinstance(item, str) and (found := re.fullmatch(f"f{_NUMBER}", item.strip().lower())):
            units.append(Target(0, Kind.FEATURES, int(found[1])))
            continue
        unit = _parse_name(item.strip().lower()) if isinstance(item, str) else of_head(parse_head(item))
        if unit is None or unit.kind not in NOUNS or (unit.index is None) != (unit.kind is Kind.MLP_OUT):
            raise LesionError(
                f"{quote(item)} is not a head, an MLP or a neuron. Write one as in L9H6, L3MLP or L3N120, "
                "or a dictionary's feature as in F1234."
            )
        units.append(unit)
    return list(dict.fromkeys(units))
