"""The circuit under audit, from a list, a file or an earlier result."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lesion.data.circuits.graphs import from_edges
from lesion.data.circuits.members import Circuit, Roles
from lesion.data.circuits.reading import from_object, read_file
from lesion.errors import LesionError, quote
from lesion.methods.audit.pickled_graph import read_pickled_graph
from lesion.results.result import Result, load_result
from lesion.results.storage import INDEX
from lesion.units import HeadLike, Kind

if TYPE_CHECKING:
    from lesion.engine.model.model import Model

CircuitLike = (
    str
    | os.PathLike[str]
    | Iterable[HeadLike]
    | Mapping[str, str | Iterable[HeadLike]]
    | pd.DataFrame
    | Result
)
_LISTED = {"retrieval": "heads", "sweep": "top"}
"""Kinds of result whose summary lists units, and under which key."""


@dataclass(frozen=True)
class ClaimedCircuit:
    source: Circuit
    path: str | None = None
    earlier: dict[str, Any] | None = None
    """The provenance of the result that picked it from its prompts."""
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def roles(self) -> Roles:
        return self.source.roles

    @property
    def setting(self) -> str | list[str] | None:
        """What repeats it on a command line. Roles can only be given in a file."""
        if self.path or any(member.role for member in self.source.members):
            return self.path
        return [str(unit) for unit in self.source.edges or self.roles]

    def as_nodes(self) -> "ClaimedCircuit":
        return replace(self, source=self.source.as_nodes())

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([(str(u), r) for u, r in self.roles.items()]).encode()).hexdigest()

    def check(self, model: "Model") -> None:
        """Refuse a circuit that was made for another model, or that could mean two things in this one."""
        anatomy, name = model.anatomy, self.source.name
        shape = {
            "n_layers": model.n_layers,
            "n_heads": model.n_heads,
            "n_key_value_heads": anatomy.n_kv_heads,
            "d_model": anatomy.width,
            "parallel_attn_mlp": anatomy.layers[0].parallel,
        }
        for key, actual in shape.items():
            if (given := self.source.shape.get(key)) not in (None, actual):
                raise LesionError(
                    f"{name} is a circuit of another model: its {key} is {quote(given)}, but that of "
                    f"{quote(model.name, 200)} is {actual}."
                )
        for edge in self.source.edges:
            if cause := edge.obstacle(model.n_layers, model.n_heads, parallel=anatomy.layers[0].parallel):
                raise LesionError(
                    f"The edge {quote(edge.spelling)} of {name} is not in {quote(model.name, 200)}: {cause}."
                )
        if head := self.source.ambiguous(model.n_heads):
            raise LesionError(
                f"The number {head.decimal} in {name} may be {head.unit} or {head.unit}0, since spreadsheets "
                f"and Python save {head.decimal}0 as {head.decimal}. Write it as one of those two."
            )
        for member in self.source.members:
            layer = model.placed(member.unit).layer
            if member.unit.kind is Kind.FEATURES and member.layer not in (None, layer):
                raise LesionError(
                    f"{name} has {member.unit} in layer {member.layer}, but the dictionary's is {layer}."
                )

    def cautions(self, model: dict[str, Any]) -> Iterator[str]:
        yield from self.warnings
        if self.earlier and self.earlier["model"]["weights"] != model["weights"]:
            yield f"The circuit was found on other weights, those of {self.earlier['model']['name']}."

    def chosen_on(self, digests: Collection[str]) -> bool:
        return self.earlier is not None and self.earlier["inputs"].get("prompts") in digests


def read_claim(circuit: CircuitLike) -> ClaimedCircuit:
    if isinstance(circuit, Result):
        return _from_result(circuit, None)
    if isinstance(circuit, os.PathLike) or (isinstance(circuit, str) and _is_path(circuit)):
        path, warnings = Path(circuit).expanduser(), list[str]()
        if path.is_dir() or path.name == INDEX:
            return _from_result(load_result(path if path.is_dir() else path.parent), os.fspath(circuit))
        if path.suffix.lower() in (".pt", ".pth", ".pkl"):
            return ClaimedCircuit(read_pickled_graph(path), os.fspath(circuit))
        return ClaimedCircuit(read_file(path, warnings), os.fspath(circuit), warnings=warnings)
    return ClaimedCircuit(from_object(circuit))


def _is_path(text: str) -> bool:
    """A file that happens to be named like a unit does not count."""
    try:
        from_object(text)
    except LesionError:
        return os.path.exists(text) or bool(re.search(r"[/\\]|\.(txt|[ct]sv|jsonl?|py|pt)$", text, re.I))  # noqa: PTH110
    return False


def _from_result(result: Result, path: str | None) -> ClaimedCircuit:
    kind, summary = result.kind, result.summary
    name, earlier = f"that {kind} result", result.provenance if summary.get("proposed", True) else None
    if kind == "circuit":
        return ClaimedCircuit(from_edges(result.tables["edges"]["edge"], name), path, earlier)
    if kind == "audit":
        named: object = result.tables["members"][["unit", "role"]]
    elif kind == "backups":
        named = {role: summary[role] for role in ("primary", "backups")}
    elif kind in _LISTED:
        named = summary[_LISTED[kind]]
    else:
        kinds = ", ".join(["audit", "backups", "circuit", *_LISTED])
        raise LesionError(f"A result of kind {quote(kind)} names no circuit. Give one of: {kinds}.")
    return ClaimedCircuit(from_object(named, name), path, earlier)
