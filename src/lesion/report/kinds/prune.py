"""The figures of a `prune` result."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, GREEN, INK, MUTED, VIOLET

_LOOKS = {
    "sequential": (ACCENT, "o-"),
    "one-shot": (INK, "s-"),
    "taylor": (GREEN, "^-"),
    "wanda": (VIOLET, "v-"),
    "magnitude": (MUTED, "D-"),
    "random": (CONTROL, "x--"),
}
_TITLES = {"refit": "With a least-squares refit", "mean": "With the mean", "none": "With no compensation"}


def leaders(result: Record) -> pd.DataFrame:
    """The rows at the sparsity that was asked for."""
    return result.tables["curve"].query("n_removed == n_removed.max()")


def figures(result: Record) -> dict[str, Figure]:
    return {"curves": _curves(result), "removed": _removed(result)}


def _curves(result: Record) -> Figure:
    curve, dense = result.tables["curve"], result.summary["perplexity_dense"]
    # The chosen heads with no compensation are one point, far above the rest. The table has it.
    names = [name for name, rows in curve.groupby("compensation", sort=False) if len(rows) > 1]
    figure, panels = style.panels(3.8, len(names))
    for axes, name in zip(panels, names, strict=True):
        for method, rows in curve[curve["compensation"] == name].groupby("method", sort=False):
            (colour, look), shares = _LOOKS[str(method)], [0, *rows["sparsity"]]
            middle, low, high = (dense * np.array([1, *rows[f"ratio{end}"]]) for end in ("", "_low", "_high"))
            ours = method == "sequential"
            if ours or len(rows) > 1:
                axes.fill_between(shares, low, high, color=colour, alpha=0.1, linewidth=0)
            else:
                shares, middle, look = shares[1:], middle[1:], look[0]
                axes.vlines(shares, low[1:], high[1:], color=colour, linewidth=1)
            style.line(axes, shares, middle, look, colour, str(method), linewidth=1 + ours, zorder=2 + ours)
        axes.set(title=_TITLES[str(name)], xlabel="Heads removed", yscale="log")
        style.log_ticks(axes, "{x:.5g}", linear_below=4)
        axes.xaxis.set_major_formatter("{x:.0%}")
    panels[0].set_ylabel("Held-out perplexity (log scale)")
    style.side_legend(figure, panels[0])
    return figure


def _removed(result: Record) -> Figure:
    grid = style.head_grid(result, result.tables["removed"], "step")
    figure, (axes,) = style.panels(np.clip(1 + 0.2 * len(grid), 2.4, 6))
    mesh = style.head_map(axes, grid, 0.6, cmap="viridis", vmin=0.5, vmax=np.nanmax(grid) + 0.5)
    figure.colorbar(mesh, ax=axes, label="Removed at step", ticks=MaxNLocator(integer=True))
    axes.set(facecolor=FAINT, ylabel="Layer")
    return figure
