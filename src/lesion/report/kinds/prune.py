"""The figures of a `prune` result."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, INK, MUTED, WIDTH, head_axes
from lesion.units import parse_head

_LOOKS = {
    "sequential": (ACCENT, "o-"),
    "one-shot": (INK, "s-"),
    "taylor": ("#0f766e", "^-"),
    "wanda": ("#7c3aed", "v-"),
    "magnitude": (MUTED, "D-"),
    "random": (CONTROL, "x--"),
}
_TITLES = {"refit": "With a least-squares refit", "mean": "With the mean", "none": "With no compensation"}


def leaders(result: Record) -> pd.DataFrame:
    """The rows at the sparsity that was asked for."""
    curve = result.tables["curve"]
    return curve.query("n_removed == n_removed.max()")


def figures(result: Record) -> dict[str, Figure]:
    return {"curves": _curves(result), "removed": _removed(result)}


def _curves(result: Record) -> Figure:
    curve, dense = result.tables["curve"], result.summary["perplexity_dense"]
    names = curve["compensation"].unique()
    figure = Figure(figsize=(WIDTH, 3.8))
    panels = figure.subplots(1, len(names), squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        own = curve[curve["compensation"] == name]
        for method, rows in own.groupby("method", sort=False):
            (colour, look), shares = _LOOKS[str(method)], [0, *rows["sparsity"]]
            middle, low, high = (dense * np.array([1, *rows[f"ratio{end}"]]) for end in ("", "_low", "_high"))
            axes.fill_between(shares, low, high, color=colour, alpha=0.1, linewidth=0)
            first = method == "sequential"
            axes.plot(
                shares,
                middle,
                look,
                color=colour,
                markersize=4,
                linewidth=2 if first else 1,
                label=method,
                zorder=2 + first,
            )
        axes.set(title=_TITLES[name], xlabel="Heads removed", yscale="log")
        span = np.divide(*axes.get_ylim()[::-1])
        axes.yaxis.set_major_locator(
            MaxNLocator(6) if span < 4 else LogLocator(subs=(1, 2, 5) if span < 300 else (1,))
        )
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}"))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0%}"))
        axes.grid(axis="y")
    panels[0].set_ylabel("Held-out perplexity (log scale)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _removed(result: Record) -> Figure:
    table, model = result.tables["removed"], result.provenance["model"]
    grid = np.full((model["n_layers"], model["n_heads"]), np.nan)
    for head, step in zip(map(parse_head, table["unit"]), table["step"], strict=True):
        grid[head.layer, head.index] = step
    figure = Figure(figsize=(WIDTH, float(np.clip(1 + 0.2 * len(grid), 2.4, 6))))
    axes = figure.subplots()
    axes.set_facecolor(FAINT)
    edges = [np.arange(size + 1) - 0.5 for size in grid.shape]
    last = table["step"].max()
    mesh = axes.pcolormesh(
        edges[1], edges[0], grid, cmap="viridis", vmin=0.5, vmax=last + 0.5, edgecolor="white", linewidth=0.6
    )
    figure.colorbar(mesh, ax=axes, label="Removed at step", ticks=MaxNLocator(integer=True))
    head_axes(axes, len(grid))
    axes.set_ylabel("Layer")
    return figure
