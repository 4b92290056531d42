"""A circuit's members, and the ways to write one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

from lesion.data.files.columns import normalise
from lesion.errors import LesionError, quote
from lesion.units import NOUNS, Kind, Target, parse_units, split_list

Roles = dict[Target, str]
"""Each member's role, or an empty string."""

MAX_UNITS = 100_000
_KINDS = {
    **dict.fromkeys(("head", "attn", "attention", "attn_head", "attention_head", "z", "hook_z"), Kind.HEADS),
    **dict.fromkeys(("mlp", "mlp_out", "hook_mlp_out", "mlp_layer", "ffn"), Kind.MLP_OUT),
    **dict.fromkeys(("neuron", "mlp_neuron"), Kind.NEURONS),
    **dict.fromkeys(("feature", "latent", "sae_feature", "sae_latent"), Kind.FEATURES),
}


class Number(str):
    """A file's number with a point, as it was written: the head 9.10 is not 9.1."""


@dataclass(frozen=True)
class Member:
    unit: Target
    role: str = ""
    decimal: str = ""
    """A head's spelling, where a program may have written it as a number."""
    layer: int | None = None
    """A feature's, if it was given."""


@dataclass(frozen=True)
class Circuit:
    members: list[Member]
    name: str
    """For messages."""
    shape: Mapping[str, object] = field(default_factory=dict)
    """What the file says of its model, under TransformerLens's names."""
    n_edges: int = 0
    """Those of a graph, whose nodes are the members."""

    @property
    def roles(self) -> Roles:
        """A unit that is named at several places becomes one member, at all of them."""
        found: dict[Target, Member] = {}
        limited(self.members)
        for member in (replace(own, role=" ".join(own.role.split())) for own in self.members):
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
        return next(
            (own for own in written if ".0" not in own.decimal and 10 * (own.unit.index or 0) < n_heads), None
        )


def kind_of(word: object) -> Kind | None:
    return _KINDS.get(normalise(word).removesuffix("s"))


def whole(value: object) -> int | None:
    """pandas writes whole numbers as 9.0 once a column has held a gap."""
    found = re.fullmatch(r"(-?[0-9]{1,7})(\.0+)?", str(value).strip())
    return int(found[1]) if found else None


def as_member(item: object, role: str = "", kind: Kind | None = None, *, cell: bool = False) -> Member:
    """One unit. `kind` says what bare numbers mean. A table's `cell` may have been saved as a number."""
    if isinstance(item, str) and "->" in item:
        raise LesionError(f"{quote(item)} is an edge, and lesion audits whole units. List its two ends.")
    if kind in (Kind.MLP_OUT, Kind.FEATURES) and (number := whole(item)) is not None and "." not in str(item):
        item = f"L{number}MLP" if kind is Kind.MLP_OUT else f"F{number}"
    (unit,) = parse_units([tuple(item) if isinstance(item, list) else item], places=True)
    decimal = str(item).strip() if cell or isinstance(item, Number) else ""
    decimal = decimal if re.fullmatch(r"[0-9]+\.[0-9]+", decimal) else ""
    if kind not in (None, Kind.HEADS) and not (isinstance(item, str) and re.match(r"\s*[A-Za-z]", item)):
        if kind is Kind.MLP_OUT or decimal:
            raise LesionError(f"{quote(item)} is no clear {NOUNS[kind]}. Write L3MLP, L3N120 or F1234.")
        if kind is Kind.FEATURES:
            return Member(replace(unit, layer=0, kind=kind), role, layer=unit.layer)
        unit = replace(unit, kind=Kind.NEURONS)
    return Member(unit, role, decimal)


def as_members(value: object, role: str = "", kind: Kind | None = None) -> list[Member]:
    """One unit, a list, or a string of them between commas."""
    items = split_list(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return [as_member(item, role, kind) for item in limited(items)]


def limited(items: Iterable[object]) -> list[object]:
    if len(listed := list(islice(items, MAX_UNITS + 1))) > MAX_UNITS:
        raise LesionError(f"A circuit may list {MAX_UNITS:,} units at most, and this one lists more.")
    return listed


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except LesionError as error:
        raise LesionError(f"{place[0].upper()}{place[1:]}: {error}") from None
