"""Edges in a list, or in the JSON of EAP-IG and MIB."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lesion.data.circuits.edge_names import parse_edges
from lesion.data.circuits.edges import Bools, EdgeGraph
from lesion.data.circuits.members import UNIT_LIMIT, Circuit, Member, as_member, at, limited
from lesion.errors import LesionError, Limit, quote

# Parsing takes up to 25 times a file's size in memory.
GRAPH_LIMIT = Limit(32 * 2**20, "bytes", UNIT_LIMIT.remedy)
# Every circuit holds these, and no audit ablates them.
_ENDS = ("input", "logits")


def as_graph(graph: EdgeGraph, scores: NDArray[np.floating], circuit: Bools, width: int) -> dict[str, Any]:
    """With every edge's score, so that another tool can take any number of them."""
    shape = {"n_layers": graph.n_layers, "n_heads": graph.n_heads, "parallel_attn_mlp": graph.parallel}
    inside = zip([*graph.writers, "logits"], [*map(bool, np.asarray(circuit.any(1))), True], strict=True)
    edges = zip(
        np.argwhere(graph.real).tolist(),
        scores[graph.real].tolist(),
        circuit[graph.real].tolist(),
        strict=True,
    )
    return {
        "cfg": shape | {"d_model": width},
        "nodes": {name: {"in_graph": kept} for name, kept in inside},
        "edges": {graph.name(*edge): {"score": score, "in_graph": kept} for edge, score, kept in edges},
    }


def from_edges(names: Iterable[object], name: str) -> Circuit:
    with at(f"in {name}"):
        return Circuit(
            [Member(edge) for each in dict.fromkeys(map(str, names)) for edge in parse_edges(each)], name
        )


def is_graph(value: Mapping[Any, Any]) -> bool:
    return "edges" in value or ("cfg" in value and "nodes" in value)


def from_graph(graph: Mapping[Any, Any], name: str) -> Circuit:
    shape, nodes, edges = (graph.get(key) or {} for key in ("cfg", "nodes", "edges"))
    if not all(isinstance(part, Mapping) for part in (shape, nodes, edges)):
        raise LesionError(f"{name} is not a graph in EAP-IG's format, whose 'nodes' and 'edges' go by name.")
    limited(nodes)
    inside = {str(node): _is_inside(node, entry, name) for node, entry in nodes.items()}
    joined, chosen = dict[str, bool](), list[object]()
    for edge, entry in edges.items():
        writer, arrow, reader = str(edge).partition("->")
        if not arrow:
            raise LesionError(f"The edge {quote(edge)} of {name} is not written as in a4.h1->m5.")
        chosen += [edge] * (kept := _is_inside(edge, entry, name))
        for node in (writer, reader.partition("<")[0]):
            joined[node] = joined.get(node, False) or kept
    named = from_edges(chosen, name).members
    # With no edge kept, the file is a circuit of nodes alone.
    for node, kept in joined.items() if named else ():
        if node not in _ENDS and inside.setdefault(node, kept) != kept:
            how = "out of the circuit, but not its edges" if kept else "in the circuit, but none of its edges"
            raise LesionError(f"{name} marks {quote(node)} {how}. Call the graph's prune() before saving it.")
    limited(inside)
    with at(f"a node of {name}"):
        members = [as_member(node) for node, kept in inside.items() if kept and node not in _ENDS]
    if not (named or members):
        raise LesionError(f"No node of {name} is marked 'in_graph'. Choose a circuit from its scores first.")
    return Circuit(named or members, name, shape)


def _is_inside(part: object, entry: object, name: str) -> bool:
    mark = entry.get("in_graph") if isinstance(entry, Mapping) else entry
    if mark not in (True, False):
        raise LesionError(f"{quote(part)} in {name} has no 'in_graph' that is true or false.")
    dimensions = entry.get("neurons") if isinstance(entry, Mapping) else None
    if mark and isinstance(dimensions, list) and not all(dimensions):
        raise LesionError(f"{name} keeps some dimensions of {quote(part)}, but lesion audits whole units.")
    return bool(mark)
