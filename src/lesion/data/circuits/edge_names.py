"""Edges as EAP-IG, MIB and auto-circuit write them: `a9.h9->a10.h7<q>`, or `A9.9->A10.7.Q`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lesion.errors import LesionError, quote
from lesion.units import Kind, Target

_NUMBER = "([0-9]{1,7})"
_HEAD, _MLP = rf"a{_NUMBER}\.h?{_NUMBER}", rf"m(?:lp ?)?{_NUMBER}"
_WRITER, _READER = (
    f"input|resid start|{_HEAD}|{_MLP}",
    rf"logits|resid end|{_HEAD}(?:<[qkv]>|\.[qkv])?|{_MLP}",
)
_EDGE = re.compile(f"(?:{_WRITER}) ?-> ?(?:{_READER})", re.IGNORECASE | re.ASCII)
_BETWEEN = r"""\s,;"'\[\]"""
_ITEM = re.compile(rf"(?:{_EDGE.pattern})(?![^{_BETWEEN}])|[^{_BETWEEN}]+", re.IGNORECASE)


class NamedEdge(NamedTuple):
    name: str
    writer: Target | None
    """None is the input."""
    reader: Target | None
    """None is the logits."""

    @classmethod
    def parse(cls, name: object) -> "NamedEdge":
        if not (found := _EDGE.fullmatch(str(name).strip())):
            raise LesionError(
                f"{quote(name)} is no edge. Write each as in input->m0, m0->a4.h1<q> or a4.h1->logits, "
                "with no scores or units among them."
            )
        return cls(found[0], _unit(*found.groups()[:3]), _unit(*found.groups()[3:]))

    @property
    def ends(self) -> list[Target]:
        return [unit for unit in (self.writer, self.reader) if unit is not None]

    def obstacle(self, n_layers: int, n_heads: int, *, parallel: bool) -> str | None:
        """Why a model of this shape has no such edge."""
        for unit in self.ends:
            if unit.layer >= n_layers or (unit.index or 0) >= n_heads:
                return f"it has {n_layers} layers of {n_heads} heads"
        depths = [2 * unit.layer + (unit.kind is Kind.MLP_OUT and not parallel) for unit in self.ends]
        if len(depths) == 2 and depths[0] >= depths[1]:
            return f"{self.writer} does not come before {self.reader}"
        return None


def _unit(layer: str | None, head: str | None, mlp: str | None) -> Target | None:
    if layer and head:
        return Target(int(layer), Kind.HEADS, int(head))
    return Target(int(mlp), Kind.MLP_OUT) if mlp else None


def is_edge(item: object) -> bool:
    return isinstance(item, str) and bool(_EDGE.fullmatch(item.strip()))


def items(text: str) -> Iterator[str]:
    """Those between commas, spaces or lines, less comments and bullets. An edge's own spaces stay in it."""
    return (found[0] for found in _ITEM.finditer(re.sub(r"(?m)#.*|^[ \t]*[-*•] ", "", text)))
