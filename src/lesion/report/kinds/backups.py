"""The figures of a `backups` result."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from lesion.report import style
from lesion.report.kinds import backup_checks
from lesion.report.record import Record, unit_kind
from lesion.report.style import ACCENT, FAINT, GUIDE, INK, MUTED
from lesion.units import Kind, UnitKind, parse_head, parse_units


def leaders(result: Record) -> pd.DataFrame:
    """The rows worth drawing: the top of the ranking, down to the last backup."""
    scores = result.tables["scores"]
    return scores[(scores["rank"] <= 16) | scores["backup"]].head(48)


def figures(result: Record) -> dict[str, Figure]:
    row = unit_kind(result)
    maps = _layers(result, row) if row and row.kind is not Kind.HEADS else _maps(result)
    drawn = {"maps": maps, "ranking": _ranking(result)} | backup_checks.figures(result)
    return drawn | style.for_tables(result, screen=_screen)


def has_head(names: list[str]) -> bool:
    return any(unit.kind is Kind.HEADS for unit in parse_units(names))


def _layers(result: Record, row: UnitKind) -> Figure:
    """For any units but heads: by layer, or by index if their names have none. Only extremes are drawn."""
    scores = result.tables["scores"]
    pattern = row.name.format(layer=r"(?P<layer>\d+)", index=r"(?P<index>\d+)")
    numbers = scores["unit"].str.extract(pattern).astype(int)
    if by_layer := "layer" in numbers:  # A layer's units are spread out, so that they do not hide each other.
        places = numbers["layer"] + 0.5 * (scores["rank"] * 0.618 % 1 - 0.5) * ("index" in numbers)
    else:
        places, numbers["layer"] = numbers["index"], 0
    figure, panels = style.panels(3.2, 2)
    for axes, name in zip(panels, ("gain", "growth"), strict=True):
        rank = partial(scores[name].groupby(numbers["layer"]).rank, method="first")
        shown = (rank() <= 20) | (rank(ascending=False) <= 40) | scores["backup"]
        backup = scores["backup"][shown]
        sizes, colours = np.where(backup, 24, 10), np.where(backup, ACCENT, MUTED)
        axes.scatter(places[shown], scores[name][shown], sizes, colours, linewidths=0)
        axes.axhline(1 if name == "gain" else 0, **GUIDE)
        axes.set(title=name.capitalize(), xlabel=style.capital(row.noun))
        if by_layer:
            axes.set(xlabel="Layer", xlim=(-0.6, result.provenance["model"]["n_layers"] - 0.4))
        axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    return figure


def _maps(result: Record) -> Figure:
    scores, model = result.tables["scores"], result.provenance["model"]
    height = 1.3 + np.clip(2.6 * model["n_layers"] / model["n_heads"], 1.6, 4.6)
    figure, panels = style.panels(height, 3, sharey=True)
    top = max(scores[["single", "conditional"]].quantile(0.99).max(), 1e-9)
    energy, reach = LogNorm(top / 300, top, clip=True), max(scores["gain"].max(), 2.0)
    single = _map(panels[0], result, "single", "Energy in the intact model", "Blues", energy)
    _map(panels[1], result, "conditional", "Energy without the primaries", "Blues", energy)
    gains = _map(panels[2], result, "gain", "Gain", "RdBu_r", LogNorm(1 / reach, reach, clip=True))
    panels[0].set_ylabel("Layer")
    figure.colorbar(single, ax=panels[:2], location="bottom", shrink=0.5, aspect=28, format="%g")
    bar = figure.colorbar(gains, ax=panels[2], location="bottom", aspect=28)
    step = 2.0 ** np.floor(np.log2(reach))
    bar.set_ticks([1 / step, 1, step], labels=[f"1/{step:g}×", "1×", f"{step:g}×"])
    bar.minorticks_off()
    for head in map(parse_head, result.summary["backups"]):
        corner = (head.index or 0) - 0.5, head.layer - 0.5
        panels[2].add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=INK, linewidth=1.2, clip_on=False))
    return figure


def _map(axes: Axes, result: Record, column: str, title: str, colours: str, norm: Normalize) -> QuadMesh:
    grid = style.head_grid(result, result.tables["scores"], column).clip(min=1e-30)
    mesh = style.head_map(axes, grid, 0.4, cmap=colours, norm=norm)
    primary = [unit for unit in parse_units(result.summary["primary"]) if unit.kind is Kind.HEADS]
    columns, rows = [head.index or 0 for head in primary], [head.layer for head in primary]
    axes.scatter(columns, rows, min(36, 5000 / max(grid.shape) ** 2 + 6), INK, marker="x", linewidths=1.2)
    axes.set_title(title)
    return mesh


def _ranking(result: Record) -> Figure:
    rows, threshold = leaders(result), result.summary["gain_threshold"]
    figure, (left, right) = style.panels(1.1 + 0.215 * len(rows), 2, sharey=True, width_ratios=[3, 2])
    colours = [ACCENT if backup else MUTED for backup in rows["backup"]]
    for axes, name in ((left, "gain"), (right, "growth")):
        style.dots(axes, rows, name, colours)
    left.scatter(rows["gain_bound"], range(len(rows)), 30, colours, marker="|", linewidths=1)
    left.axvline(threshold, color=INK, linestyle=(0, (4, 3)), linewidth=0.9)
    left.set(xscale="log", xlabel="Gain (log scale)", ylim=(len(rows) - 0.4, -0.8))
    label, top = f"threshold {threshold:.2f}×", left.get_xaxis_transform()
    left.annotate(label, (threshold, 1), xycoords=top, ha="center", va="bottom", fontsize=8.5)
    low, high = min(left.get_xlim()[0], 1.0), left.get_xlim()[1]
    wide = [10.0**power * factor for power in range(-3, 9) for factor in (1, 3)]
    ticks = [0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12] if high / low < 16 else wide
    if (ordinary := result.summary["outlier_gain"]) > 1:
        left.axvspan(low, min(ordinary, high), color=FAINT, alpha=0.6, linewidth=0, zorder=0)
    left.set_xlim(low, high)
    left.set_xticks([tick for tick in ticks if low <= tick <= high])
    left.xaxis.set_major_formatter("{x:.3g}×")
    left.xaxis.set_minor_locator(NullLocator())
    style.name_rows(left, rows["unit"])
    right.axvline(0, **GUIDE)
    right.set_xlabel("Growth in energy")
    return figure


def _screen(result: Record) -> Figure:
    table = result.tables["screen"]
    figure, panels = style.panels(3.1, 2)
    tiny = result.summary["energy_floor"] / 100
    single, conditional = (table[[f"{n}_estimate", n]].to_numpy() + tiny for n in ("single", "conditional"))
    for axes, pairs, title in (
        (panels[0], conditional, "Energy without the primaries"),
        (panels[1], conditional / single, "Ratio of the two energies"),
    ):
        span = pairs.min() / 1.4, pairs.max() * 1.4
        axes.plot(span, span, **GUIDE)
        style.verified(axes, pairs, table)
        axes.set(title=title, xlabel="Estimate", ylabel="Exact", xlim=span, ylim=span)
        base = 2 if span[1] / span[0] < 100 else 10
        axes.set_xscale("log", base=base)
        axes.set_yscale("log", base=base)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:.3g}")
            axis.set_minor_locator(NullLocator())
    panels[0].legend(loc="upper left", handletextpad=0.2)
    return figure
