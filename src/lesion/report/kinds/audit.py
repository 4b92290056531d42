"""The figures of an `audit` result."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from lesion.data.circuits.edge_names import parse_edges
from lesion.data.circuits.edges import EdgeGraph
from lesion.errors import printable
from lesion.report import style
from lesion.report.diagram import Diagram
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, GUIDE, INK, MUTED, WIDTH
from lesion.units import NOUNS, UNIT_KINDS, WHOLE, Kind, Target, parse_units

_PASSING = "#d9f2df"
_PERCENT = FuncFormatter(lambda value, _: f"{value * 100:.3g}%".replace("-", "−"))
_TITLES = {"necessary": "Lost without it", "sufficient": "Left with it alone", "complete": "Taken over"}
_MAPPED = (Kind.HEADS, *WHOLE)
UNMAPPED = [row.plural for row in UNIT_KINDS if row.kind not in _MAPPED]
_MEMBERS, _OUTSIDERS, _VARIANTS = 48, 18, 17


def figures(result: Record) -> dict[str, Figure]:
    tables, drawn = result.tables, dict[str, Figure]()
    checks = tables["checks"].set_index("check")
    if "controls" in tables:
        drawn["knockouts"] = _knockouts(checks, tables["controls"])
    if len(curve := tables.get("proposal", tables.get("repair", pd.DataFrame()))) > 1:
        drawn["curve"] = _curve(checks, curve)
    if "takeover" in tables:
        drawn["takeover"] = _takeover(tables["takeover"], result.summary["missing"])
    if "status" in tables["members"]:
        drawn["members"] = _members(tables["members"], checks["at_least"]["minimal"])
    if "variants" in tables:
        drawn["variants"] = _variants(checks, tables["variants"])
    if not result.summary.get("of_edges") and on_map(result.summary["circuit"]):
        drawn["map"] = _map(result)
    return drawn


def on_map(names: list[str]) -> list[Target]:
    """Those of the units that have a cell."""
    return [unit for unit in parse_units(names, places=True) if unit.kind in _MAPPED]


def diagram(result: Record) -> Diagram:
    """Of a circuit of edges. Each is as thick as its estimated effect, and the missing ones are dashed."""
    summary, model, members = result.summary, result.provenance["model"], result.tables["members"]
    graph = EdgeGraph(model["n_layers"], model["n_heads"], summary["parallel"])
    (circuit, missing, clear), scores = (
        np.zeros((3, *graph.real.shape), dtype=bool),
        np.zeros(graph.real.shape),
    )
    for row in (
        members.reindex(columns=["unit", "estimate", "status"]).fillna({"estimate": 0}).to_dict("records")
    ):
        cell = graph.cell(*parse_edges(row["unit"]))
        circuit[cell], scores[cell], clear[cell] = (
            True,
            row["estimate"],
            row["status"] not in ("idle", "unclear"),
        )
    for name in summary["missing"]:
        missing[graph.cell(*parse_edges(name))] = True
    outside = missing.any(1) & ~circuit.any(1)
    units = frozenset(str(graph.unit(writer)) for writer in np.flatnonzero(outside) if writer)
    return Diagram(graph, circuit, missing, clear, scores, units, ("idle or unclear", "missing"))


def _shares(axes: Axes, check: pd.DataFrame | None = None) -> None:
    """Dress an axis of shares, and shade the range that passes a check."""
    axes.xaxis.set_major_formatter(_PERCENT)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.axvline(0, **GUIDE)
    if check is not None:
        ends = [check["at_least"].item(), check["at_most"].item()]
        near = [end + gap for end in ends if not math.isnan(end) for gap in (-0.08, 0.08)]
        limits = min(*axes.get_xlim(), *near), max(*axes.get_xlim(), *near)
        least, most = (limit if math.isnan(end) else end for end, limit in zip(ends, limits, strict=True))
        axes.axvspan(least, most, color=_PASSING, linewidth=0, zorder=0)
        axes.set_xlim(*limits)


def _knockouts(checks: pd.DataFrame, controls: pd.DataFrame) -> Figure:
    shown = [pair for pair in (("necessary", "lost"), ("sufficient", "kept")) if pair[1] in controls]
    figure, panels = style.panels(1.7, len(shown))
    for axes, (name, column) in zip(panels, shown, strict=True):
        style.dots(axes, checks.loc[[name]], "effect", [ACCENT], ".0%")
        axes.scatter(controls[column], np.ones(len(controls)), 22, CONTROL, alpha=0.55, linewidth=0)
        axes.set(title=_TITLES[name], ylim=(1.6, -0.8))
        style.name_rows(axes, ["The circuit", "Random sets"])
        _shares(axes, checks.loc[[name]])
    return figure


def _curve(checks: pd.DataFrame, table: pd.DataFrame) -> Figure:
    figure, (axes,) = style.panels(2.6)
    later = table["step"].isin(["completed", "trimmed"]) & (table["step"].iloc[0] == "pruned")
    rows = table[~later].sort_values("n_units", kind="stable")
    style.line(axes, rows["n_units"], rows["kept"], "o-", INK, "left with it alone")
    if "matched" in rows:
        style.line(axes, rows["n_units"], rows["matched"], ".--", MUTED, "prompt by prompt")
    if later.any():
        style.line(axes, table["n_units"][later], table["kept"][later], "s", CONTROL, "with backups")
    if "chosen" in table:
        chosen = table[table["chosen"]]
        axes.scatter(chosen["n_units"], chosen["kept"], 130, "none", edgecolors=ACCENT, label="chosen")
    least, most = checks.loc[["sufficient"], ["at_least", "at_most"]].to_numpy()[0]
    if not math.isnan(least):
        axes.axhspan(least, np.fmin(most, max(1.3, least + 0.3)), color=_PASSING, linewidth=0, zorder=0)
    axes.set(xscale="log", xlabel="Members of the circuit")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if table["n_units"].max() < 300 else (1,)))
    if table["n_units"].max() < 2 * table["n_units"].min():
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(_PERCENT)
    axes.minorticks_off()
    style.side_legend(figure, axes)
    return figure


def _takeover(table: pd.DataFrame, missing: list[str]) -> Figure:
    rows = table.head(_OUTSIDERS)
    figure, (left, right) = style.panels(0.9 + 0.22 * len(rows), 2, sharey=True)
    colours = [ACCENT if unit in missing else MUTED for unit in rows["unit"]]
    style.dots(left, rows, "takeover", colours)
    style.name_rows(left, rows["unit"])
    left.set_title("Taken over")
    places = np.arange(len(rows))
    right.hlines(places, rows["harm_intact"], rows["harm_after"], colors=colours, linewidth=1)
    right.scatter(rows["harm_intact"], places, 70, "white", edgecolors=colours, zorder=3)
    right.scatter(rows["harm_after"], places, 30, colours, zorder=3)
    right.set_title("Harm of removing it: intact (hollow),\nand with the part gone")
    style.rule_rows(right)
    for axes in (left, right):
        _shares(axes)
    return figure


def _members(table: pd.DataFrame, least: float) -> Figure:
    rows = table.dropna(subset="effect").sort_values("effect", key=abs, kind="stable").head(_MEMBERS)[::-1]
    figure, (axes,) = style.panels(0.9 + 0.2 * len(rows))
    colours = [{"idle": ACCENT, "unclear": "#b7791f"}.get(status, INK) for status in rows["status"]]
    style.dots(axes, rows, "effect", colours)
    axes.scatter(rows["harm_intact"], np.arange(len(rows)), 70, "white", edgecolors=MUTED, zorder=2.5)
    axes.axvspan(-least, least, color=FAINT, linewidth=0, zorder=0)
    axes.set_xscale("symlog", linthresh=2 * least)
    style.name_rows(axes, rows["unit"], fontsize=8.5)
    reach = axes.get_xlim()
    sizes = [size for size in (0.001, 0.01, 0.03, 0.1, 0.3, 1) if size >= least]
    axes.set_xticks([0, *(-size for size in sizes), *sizes])
    axes.set(xlim=reach, xlabel="Share of the behaviour lost on removing it (log scale)")
    axes.xaxis.set_major_formatter(_PERCENT)
    axes.minorticks_off()
    return figure


def _variants(checks: pd.DataFrame, table: pd.DataFrame) -> Figure:
    names = list(dict.fromkeys(table["check"]))
    sizes = [min(int((table["check"] == name).sum()), _VARIANTS) + 1 for name in names]
    figure = Figure(figsize=(WIDTH, 0.2 * sum(sizes) + 0.7 * len(names)))
    panels = figure.subplots(len(names), 1, squeeze=False, height_ratios=[size + 0.5 for size in sizes])[:, 0]
    for axes, name in zip(panels, names, strict=True):
        variants = table[table["check"] == name].head(_VARIANTS)
        rows = pd.concat([checks.loc[[name]].assign(variant="as audited"), variants])
        style.dots(axes, rows, "effect", [ACCENT, *[INK] * len(variants)])
        axes.scatter(rows["control"], np.arange(len(rows)), 22, CONTROL, marker="x", linewidth=1)
        labels = [printable(label if len(label) <= 44 else f"{label[:43]}…") for label in rows["variant"]]
        style.name_rows(axes, labels, fontsize=8.5)
        axes.set_title(f"{name}: {_TITLES[name].lower()}")
        _shares(axes, checks.loc[[name]])
    return figure


def _map(result: Record) -> Figure:
    """After the heads comes a column for each kind of unit that a layer has just one of."""
    summary, model = result.summary, result.provenance["model"]
    layers, heads = model["n_layers"], model["n_heads"]
    looks = {
        "member": ([name for name in summary["circuit"] if name not in summary["idle"]], INK),
        "idle member": (summary["idle"], "#a8b1bc"),
        "missing": (summary["missing"], ACCENT),
    }
    whole = sorted({unit.kind for unit in on_map(summary["circuit"] + summary["missing"])} - {Kind.HEADS})
    cells, keys = np.full((layers, heads + len(whole), 3), 0.955), []
    for label, (names, colour) in looks.items():
        keys += [Line2D([], [], color=colour, marker="s", linestyle="", label=label)] * bool(names)
        for unit in on_map(names):
            column = heads + whole.index(unit.kind) if unit.index is None else unit.index
            cells[unit.layer, column] = to_rgb(colour)
    figure, (axes,) = style.panels(np.clip(1 + 0.19 * layers, 2.2, 7))
    style.head_map(axes, cells, 0.8)
    if whole:
        ticks = {head: str(head) for head in range(0, heads, math.ceil(heads / 12))}
        ticks |= {column: NOUNS[kind] for column, kind in enumerate(whole, heads)}
        axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_ylabel("Layer")
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
