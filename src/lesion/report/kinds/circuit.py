"""The figures of a `circuit` result, and the files that it gives other tools."""

import json
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lesion.data.circuits.edges import EdgeGraph
from lesion.data.circuits.graphs import as_graph
from lesion.report import style
from lesion.report.diagram import BOX, MOST_EDGES, WIDTH, Diagram
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, INK, MUTED

__all__ = ["BOX", "MOST_EDGES", "WIDTH"]
_BACKUP_EDGES = 40


def _graph(result: Record) -> EdgeGraph:
    model = result.provenance["model"]
    return EdgeGraph(model["n_layers"], model["n_heads"], result.summary["parallel"])


def diagram(result: Record, size: int) -> Diagram:
    """Of the top `size` edges, with the largest backups of the units among them."""
    graph, arrays = _graph(result), result.arrays
    circuit = graph.circuit(graph.ranked(np.abs(arrays["scores"]))[:size])
    backups, names = np.zeros_like(circuit), frozenset[str]()
    if (table := result.tables.get("backups")) is not None:
        members = [str(graph.unit(writer)) for writer in np.flatnonzero(circuit.any(1)) if writer]
        near = ~table["primary"].str.split("+").map(set(members).isdisjoint).astype(bool) | table[
            "backup"
        ].isin(members)
        rows = table[near].drop_duplicates("edge").head(_BACKUP_EDGES)
        for writer, reader in (edge.split("->") for edge in rows["edge"]):
            backups[graph.writers.index(writer), graph.readers.index(reader)] = True
        names = frozenset(rows["backup"])
    return Diagram(
        graph, circuit, backups, np.abs(arrays["attribution"]) > arrays["margin"], arrays["scores"], names
    )


def stops(result: Record) -> list[dict[str, Any]]:
    """The rows of the curve that the report can show, each with its diagram."""
    rows = result.tables["curve"].query("ranking == 'absolute'")
    shown = rows[rows["n_edges"].between(1, MOST_EDGES) | (rows["size"] == result.summary["size"])]
    return [
        {str(key): value for key, value in row.items()} | {"diagram": diagram(result, row["size"])}
        for row in shown.to_dict("records")
    ]


def attention(result: Record, node: int) -> list[tuple[int, int, float]]:
    """A head's visible weights on the first prompt, as (query, key, weight)."""
    head = _graph(result).unit(node)
    weights = result.arrays["attention"][head.layer, head.index]
    return [(int(query), int(key), float(weights[query, key])) for query, key in np.argwhere(weights >= 0.04)]


def files(result: Record) -> dict[str, str]:
    chosen = diagram(result, result.summary["size"])
    graph = as_graph(chosen.graph, chosen.scores, chosen.circuit, result.summary["width"])
    return {"circuit.json": json.dumps(graph) + "\n", "circuit.svg": str(chosen.svg()) + "\n"}


def figures(result: Record) -> dict[str, Figure]:
    curve, summary = result.tables["curve"].query("size > 0"), result.summary
    ours, signed = (curve[curve["ranking"] == name] for name in ("absolute", "signed"))
    random = curve[curve["ranking"] == "random"].groupby("size", as_index=False).mean(numeric_only=True)
    figure, (left, right) = style.panels(3.2, 2)
    for axes, name in ((left, "faithfulness"), (right, "kl")):
        rows = ours if name == "faithfulness" else ours[ours["kl"] > 1e-4]
        style.band(axes, rows, "size", name, INK, 0.12)
        style.line(axes, rows["size"], rows[name], "o-", INK, "the top edges")
        rows = random if name == "faithfulness" else random[random["kl"] > 1e-4]
        style.line(axes, rows["size"], rows[name], "x--", CONTROL, "random edges")
        axes.axvline(summary["size"], color=ACCENT, linewidth=1.2, label="chosen")
        axes.set(xscale="log", xlabel="Edges")
        axes.xaxis.set_major_formatter("{x:,.0f}")
    style.line(left, ours["size"], ours["matched"], ".-", MUTED, "prompt by prompt")
    style.line(
        left,
        signed["size"],
        signed["faithfulness"].where(signed["faithfulness"] < 2),
        ":",
        MUTED,
        "only those that help",
    )
    left.axhline(1, **style.GUIDE)
    left.set(title="Faithfulness")
    left.yaxis.set_major_formatter("{x:.0%}")
    right.set(title="KL from the model, in nats")
    if (ours["kl"] > 1e-4).any():
        right.set(yscale="log")
        style.log_ticks(right, "{x:.3g}")
    style.side_legend(figure, left)
    return {"curve": figure}
