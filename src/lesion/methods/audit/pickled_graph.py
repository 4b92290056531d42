"""The graph that EAP-IG and MIB save with `to_pt`. It takes torch, which the other readers do without."""

import io
from pathlib import Path
from typing import Any

from lesion.data.circuits.graphs import GRAPH_LIMIT, from_graph
from lesion.data.circuits.members import UNIT_LIMIT, Circuit
from lesion.data.files import decoding
from lesion.errors import LesionError, Limit

_CELL_LIMIT = Limit(GRAPH_LIMIT.most, "cells in a matrix", UNIT_LIMIT.remedy)
_EDGE_LIMIT = Limit(1_000_000, "edges", UNIT_LIMIT.remedy)


def read_pickled_graph(path: Path) -> Circuit:
    import torch

    data = decoding.read_bytes(path, GRAPH_LIMIT)
    try:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:  # A damaged pickle can raise anything.
        raise LesionError(
            f"{path.name} is damaged, or holds Python objects whose loading could run code. "
            "Save the graph with its to_pt or to_json."
        ) from None
    try:
        return from_graph(_as_json({**saved}, path.name), path.name)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        raise LesionError(f"{path.name} is not a graph as EAP-IG's to_pt saves one.") from None


def _as_json(saved: dict[str, Any], name: str) -> dict[str, Any]:
    """Of the edges outside the circuit, it lists just one for each writer."""
    writers, readers = list(saved["src_nodes"]), list(saved["dst_nodes"])
    kept, dimensions = saved["edges_in_graph"], saved.get("neurons_in_graph")
    for matrix in (kept, kept if dimensions is None else dimensions):
        _CELL_LIMIT.check(matrix.numel(), name)
    if kept.shape != (len(writers), len(readers)):
        raise ValueError
    _EDGE_LIMIT.check(int(kept.count_nonzero()), name)
    edges = {f"{writer}->logits": False for writer in writers}
    edges |= {f"{writers[writer]}->{readers[reader]}": True for writer, reader in kept.nonzero().tolist()}
    marks = saved.get("nodes_in_graph")
    nodes = {
        # Older files keep the marks with the names.
        writer: {"in_graph": saved["src_nodes"][writer] if marks is None else bool(marks[row])}
        | ({} if dimensions is None else {"neurons": [bool(dimensions[row].all())]})
        for row, writer in enumerate(writers)
    }
    return {"cfg": saved["cfg"], "nodes": nodes, "edges": edges}
