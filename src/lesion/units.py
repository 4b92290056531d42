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
_ENDS = {"first": slice(1), "last": slice(-1, None)}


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
    EXPERTS = auto()
    """Their routing weights."""
    NEURONS = auto()
    MLP_OUT = auto()
    RESID_POST = auto()

    @property
    def word(self) -> str:
        return self.name.lower()


SITES = (Kind.RESID_PRE, Kind.ATTN_OUT, Kind.RESID_MID, Kind.MLP_OUT, Kind.RESID_POST)
TRANSITION = (Kind.RESID_PRE, Kind.ATTN_OUT, Kind.RESID_POST)
"""A layer as one step of a dynamical system: its state, its control, and the next state."""
OWN_KINDS = tuple(kind for kind in Kind if kind is not Kind.FEATURES)
"""Those that a model has without a dictionary."""


@dataclass(frozen=True)
class UnitKind:
    """What differs between the kinds of unit that can be ranked, removed and put in a circuit."""

    kind: Kind
    """The activation that holds them."""
    plural: str
    """The value of `--units`."""
    noun: str
    name: str
    """How one is printed. A name with no `{index}` makes the whole activation one unit."""
    spellings: tuple[str, ...]
    """Patterns for lower-case text, in which `#` stands for each number of `name`."""
    scalar: bool = False
    """Whether each is one number. Those come in thousands."""
    inside: Kind | None = None
    """Another kind of unit that holds all of these in its layer."""


UNIT_KINDS = (
    UnitKind(
        Kind.HEADS,
        "heads",
        "head",
        "L{layer}H{index}",
        (r"l#\.?h#", "#[.-]#", r"a#\.h#", r"\(\s*#\s*,\s*#\s*\)"),
    ),
    UnitKind(Kind.MLP_OUT, "mlps", "MLP", "L{layer}MLP", (r"l#\.?mlp", "m(?:lp)?#")),
    UnitKind(Kind.NEURONS, "neurons", "neuron", "L{layer}N{index}", (r"l#\.?n#",), True, Kind.MLP_OUT),
    UnitKind(Kind.EXPERTS, "experts", "expert", "L{layer}E{index}", (r"l#\.?e#",), True, Kind.MLP_OUT),
    UnitKind(Kind.FEATURES, "features", "feature", "F{index}", ("f#",), True),
)
UNITS = {row.plural: row.kind for row in UNIT_KINDS}
NOUNS = {row.kind: row.noun for row in UNIT_KINDS}
SCALARS = tuple(row.kind for row in UNIT_KINDS if row.scalar)
WHOLE = tuple(row.kind for row in UNIT_KINDS if "{index}" not in row.name)
"""Units that are a whole activation. They are few, and too large for a first-order estimate."""
HOLDERS = {row.kind: row.inside for row in UNIT_KINDS if row.inside}
_NAMES = {row.kind: row.name for row in UNIT_KINDS}


class HookPoint(NamedTuple):
    """One activation of the model. Points sort in the order that they are computed."""

    layer: int
    kind: Kind


@dataclass(frozen=True)
class Target:
    layer: int
    kind: Kind
    index: int | None = None
    """A query head, a neuron, an expert or a feature. None is all of them."""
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
        if self.kind in _NAMES and (self.index is not None or self.kind in WHOLE):
            name = _NAMES[self.kind].format(layer=self.layer, index=self.index)
        elif self.index is None:
            name = f"{self.layer}.{self.kind.word}"
        else:
            name = f"L{self.layer}{'KV' if self.grouped else 'H'}{self.index}.{self.kind.word}"
        if self.keys is not None:
            return f"{name}@{spell_place(self.at)}:{spell_place(self.keys)}"
        return name if self.at is None else f"{name}@{spell_place(self.at)}"


HeadLike = str | tuple[int, int]

_NUMBER = "([0-9]{1,7})"
_LIST_ITEM = re.compile(r"\([^()]*\)[^\s,;]*|[^\s,;]+")


def _parse_unit(name: str) -> Target | None:
    """A feature's layer is 0 until `Model.placed` gives it its dictionary's."""
    for row in UNIT_KINDS:
        for spelling in row.spellings:
            if found := re.fullmatch(spelling.replace("#", _NUMBER), name):
                numbers = dict(zip(re.findall(r"{(\w+)}", row.name), map(int, found.groups()), strict=True))
                return Target(numbers.get("layer", 0), row.kind, numbers.get("index"))
    return None


def parse_head(value: object) -> Target:
    """Read `L9H9`, `9.9`, `a9.h9`, `9-9` or `(9, 9)`."""
    match value:
        case str():
            if (unit := _parse_unit(value.strip().lower())) and unit.kind is Kind.HEADS:
                return unit
        case (Integral() as layer, Integral() as index):
            return Target(int(layer), Kind.HEADS, int(index))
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


