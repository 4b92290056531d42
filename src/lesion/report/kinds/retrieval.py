"""The figures of a `retrieval` result."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, GREEN, GUIDE, INK, MUTED, SHARES, VIOLET

_LOOKS = {
    "locos": (ACCENT, "o-"),
    "attention": (INK, "s-"),
    "token_matching": (GREEN, "^-"),
    "both": (VIOLET, "D-"),
    "bottom": (MUTED, "v-"),
    "uniform": (MUTED, "v-"),
    "random": (CONTROL, "x--"),
}
_TASKS = {"literal": INK, "recall": GREEN, "arithmetic": VIOLET}


def leaders(result: Record) -> pd.DataFrame:
    return result.tables["scores"].head(max(10, len(result.summary["heads"])))


def figures(result: Record) -> dict[str, Figure]:
    return style.for_tables(
        result,
        layers=_maps,
        ablation=_ablation,
        specificity=_specificity,
        cache=_cache,
        questions=partial(_ablation, name="questions"),
    )


def _maps(result: Record) -> Figure:
    layers, depth = result.tables["layers"], result.provenance["model"]["n_layers"]
    figure, (*panels, profile) = style.panels(np.clip(1.6 + 0.13 * depth, 3, 7), 3, sharey=True)
    titles = {"score": "Writes from the needle", "attention": "Attends to it"}
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        grid = style.head_grid(result, result.tables["scores"], column, 0.0)
        mesh = style.head_map(axes, grid, 0.4, cmap="RdBu_r", norm=CenteredNorm())
        figure.colorbar(mesh, ax=axes, location="bottom", aspect=24)
        axes.set_title(title)
    panels[0].set_ylabel("Layer")
    for name, prefix, look, colour in (("score", "", "o-", ACCENT), ("patching", "patching_", "s-", CONTROL)):
        if name in layers:
            low, high = layers[f"{prefix}low"], layers[f"{prefix}high"]
            profile.fill_betweenx(layers["layer"], low, high, color=colour, alpha=0.15, linewidth=0)
            style.line(profile, layers[name], layers["layer"], look, colour, name, 3)
    profile.axvline(0, **GUIDE)
    profile.set_title("By layer")
    profile.legend(loc="upper right")
    return figure


def _lines(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    """A line for each ranking, through the intact model's point."""
    intact = table[table["ranking"] == "none"]
    for name, (colour, look) in _LOOKS.items():
        if len(rows := table[table["ranking"] == name]):
            rows, ours = pd.concat([intact, rows]).sort_values(x), name == "locos"
            style.band(axes, rows, x, y, colour, 0.08)
            style.line(axes, rows[x], rows[y], look, colour, name, linewidth=1 + ours, zorder=2 + ours)
    axes.set_ylim(SHARES)
    axes.grid(axis="y")


def _ablation(result: Record, name: str = "ablation") -> Figure:
    figure, panels = style.panels(3.2, 2)
    for axes, column, title in zip(panels, ("accuracy", "rouge_l"), ("Accuracy", "ROUGE-L"), strict=True):
        _lines(axes, result.tables[name], "k", column)
        axes.set(title=title, xlabel="Heads ablated", xticks=result.tables[name]["k"].unique())
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    style.side_legend(figure, panels[0])
    return figure


def _specificity(result: Record) -> Figure:
    needles = result.tables["ablation"].query("ranking in ('none', 'locos')")
    figure, (axes,) = style.panels(3.0)
    style.line(axes, needles["k"], needles["accuracy"], "o-", ACCENT, "the needles", linewidth=2)
    for (task, mean), rows in result.tables["specificity"].groupby(["task", "mean"], sort=False):
        look, label = ("o--", f"{task}, with its own mean") if mean == "own" else ("o-", str(task))
        values = [rows["intact"].iloc[0], *rows["accuracy"]]
        style.line(axes, [0, *rows["k"]], values, look, _TASKS[str(task)], label, linewidth=1)
    axes.set(xlabel="Top heads ablated", ylabel="Accuracy", ylim=SHARES)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    style.side_legend(figure, axes)
    return figure


def _cache(result: Record) -> Figure:
    figure, (axes,) = style.panels(3.0)
    _lines(axes, result.tables["cache"], "kept", "accuracy")
    axes.set(xlabel="Share of the haystack's KV cache kept", ylabel="Accuracy", xlim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    style.side_legend(figure, axes)
    return figure
