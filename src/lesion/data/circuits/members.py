"""A circuit's members, and the ways to write one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from lesion.data.circuits.edge_names import Edge, nodes_of, parse_edges
from lesion.data.files.columns import normalise
from lesion.errors import LesionError, Limit, quote
from lesion.units import NOUNS, UNIT_KINDS, WHOLE, Kind, Target, parse_units, split_list

Roles = dict[Target, str]
"""Each member's role, or an empty string."""

UNIT_LIMIT = Limit(100_000, "units", "List only the circuit's members.")
EXAMPLES = ", ".join(row.name.format(layer=3, index=5) for row in UNIT_KINDS)
LAYERLESS = tuple(row.kind for row in UNIT_KINDS if "{layer}" not in row.name)
"""Kinds of unit that are named by their number alone."""

_OTHER_TOOLS = {
    Kind.HEADS: "attn attention attn_head attention_head z hook_z",
    Kind.MLP_OUT: "hook_mlp_out mlp_layer ffn",
    Kind.NEURONS: "mlp_neuron",
    Kind.FEATURES: "latent sae_feature sae_latent",
}
_KINDS = {
    normalise(word).removesuffix("s"): row.kind
    for row in UNIT_KINDS
    for word in (row.noun, row.plural, row.kind.word)
} | {word: kind for kind, words in _OTHER_TOOLS.items() for word in words.split()}


class Number(str):
    """A file's number with a point, as it was written: the head 9.10 is not 9.1."""


@dataclass(frozen=True)
class Member:
    unit: Target
    role: str = ""
    decimal: str = ""
    """A head's spelling, where a program may have written it as a number."""
    layer: int | None = None
    """The layer that was given for a feature, whose name has none."""


@dataclass(frozen=True)
class Circuit:
    members: list[Member]
    name: str
    """What messages call it."""
    shape: Mapping[str, object] = field(default_factory=dict)
    """What the file says of its model, under TransformerLens's names."""

    def __post_init__(self) -> None:
        if len({isinstance(member.unit, Edge) for member in self.members}) > 1:
            raise LesionError(f"{self.name} has both units and edges. List only units, or only edges.")

    @property
    def edges(self) -> list[Edge]:
        """The members, if they are edges."""
        return [member.unit for member in self.members if isinstance(member.unit, Edge)]

    def as_nodes(self) -> "Circuit":
        """The heads and MLPs that its edges touch."""
        return replace(self, members=[*map(Member, nodes_of(self.edges))])

    @property
    def roles(self) -> Roles:
        """A unit that is named at several places becomes one member, at all of them."""
        found: dict[Target, Member] = {}
        limited(self.members)
        for written in self.members:
            member = replace(written, role=" ".join(written.role.split()))
            first = found.setdefault(whole := replace(member.unit, at=None), member)
            if first.role and member.role and first.role != member.role:
                raise LesionError(
                    f"{whole} has two roles in {self.name}, {quote(first.role)} and {quote(member.role)}. "
                    "Give it one."
                )
            places = first.unit.at, member.unit.at
            joint = tuple(dict.fromkeys(places[0] + places[1])) if places[0] and places[1] else None
            found[whole] = Member(replace(whole, at=joint), first.role or member.role)
        if not found:
            raise LesionError(
                f"There are no units in {self.name}. Name some, or leave it out to have a circuit proposed."
            )
        return {member.unit: member.role.encode(errors="replace").decode() for member in found.values()}

    def ambiguous(self, n_heads: int) -> Member | None:
        """A head such as 9.1 that may have been 9.10. If one such zero was kept, none was lost."""
        written = [member for member in self.members if member.decimal]
        if any(member.unit.index and member.decimal.endswith("0") for member in written):
            return None
        short = (member for member in written if ".0" not in member.decimal)
        return next((member for member in short if 10 * (member.unit.index or 0) < n_heads), None)


def kind_of(word: object) -> Kind | None:
    """The kind of unit that a word such as `heads` or `MLP` names."""
    return _KINDS.get(normalise(word).removesuffix("s"))


def whole(value: object) -> int | None:
    """The value as an integer, or None. pandas writes 9 as 9.0 once a column has held a gap."""
    found = re.fullmatch(r"(-?[0-9]{1,7})(\.0+)?", str(value).strip())
    return int(found[1]) if found else None


def as_member(item: object, role: str = "", kind: Kind | None = None, *, cell: bool = False) -> Member:
    """One unit. `kind` says what bare numbers mean. A table's `cell` may have been saved as a number."""
    if isinstance(item, str) and "->" in item:
        edge, *others = parse_edges(item)
        if others:
            raise LesionError(f"{quote(item)} names no part of its reader. Add <q>, <k> or <v>.")
        return Member(edge, role)
    if kind in (*WHOLE, *LAYERLESS) and (number := whole(item)) is not None and "." not in str(item):
        item = str(Target(number, kind) if kind in WHOLE else Target(0, kind, number))
    (unit,) = parse_units([tuple(item) if isinstance(item, list) else item], places=True)
    decimal = str(item).strip() if cell or isinstance(item, Number) else ""
    decimal = decimal if re.fullmatch(r"[0-9]+\.[0-9]+", decimal) else ""
    if kind not in (None, Kind.HEADS) and not (isinstance(item, str) and re.match(r"\s*[A-Za-z]", item)):
        # A pair of numbers was read as a head.
        if kind in WHOLE or decimal:
            raise LesionError(f"{quote(item)} is no clear {NOUNS[kind]}. Write names, as in {EXAMPLES}.")
        if kind in LAYERLESS:
            return Member(replace(unit, layer=0, kind=kind), role, layer=unit.layer)
        unit = replace(unit, kind=kind)
    return Member(unit, role, decimal)


def as_members(value: object, role: str = "", kind: Kind | None = None) -> list[Member]:
    """One unit, a list, or a string of them between commas."""
    items = split_list(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return [as_member(item, role, kind) for item in limited(items)]


def limited(items: Iterable[object]) -> list[object]:
    return UNIT_LIMIT.take(items, "the circuit")


@contextmanager
def at(place: str) -> Iterator[None]:
    """Start any error's message with this place."""
    try:
        yield
    except LesionError as error:
        raise LesionError(f"{place[0].upper()}{place[1:]}: {error}") from None
