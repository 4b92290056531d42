"""The figures of a `probe` result."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lesion.report.kinds import routes
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, INK, MUTED, WIDTH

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
    drawers = {"effects": _effects, "cuts": routes.cuts, "routes": routes.diagram}
    return drawn | {name: draw(result) for name, draw in drawers.items() if name in result.tables}


def _maps(result: Record) -> Figure:
    sites = result.tables["sites"]
    layers, names = sites["layer"].unique(), sites["position"].unique()
    figure = Figure(figsize=(WIDTH, float(np.clip(2.1 + 0.2 * len(layers), 3, 8))))
    decodable, causal = figure.subplots(1, 2, sharey=True)
    rows, columns = np.divmod(np.arange(len(sites)), len(names))
    # A share of next to nothing means nothing.
    effects = result.tables.get("effects")
    idle = set[str]() if effects is None else set(effects["site"][~effects["matters"]])
    for axes, values, colours, title in (
        (decodable, sites["score"], "Blues", "Decodable: R² of the probe"),
        (
            causal,
            sites["share"].mask(sites["site"].isin(idle)),
            "Oranges",
            "Causal: share of the site's effect",
        ),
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
    if (own := sites["represented"].to_numpy()).any():
        decodable.scatter(
            columns[own], rows[own], 12, "white", edgecolors=INK, linewidths=0.5, label="represented"
        )
    for verdict, (marker, size, colour, label) in _MARKS.items():
        own = ((sites["verdict"] == verdict) & sites["share"].notna()).to_numpy()
        if not own.any():
            continue
        causal.scatter(
            columns[own],
            rows[own],
            size,
            colour,
            marker=marker,
            edgecolors="white",
            linewidths=0.7,
            label=label,
        )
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
    figure = Figure(figsize=(WIDTH, 2.9))
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        rows = sites[sites["position"] == name]
        axes.vlines(rows["layer"], rows["low"], rows["high"], color=ACCENT, alpha=0.3, linewidth=4)
        axes.plot(rows["layer"], rows["score"], "o-", color=ACCENT, markersize=3, label="the model", zorder=3)
        if rows["untrained"].notna().any():
            axes.plot(rows["layer"], rows["untrained"], "s-", color=CONTROL, markersize=3, label="untrained")
        axes.axhline(rows["tokens"].iloc[0], color=INK, linestyle="--", linewidth=1, label="tokens alone")
        axes.axhline(result.summary["shuffled_best"], color=MUTED, linestyle=":", label="best shuffle")
        axes.set(title=_label(name), xlabel="Layer", ylim=(-0.12, 1.04))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    panels[0].set_ylabel("Cross-validated R²")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _effects(result: Record) -> Figure:
    effects = result.tables["effects"]
    kept = effects[effects["site"].isin(names := _drawn(effects))]
    figure = Figure(figsize=(WIDTH, max(1.1 + 0.24 * len(names), 1.7)))
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    for axes, test, title in zip(
        panels, ("swap", "erase"), ("Swapped with a donor's", "Erased"), strict=True
    ):
        _shares(axes, kept[kept["test"] == test].set_index("site").reindex(names), result.summary["margin"])
        axes.set(title=title, xlabel="Share of the whole site's effect")
    panels[0].set_yticks(range(len(names)), names)
    widest = kept.filter(["share_high", "apart"]).max().max()
    panels[0].set_xlim(0, float(np.clip(1.05 * widest, 2.5 * result.summary["margin"], 2.5)))
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center")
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