def apart_from(taken: Iterable[Target], units: Iterable[Target]) -> list[Target]:
    """Those `units` that are not `taken` at any position, and neither hold a taken one nor lie in one."""
    wholes = {replace(unit, at=None) for unit in taken}
    nested = [*HOLDERS.items(), *((outer, inner) for inner, outer in HOLDERS.items())]
    barred = {HookPoint(unit.layer, other) for unit in wholes for kind, other in nested if kind is unit.kind}
    return [unit for unit in units if unit not in wholes and unit.point not in barred]


def spell_place(place: Place) -> str:
    return "all" if place is None else "+".join(map(str, place))


def split_span(part: str) -> tuple[str, slice]:
    """`subject.last` → the span's name, and which of its tokens are meant."""
    name, _, end = part.rpartition(".")
    return (name, _ENDS[end]) if name and end in _ENDS else (part, slice(None))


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
        elif SPAN_NAME.fullmatch(name := split_span(word)[0]) and name not in ("all", "each"):
            place.append(word)
        else:
            raise LesionError(
                f"{quote(value)} is not a position. Write a token's number (0 is the first, -1 the last) "
                "or a span's name, perhaps with .first or .last, and join several with +."
            )
    return tuple(dict.fromkeys(place))


_KINDS = {kind.word: kind for kind in OWN_KINDS} | {"z": Kind.HEADS}
# TransformerLens's hook_q and hook_k come before the rotation and ours after it, so they are no aliases.
# Nor is hook_pattern: editing a route changes its keys and values, not its weights.
LENS_HOOKS = {f"hook_{kind.word}": kind for kind in SITES} | {
    "attn.hook_z": Kind.HEADS,
    "attn.hook_v": Kind.V,
    "mlp.hook_post": Kind.NEURONS,
}


def _parse_name(name: str) -> Target | None:
    if name == "embed":
        return Target(0, Kind.RESID_PRE)
    if (found := re.fullmatch(rf"l?{_NUMBER}\.(\w+)", name)) and found[2] in _KINDS:
        return Target(int(found[1]), _KINDS[found[2]])
    if (found := re.fullmatch(rf"blocks\.{_NUMBER}\.(.+)", name)) and found[2] in LENS_HOOKS:
        return Target(int(found[1]), LENS_HOOKS[found[2]])
    if found := re.fullmatch(rf"l{_NUMBER}\.?kv{_NUMBER}\.([kv])", name):
        return Target(int(found[1]), _KINDS[found[3]], int(found[2]), grouped=True)
    if found := re.fullmatch(r"(.+)\.(q_raw|q|k|v|z|route)", name):
        head = _parse_unit(found[1].strip())
        return replace(head, kind=_KINDS[found[2]]) if head and head.kind is Kind.HEADS else None
    return _parse_unit(name)


def parse_target(value: object) -> Target:
    if isinstance(value, tuple | Real):
        return parse_head(value)
    name, placed, places = value.partition("@") if isinstance(value, str) else ("", "", "")
    target = _parse_name(name.strip().lower())
    if target is None or target.kind not in OWN_KINDS:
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


def spelled_units(values: object) -> dict[str, object]:
    """One unit, a list, or a string of them between commas. The keys are the spellings as given."""
    items: Iterable[object]
    if isinstance(values, str):
        items = split_list(values)
    elif isinstance(values, tuple) and len(values) == 2 and all(isinstance(v, Integral) for v in values):
        items = [values]
    else:
        items = values if isinstance(values, Iterable) else [values]
    if not (units := {item if isinstance(item, str) else str(parse_target(item)): item for item in items}):
        raise LesionError("The list of units is empty. Name some, such as L9H6 or 6.resid_pre.")
    return units


def parse_targets(values: object) -> dict[str, Target]:
    return {spelling: parse_target(unit) for spelling, unit in spelled_units(values).items()}


def parse_units(values: object, *, places: bool = False) -> list[Target]:
    """Read whole heads, MLPs, neurons and features: a list, or a string of them between commas.

    Repeats count once. With `places`, each may have @POSITION after it.
    """
    items = split_list(values) if isinstance(values, str) else values
    units = []
    for item in items if isinstance(items, Iterable) else [items]:
        if places and isinstance(item, str) and "@" in item:
            name, _, place = item.partition("@")
            units.append(replace(parse_units([name])[0], at=parse_place(place)))
            continue
        unit = _parse_name(item.strip().lower()) if isinstance(item, str) else parse_head(item)
        if unit is None or unit.kind not in NOUNS or (unit.index is None) != (unit.kind in WHOLE):
            raise LesionError(
                f"{quote(item)} is not a head, an MLP or a neuron. Write one as in L9H6, L3MLP or L3N120, "
                "an expert as in L3E7, or a dictionary's feature as in F1234."
            )
        units.append(unit)
    return list(dict.fromkeys(units))
