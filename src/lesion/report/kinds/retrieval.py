"""The figures of a `retrieval` result."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, INK, MUTED, WIDTH, head_axes
from lesion.units import parse_head

_LOOKS = {
    "locos": (ACCENT, "o-"),
    "attention": (INK, "s-"),
    "token_matching": ("#0f766e", "^-"),
    "bottom": (MUTED, "v-"),
    "uniform": (MUTED, "v-"),
    "random": (CONTROL, "x--"),
}
_TASKS = {"literal": INK, "recall": "#0f766e", "arithmetic": "#7c3aed"}


def leaders(result: Record) -> pd.DataFrame:
    return result.tables["scores"].head(max(10, len(result.summary["heads"])))


def figures(result: Record) -> dict[str, Figure]:
    drawers = {"layers": _maps, "ablation": _ablation, "specificity": _specificity, "cache": _cache}
    drawn = {name: draw(result) for name, draw in drawers.items() if name in result.tables}
    return drawn | ({"questions": _ablation(result, "questions")} if "questions" in result.tables else {})


def _maps(result: Record) -> Figure:
    scores, layers, model = result.tables["scores"], result.tables["layers"], result.provenance["model"]
    figure = Figure(figsize=(WIDTH, float(np.clip(1.6 + 0.13 * model["n_layers"], 3, 7))))
    *panels, profile = figure.subplots(1, 3, sharey=True)
    for axes, column, title in zip(
        panels, ("score", "attention"), ("Writes from the needle", "Attends to it"), strict=True
    ):
        grid = np.zeros((model["n_layers"], model["n_heads"]))
        for head, value in zip(map(parse_head, scores["unit"]), scores[column], strict=True):
            grid[head.layer, head.index] = value
        image = axes.imshow(grid, cmap="RdBu_r", norm=CenteredNorm(), aspect="auto", interpolation="none")
        figure.colorbar(image, ax=axes, location="bottom", aspect=24)
        axes.set_title(title)
        head_axes(axes, len(grid))
    panels[0].set_ylabel("Layer")
    profile.fill_betweenx(
        layers["layer"], layers["low"], layers["high"], color=ACCENT, alpha=0.15, linewidth=0
    )
    profile.plot(layers["score"], layers["layer"], "o-", color=ACCENT, markersize=3, label="score")
    if "patching" in layers:
        profile.fill_betweenx(
            layers["layer"],
            layers["patching_low"],
            layers["patching_high"],
            color=CONTROL,
            alpha=0.15,
            linewidth=0,
        )
        profile.plot(layers["patching"], layers["layer"], "s-", color=CONTROL, markersize=3, label="patching")
    profile.axvline(0, color=MUTED, linewidth=0.8)
    profile.set_title("By layer")
    profile.legend(loc="upper right")
    return figure


def _lines(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    """A line for each ranking, through the intact model's point."""
    intact = table[table["ranking"] == "none"]
    for name, (colour, look) in _LOOKS.items():
        if len(rows := table[table["ranking"] == name]):
            rows, ours = pd.concat([intact, rows]).sort_values(x), name == "locos"
            axes.fill_between(
                rows[x], rows[f"{y}_low"], rows[f"{y}_high"], color=colour, alpha=0.08, linewidth=0
            )
            axes.plot(
                rows[x],
                rows[y],
                look,
                color=colour,
                markersize=4,
                linewidth=1 + ours,
                label=name,
                zorder=2 + ours,
            )
    axes.set_ylim(-0.04, 1.04)
    axes.grid(axis="y")


def _ablation(result: Record, name: str = "ablation") -> Figure:
    figure = Figure(figsize=(WIDTH, 3.2))
    panels = figure.subplots(1, 2)
    for axes, column, title in zip(panels, ("accuracy", "rouge_l"), ("Accuracy", "ROUGE-L"), strict=True):
        _lines(axes, result.tables[name], "k", column)
        axes.set(title=title, xlabel="Heads ablated", xticks=result.tables[name]["k"].unique())
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _specificity(result: Record) -> Figure:
    needles = result.tables["ablation"].query("ranking in ('none', 'locos')")
    figure = Figure(figsize=(WIDTH, 3.0))
    axes = figure.subplots()
    axes.plot(
        needles["k"], needles["accuracy"], "o-", color=ACCENT, markersize=4, linewidth=2, label="the needles"
    )
    for (task, mean), rows in result.tables["specificity"].groupby(["task", "mean"], sort=False):
        own, values = mean == "own", [rows["intact"].iloc[0], *rows["accuracy"]]
        label = f"{task}{', with its own mean' * own}"
        axes.plot(
            [0, *rows["k"]],
            values,
            "o--" if own else "o-",
            color=_TASKS[str(task)],
            markersize=4,
            linewidth=1,
            label=label,
        )
    axes.set(xlabel="Top heads ablated", ylabel="Accuracy", ylim=(-0.04, 1.04))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    figure.legend(loc="outside right center")
    return figure


def _cache(result: Record) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.0))
    axes = figure.subplots()
    _lines(axes, result.tables["cache"], "kept", "accuracy")
    axes.set(xlabel="Share of the haystack's KV cache kept", ylabel="Accuracy", xlim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right center")
    return figure
