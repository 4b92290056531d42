"""The figures of a `backups` result."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from lesion.report.kinds import backup_checks
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, INK, MUTED, TIMES, WIDTH, dots, head_axes
from lesion.units import Kind, parse_head, parse_units


def leaders(result: Record) -> pd.DataFrame:
    """The rows worth drawing: the top of the ranking, down to the last backup."""
    scores = result.tables["scores"]
    return scores[(scores["rank"] <= 16) | scores["backup"]].head(48)


def figures(result: Record) -> dict[str, Figure]:
    of_heads = result.settings.get("units", "heads") == "heads"
    drawn = {"maps": _maps(result) if of_heads else _layers(result), "ranking": _ranking(result)}
    drawn |= backup_checks.figures(result)
    if "screen" in result.tables:
        drawn["screen"] = _screen(result)
    return drawn


def _layers(result: Record) -> Figure:
    """For MLPs, neurons and features. Only the extremes of each layer are drawn."""
    scores, units = result.tables["scores"], result.settings["units"]
    scores = scores.assign(layer=scores["unit"].str.extract(r"L(\d+)", expand=False).fillna("0").astype(int))
    figure = Figure(figsize=(WIDTH, 3.2))
    for axes, name in zip(figure.subplots(1, 2), ("gain", "growth"), strict=True):
        ranks = scores.groupby("layer")[name]
        rows = scores[
            (ranks.rank(method="first") <= 20)
            | (ranks.rank(method="first", ascending=False) <= 40)
            | scores["backup"]
        ]
        spread = 0.5 * (rows["rank"] * 0.618 % 1 - 0.5) * (units != "mlps")
        axes.scatter(
            rows["unit"].str[1:].astype(int) if units == "features" else rows["layer"] + spread,
            rows[name],
            np.where(rows["backup"], 24, 10),
            np.where(rows["backup"], ACCENT, MUTED),
            linewidths=0,
        )
        axes.axhline(1 if name == "gain" else 0, color=MUTED, linewidth=0.8)
        axes.set(title=name.capitalize(), xlabel="Feature")
        if units != "features":
            axes.set(xlabel="Layer", xlim=(-0.6, result.provenance["model"]["n_layers"] - 0.4))
        axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    return figure


def _maps(result: Record) -> Figure:
    scores, model = result.tables["scores"], result.provenance["model"]
    shape = model["n_layers"], model["n_heads"]
    figure = Figure(figsize=(WIDTH, 1.3 + float(np.clip(2.6 * shape[0] / shape[1], 1.6, 4.6))))
    panels = figure.subplots(1, 3, sharey=True)
    top = max(scores[["single", "conditional"]].quantile(0.99).max(), 1e-9)
    energy = LogNorm(top / 300, top, clip=True)
    reach = max(scores["gain"].max(), 2.0)
    meshes = [
        _map(panels[0], result, "single", "Energy in the intact model", "Blues", energy),
        _map(panels[1], result, "conditional", "Energy without the primaries", "Blues", energy),
        _map(panels[2], result, "gain", "Gain", "RdBu_r", LogNorm(1 / reach, reach, clip=True)),
    ]
    panels[0].set_ylabel("Layer")
    figure.colorbar(meshes[0], ax=list(panels[:2]), location="bottom", shrink=0.5, aspect=28, format="%g")
    bar = figure.colorbar(meshes[2], ax=panels[2], location="bottom", aspect=28)
    step = 2.0 ** np.floor(np.log2(reach))
    bar.set_ticks([1 / step, 1, step], labels=[f"1/{step:g}×", "1×", f"{step:g}×"])
    bar.minorticks_off()
    for unit in result.summary["backups"]:
        head = parse_head(unit)
        corner = head.index - 0.5, head.layer - 0.5
        panels[2].add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=INK, linewidth=1.2, clip_on=False))
    return figure


def _map(axes: Axes, result: Record, column: str, title: str, colours: str, norm: Normalize) -> QuadMesh:
    scores, model = result.tables["scores"], result.provenance["model"]
    grid = np.full((model["n_layers"], model["n_heads"]), np.nan)
    for head, value in zip(map(parse_head, scores["unit"]), scores[column], strict=True):
        grid[head.layer, head.index] = max(value, 1e-30)
    edges = [np.arange(size + 1) - 0.5 for size in grid.shape]
    mesh = axes.pcolormesh(
        edges[1], edges[0], grid, cmap=colours, norm=norm, edgecolor="white", linewidth=0.4
    )
    primary = [unit for unit in parse_units(result.summary["primary"]) if unit.kind is Kind.HEADS]
    size = min(36, 5000 / max(grid.shape) ** 2 + 6)
    columns, rows = [head.index or 0 for head in primary], [head.layer for head in primary]
    axes.scatter(columns, rows, size, INK, marker="x", linewidths=1.2)
    axes.set_title(title)
    head_axes(axes, len(grid))
    return mesh


def _ranking(result: Record) -> Figure:
    rows, threshold = leaders(result), result.summary["gain_threshold"]
    figure = Figure(figsize=(WIDTH, 1.1 + 0.215 * len(rows)))
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    places = np.arange(len(rows))
    colours = [ACCENT if backup else MUTED for backup in rows["backup"]]
    for axes, name in ((left, "gain"), (right, "growth")):
        dots(axes, rows, name, colours)
    left.scatter(rows["gain_bound"], places, 30, colours, marker="|", linewidths=1)
    left.axvline(threshold, color=INK, linestyle=(0, (4, 3)), linewidth=0.9)
    left.set(xscale="log", xlabel="Gain (log scale)", ylim=(len(rows) - 0.4, -0.8))
    left.annotate(
        f"threshold {threshold:.2f}×",
        (threshold, 1),
        xycoords=("data", "axes fraction"),
        ha="center",
        va="bottom",
        fontsize=8.5,
    )
    low, high = min(left.get_xlim()[0], 1.0), left.get_xlim()[1]
    ticks = (
        [0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12]
        if high / low < 16
        else [10.0**k * m for k in range(-3, 9) for m in (1, 3)]
    )
    if (ordinary := result.summary["outlier_gain"]) > 1:
        left.axvspan(low, min(ordinary, high), color=FAINT, alpha=0.6, linewidth=0, zorder=0)
    left.set_xlim(low, high)
    left.set_xticks([tick for tick in ticks if low <= tick <= high])
    left.xaxis.set_major_formatter(TIMES)
    left.xaxis.set_minor_locator(NullLocator())
    left.set_yticks(places, rows["unit"])
    right.axvline(0, color=MUTED, linewidth=0.8)
    right.set_xlabel("Growth in energy")
    return figure


def _screen(result: Record) -> Figure:
    table = result.tables["screen"]
    figure = Figure(figsize=(WIDTH, 3.1))
    panels = figure.subplots(1, 2)
    tiny = result.summary["energy_floor"] / 100
    single, conditional = (table[[f"{n}_estimate", n]].to_numpy() + tiny for n in ("single", "conditional"))
    for axes, pairs, title in (
        (panels[0], conditional, "Energy without the primaries"),
        (panels[1], conditional / single, "Ratio of the two energies"),
    ):
        span = pairs.min() / 1.4, pairs.max() * 1.4
        axes.plot(span, span, color=MUTED, linewidth=0.8)
        for random, label, colour in ((False, "leader", INK), (True, "random spot check", CONTROL)):
            chosen = pairs[table["spot_check"].to_numpy() == random]
            axes.scatter(
                chosen[:, 0], chosen[:, 1], 18, colour, marker="s" if random else "o", label=label, zorder=3
            )
        axes.set(title=title, xlabel="Estimate", ylabel="Exact", xlim=span, ylim=span)
        base = 2 if span[1] / span[0] < 100 else 10
        axes.set_xscale("log", base=base)
        axes.set_yscale("log", base=base)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
            axis.set_minor_locator(NullLocator())
    panels[0].legend(loc="upper left", handletextpad=0.2)
    return figure
