"""Edges as EAP-IG, MIB and auto-circuit write them: `a9.h9->a10.h7<q>`, or `A9.9->A10.7.Q`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lesion.errors import LesionError, quote
from lesion.units import Kind, Target, parse_place, spell_place

_NUMBER = "([0-9]{1,7})"
_HEAD, _MLP = rf"a{_NUMBER}\.h?{_NUMBER}", rf"m(?:lp ?)?{_NUMBER}"
_WRITER, _READER = (
    f"input|resid start|{_HEAD}|{_MLP}",
    rf"logits|resid end|{_HEAD}(?:<([qkv])>|\.([qkv]))?|{_MLP}",
)
_EDGE = re.compile(rf"(?:{_WRITER}) ?-> ?(?:{_READER})(?:@([\w+.-]+))?", re.IGNORECASE)
_BETWEEN = r"""\s,;"'\[\]"""
_ITEM = re.compile(rf"(?:{_EDGE.pattern})(?![^{_BETWEEN}])|[^{_BETWEEN}]+", re.IGNORECASE)
PORTS = (Kind.Q, Kind.K, Kind.V)
LOGITS = Kind.RESID_POST


@dataclass(frozen=True)
class Edge(Target):
    """The part of a reader's input that comes from one writer.

    The inherited fields name the reader: a head's query, key or value, an MLP, or the `LOGITS`. The logits
    have no layer, so an edge to them takes its writer's.
    """

    writer: Target | None = None
    """None is the input."""
    spelling: str = field(default="", compare=False)
    """How a user wrote it."""

    @classmethod
    def to_logits(cls, writer: Target | None) -> "Edge":
        return cls(writer.layer if writer else 0, LOGITS, writer=writer)

    @property
    def reader(self) -> Target | None:
        """The head or the MLP. None is the logits."""
        if self.kind is LOGITS:
            return None
        return Target(self.layer, Kind.HEADS if self.kind in PORTS else self.kind, self.index)

    @property
    def ends(self) -> list[Target]:
        return [unit for unit in (self.writer, self.reader) if unit is not None]

    def __str__(self) -> str:
        port = f"<{self.kind.word}>" * (self.kind in PORTS)
        name = f"{_node(self.writer, 'input')}->{_node(self.reader, 'logits')}{port}"
        return name if self.at is None else f"{name}@{spell_place(self.at)}"

    def obstacle(self, n_layers: int, n_heads: int, *, parallel: bool) -> str | None:
        """Why a model of this shape has no such edge."""
        for unit in self.ends:
            if unit.layer >= n_layers or (unit.index or 0) >= n_heads:
                return f"it has {n_layers} layers of {n_heads} heads"
        depths = [2 * unit.layer + (unit.kind is Kind.MLP_OUT and not parallel) for unit in self.ends]
        if len(depths) == 2 and depths[0] >= depths[1]:
            return f"{self.writer} does not come before {self.reader}"
        return None


@dataclass(frozen=True)
class OtherEdges(Target):
    """Every edge but the `kept`, and those at every other position."""

    layer: int = 0
    kind: Kind = Kind.RESID_PRE
    kept: frozenset[Edge] = frozenset()


def _node(unit: Target | None, end: str) -> str:
    if unit is None:
        return end
    return f"m{unit.layer}" if unit.index is None else f"a{unit.layer}.h{unit.index}"


def _unit(layer: str | None, head: str | None, mlp: str | None) -> Target | None:
    if layer and head:
        return Target(int(layer), Kind.HEADS, int(head))
    return Target(int(mlp), Kind.MLP_OUT) if mlp else None


def parse_edges(name: object) -> list[Edge]:
    """One edge, or three if it names a head but none of its query, key and value."""
    if not (found := _EDGE.fullmatch(str(name).strip())):
        raise LesionError(
            f"{quote(name)} is no edge. Write each as in input->m0, m0->a4.h1<q> or a4.h1->logits@-1, "
            "with no scores or units among them."
        )
    *start, layer, head, bracketed, dotted, mlp, place = found.groups()
    writer, port = _unit(*start), bracketed or dotted
    reader = _unit(layer, head, mlp) or Edge.to_logits(writer)
    kinds = [Kind[port.upper()]] if port else PORTS if head else [reader.kind]
    at = parse_place(place) if place else None
    return [Edge(reader.layer, kind, reader.index, at, writer=writer, spelling=found[0]) for kind in kinds]


def nodes_of(members: Iterable[Target]) -> list[Target]:
    """The heads and MLPs that these edges touch, in order. Other members stand for themselves."""
    members = list(members)
    if not (members and isinstance(members[0], Edge)):
        return members
    units = {unit for edge in members if isinstance(edge, Edge) for unit in edge.ends}
    return sorted(units, key=lambda unit: (unit.point, unit.index))


def is_edge(item: object) -> bool:
    return isinstance(item, str) and bool(_EDGE.fullmatch(item.strip()))


def items(text: str) -> Iterator[str]:
    """Those between commas, spaces or lines, less comments and bullets. An edge's own spaces stay in it."""
    return (found[0] for found in _ITEM.finditer(re.sub(r"(?m)#.*|^[ \t]*[-*•] ", "", text)))
