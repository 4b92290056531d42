"""The figures of a `spectrum` result."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import NullLocator

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, GREEN, INK, MUTED, WIDTH

_MOST_PANELS = 6
_LOOKS = {
    "matrix": (GREEN, "D-"),
    "largest": (ACCENT, "o-"),
    "bottleneck": (INK, "s-"),
    "mean": (CONTROL, "^-"),
}


def leaders(result: Record) -> pd.DataFrame:
    """The layers that are drawn: in a comparison those that differ most, else some evenly spaced."""
    table, compared = result.tables["layers"], result.summary["comparison"]
    if compared:
        return table[table["layer"].isin(compared["ranking"][:_MOST_PANELS])]
    return table.iloc[np.unique(np.linspace(0, len(table) - 1, _MOST_PANELS).round().astype(int))]


def figures(result: Record) -> dict[str, Figure]:
    drawn = {"spectrum": _spectrum(result)}
    if result.summary["exponent"] is not None:
        drawn["convergence"] = _convergence(result)
    if result.summary["comparison"]:
        drawn["comparison"] = _comparison(result)
    return drawn


def _panels(result: Record, height: float) -> tuple[Figure, dict[int, Axes]]:
    layers = leaders(result)["layer"].tolist()
    columns = 2 if len(layers) == 4 else min(len(layers), 3)
    rows = math.ceil(len(layers) / columns)
    figure = Figure(figsize=(WIDTH, rows * height * (1 if columns == 3 else 1.3)))
    return figure, {layer: figure.add_subplot(rows, columns, place) for place, layer in enumerate(layers, 1)}


def _spectrum(result: Record) -> Figure:
    figure, panels = _panels(result, 3.3)
    for layer, axes in panels.items():
        rows = result.tables["eigenvalues"].query(f"layer == {layer}")
        points, across = rows[["real", "imag"]].to_numpy(), 2 * rows["error"].to_numpy()
        colours = [ACCENT if resolved else MUTED for resolved in rows["resolved"]]
        discs = EllipseCollection(across, across, 0, units="xy", offset_transform=axes.transData)
        discs.set(offsets=points, facecolor=colours, alpha=0.12, linewidth=0)
        axes.add_collection(discs, autolim=False)
        axes.scatter(rows["real"], rows["imag"], 7, colours, linewidths=0, zorder=3)
        axes.update_datalim(np.vstack([points + sign * across[:, None] / 2 for sign in (-1, 1)]))
        if "comparison" in result.tables:
            (place,) = result.tables["comparison"].query(f"layer == {layer}")["other_layer"]
            theirs = result.tables["other_eigenvalues"].query(f"layer == {place}")
            axes.scatter(theirs["real"], theirs["imag"], 12, CONTROL, marker="x", linewidths=0.6, zorder=4)
        axes.add_artist(Circle((0, 0), 1, fill=False, color=INK, linewidth=0.7, linestyle="--"))
        axes.set(title=f"Layer {layer}", xlabel="Real part")
        axes.set_aspect("equal", adjustable="datalim")
    next(iter(panels.values())).set_ylabel("Imaginary part")
    return figure


def _convergence(result: Record) -> Figure:
    figure, panels = _panels(result, 2.9)
    for layer, axes in panels.items():
        rows = result.tables["convergence"].query(f"layer == {layer}")
        tokens = rows["tokens"].to_numpy()
        for name, (colour, look) in _LOOKS.items():
            style.line(axes, tokens, rows[name], look, colour, name, linewidth=1.2)
        for name in ("matrix", "largest", "mean"):
            theory = rows[name].iloc[0] * (tokens / tokens[0]) ** -0.5
            axes.plot(tokens, theory, "--", color=MUTED, linewidth=0.9, label="1/√M" * (name == "mean"))
        axes.set(title=f"Layer {layer}", xlabel="Tokens in each part, M", xscale="log", yscale="log")
        axes.set_xticks(tokens, [f"{count:,.0f}" for count in tokens])
        style.log_ticks(axes, "{x:.2g}")
        axes.xaxis.set_minor_locator(NullLocator())
    first = next(iter(panels.values()))
    first.set_ylabel("Distance between parts")
    figure.legend(*first.get_legend_handles_labels(), loc="outside upper right", ncols=5)
    return figure


def _comparison(result: Record) -> Figure:
    table = result.tables["comparison"]
    figure, (axes,) = style.panels(3)
    axes.axhspan(0, 1, color=FAINT, linewidth=0)
    for shift, name, colour in ((-0.18, "raw", ACCENT), (0.18, "residual", CONTROL)):
        ratios = table[f"distance_{name}"] / table[[f"floor_{name}", f"redrawn_{name}"]].max(axis=1)
        axes.bar(table["layer"] + shift, ratios, 0.36, color=colour, label=f"{name} control")
    axes.set(xlabel="Layer", ylabel="Distance over the floor", ylim=(0, 1.1 * max(table["ratio"].max(), 1.2)))
    axes.set_xticks(table["layer"][:: math.ceil(len(table) / 32)])
    axes.yaxis.set_major_formatter("{x:.3g}×")
    figure.legend(loc="outside upper right", ncols=2)
    return figure
