"""The figures of a `probe` result."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, INK, MUTED, SHARES

_MARKS = {
    "used": ("o", 48, INK, "used"),
    "represented_not_used": ("X", 64, CONTROL, "not used"),
    "inconclusive": ("D", 20, MUTED, "inconclusive"),
}


def leaders(result: Record) -> pd.DataFrame:
    """A row for each site that was tested, with both its tests."""
    if "effects" not in result.tables:
        return pd.DataFrame()
    effects = result.tables["effects"]
    swaps = effects[effects["test"] == "swap"].set_index("site")["share"].rename("share_swap")
    rows = effects[effects["test"] == "erase"].join(swaps, on="site")
    return rows.assign(drawn=rows["site"].isin(_drawn(effects)))


def _drawn(effects: pd.DataFrame) -> list[str]:
    """The sites that matter, up to the 48 with the largest effects, and the erasure across layers."""
    largest = effects[effects["matters"]].groupby("site")["effect"].max().nlargest(48).index
    sites = effects["site"].unique().tolist()
    return [site for site in sites if site in largest or site == sites[-1]]


def figures(result: Record) -> dict[str, Figure]:
    drawn = {"maps": _maps(result), "controls": _controls(result)}
    return drawn | style.for_tables(result, effects=_effects, cuts=_cuts, routes=_routes)


def _maps(result: Record) -> Figure:
    sites = result.tables["sites"]
    layers, names = sites["layer"].unique(), sites["position"].unique()
    figure, (decodable, causal) = style.panels(np.clip(2.1 + 0.2 * len(layers), 3, 8), 2, sharey=True)
    rows, columns = np.divmod(np.arange(len(sites)), len(names))
    # A share of next to nothing means nothing.
    effects = result.tables.get("effects")
    idle = set[str]() if effects is None else set(effects["site"][~effects["matters"]])
    shares = sites["share"].mask(sites["site"].isin(idle))
    for axes, values, colours, title in (
        (decodable, sites["score"], "Blues", "Decodable: R² of the probe"),
        (causal, shares, "Oranges", "Causal: share of the site's effect"),
    ):
        grid = values.to_numpy().reshape(len(layers), len(names))
        image = axes.imshow(grid, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="none")
        figure.colorbar(image, ax=axes, location="bottom", aspect=30)
        axes.set(title=title, facecolor=FAINT)
        step = -(-len(names) // 16)
        axes.set_xticks(range(0, len(names), step), [_label(name) for name in names[::step]])
        axes.tick_params(length=0, labelsize=8.5)
        axes.tick_params(axis="x", labelrotation=30 * (sum(map(len, names[::step])) > 44))
        axes.spines[:].set_visible(False)
    step = -(-len(layers) // 16)
    decodable.set_yticks(range(0, len(layers), step), layers[::step])
    decodable.set_ylabel("Layer")

    def mark(axes: Axes, chosen: "pd.Series[bool]", size: int, colour: str, **look: Any) -> None:
        if chosen.any():
            axes.scatter(columns[chosen], rows[chosen], size, colour, **look)

    mark(decodable, sites["represented"], 12, "white", edgecolors=INK, linewidths=0.5, label="represented")
    for verdict, (marker, size, colour, label) in _MARKS.items():
        judged = (sites["verdict"] == verdict) & sites["share"].notna()
        mark(causal, judged, size, colour, marker=marker, edgecolors="white", linewidths=0.7, label=label)
    if sites["represented"].any():
        figure.legend(loc="outside right upper")
    return figure


def _label(position: str) -> str:
    return "last token" if position == "-1" else position.replace("-", "−")


def _controls(result: Record) -> Figure:
    """At the four most decodable positions."""
    sites = result.tables["sites"]
    best = sites.groupby("position", sort=False)["score"].max()
    names = best.index[best.index.isin(best.nlargest(4).index)]
    figure, panels = style.panels(2.9, len(names), sharey=True)
    for axes, name in zip(panels, names, strict=True):
        rows = sites[sites["position"] == name]
        axes.vlines(rows["layer"], rows["low"], rows["high"], color=ACCENT, alpha=0.3, linewidth=4)
        style.line(axes, rows["layer"], rows["score"], "o-", ACCENT, "the model", 3, zorder=3)
        if rows["untrained"].notna().any():
            style.line(axes, rows["layer"], rows["untrained"], "s-", CONTROL, "untrained", 3)
        axes.axhline(rows["tokens"].iloc[0], color=INK, linestyle="--", linewidth=1, label="tokens alone")
        axes.axhline(result.summary["shuffled_best"], color=MUTED, linestyle=":", label="best shuffle")
        axes.set(title=_label(name), xlabel="Layer", ylim=(-0.12, 1.04))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    panels[0].set_ylabel("Cross-validated R²")
    style.side_legend(figure, panels[0])
    return figure


def _effects(result: Record) -> Figure:
    effects = result.tables["effects"]
    kept = effects[effects["site"].isin(names := _drawn(effects))]
    figure, panels = style.panels(max(1.1 + 0.24 * len(names), 1.7), 2, sharey=True, sharex=True)
    for axes, test, title in ((panels[0], "swap", "Swapped with a donor's"), (panels[1], "erase", "Erased")):
        _shares(axes, kept[kept["test"] == test].set_index("site").reindex(names), result.summary["margin"])
        axes.set(title=title, xlabel="Share of the whole site's effect")
    style.name_rows(panels[0], names)
    widest = kept.filter(["share_high", "apart"]).max().max()
    panels[0].set_xlim(0, np.clip(1.05 * widest, 2.5 * result.summary["margin"], 2.5))
    style.side_legend(figure, panels[1])
    return figure


def _shares(axes: Axes, rows: pd.DataFrame, margin: float) -> None:
    places = np.arange(len(rows))
    axes.axvspan(0, margin, color=FAINT, label="margin")
    axes.hlines(places, rows["share_low"], rows["share_high"], colors=ACCENT, linewidth=1.7)
    axes.scatter(rows["share"], places, 26, ACCENT, zorder=3, label="the target")
    axes.scatter(rows["random"], places, 22, CONTROL, marker="x", linewidths=1, zorder=3, label="random")
    axes.scatter(rows["chance"], places, 34, INK, marker="|", linewidths=1, zorder=3, label="chance")
    if "apart" in rows and rows["apart"].notna().any():
        axes.scatter(rows["apart"], places, 56, "none", edgecolors=INK, zorder=4, label="ties held fixed")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(axis="y", length=0)


def _cuts(result: Record) -> Figure:
    """For the ten sources whose cut costs most."""
    table = result.tables["cuts"]
    shown = table.groupby("source")["accuracy"].min().nsmallest(10).index
    figure, panels = style.panels(3.0, 2, sharey=True)
    for axes, end in zip(panels, ("first", "last"), strict=True):
        cuts = table[(table["end"] == end) & table["source"].isin(shown)]
        for source, rows in cuts.groupby("source", sort=False):
            (line,) = axes.plot(rows["n_layers"], rows["accuracy"], "o-", markersize=3, label=f" {source}")
            style.band(axes, rows, "n_layers", "accuracy", line.get_color(), 0.1)
        axes.set(title=f"Cut in the {end} layers", xlabel="Layers cut", ylim=SHARES)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y")
    panels[0].set_ylabel("Accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    style.side_legend(figure, panels[0], title="Source")
    return figure


def _routes(result: Record) -> Figure:
    """Positions from left to right and layers upwards. An arrow for each route, at its last layer."""
    found, depth = result.summary["routes"], result.provenance["model"]["n_layers"]
    names, table = found["positions"], result.tables["routes"]
    figure, (axes,) = style.panels(min(2.4 + 0.25 * depth, 7))
    axes.vlines(range(len(names)), -0.5, depth - 0.5, colors=FAINT, linewidth=5)
    for route in table[table["threshold"] == found["threshold"]].to_dict("records"):
        source, destination = names.index(route["source"]), names.index(route["destination"])
        first, last = route["first_layer"], route["last_layer"]
        colour = ACCENT if destination == len(names) - 1 else INK
        bend = f"arc3,rad={-0.25 / (destination - source) ** 0.8:.3f}"
        arrow = FancyArrowPatch((source, last), (destination, last), connectionstyle=bend, arrowstyle="-|>")
        arrow.set(mutation_scale=11, linewidth=0.7 + 3 * route["drop"], color=colour, alpha=0.85, zorder=3)
        axes.add_patch(arrow)
        axes.plot([source] * (last - first + 1), range(first, last + 1), "o-", color=colour, markersize=4)
    axes.set_xticks(range(len(names)), names, rotation=30 * (sum(map(len, names)) > 80))
    axes.set(xlim=(-0.4, len(names) - 0.6), ylim=(-0.5, depth - 0.2), ylabel="Layer")
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True))
    axes.tick_params(length=0, color=MUTED)
    axes.spines[:].set_visible(False)
    return figure
