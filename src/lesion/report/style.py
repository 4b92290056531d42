"""The look that all figures share, and the parts that they are built from."""

import base64
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from lesion.report.record import Record
from lesion.units import parse_head

INK, MUTED, FAINT = "#1f2933", "#66717e", "#e4e7eb"
ACCENT, CONTROL, GREEN, VIOLET = "#c2410c", "#2563a8", "#0f766e", "#7c3aed"
WIDTH = 9.4
GUIDE: dict[str, Any] = {"color": MUTED, "linewidth": 0.8}
"""A line to read values against, such as zero or the diagonal."""
SHARES = (-0.04, 1.04)
"""The limits of an axis from 0 to 1."""

_SETTINGS = {
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    # Tokens are drawn as labels, and a dollar sign in one must not start a formula.
    "text.parse_math": False,
    "svg.hashsalt": "lesion",
}


def styled() -> AbstractContextManager[None]:
    """Our settings in place of the user's, and theirs back afterwards."""
    return matplotlib.style.context(["default", _SETTINGS])


def data_url(figure: Figure) -> str:
    """Call it while `styled`. It fixes the figure's layout."""
    # A figure that still has a layout engine is drawn twice by `savefig`, so lay it out first and drop that.
    FigureCanvasSVG(figure)
    ConstrainedLayoutEngine().execute(figure)
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def number(value: float | None, form: str = ".2f") -> str:
    if value is None or math.isnan(value):
        return "–"
    # What rounds to zero has no sign.
    text = re.sub(r"^[+-](?=[0.]+%?$)", "", format(value, form))
    return text.replace("-", "−").replace("inf", "∞")


def capital(text: str) -> str:
    """Unlike `str.capitalize`, it leaves `MLP` and `KL` as they are."""
    return text[0].upper() + text[1:]


def for_tables(result: Record, **drawers: Callable[[Record], Figure]) -> dict[str, Figure]:
    """Each drawer is named as a table, and is called if the result has that table."""
    return {name: draw(result) for name, draw in drawers.items() if name in result.tables}


def panels(height: float, count: int = 1, **layout: Any) -> tuple[Figure, list[Axes]]:
    """A figure as wide as the page, with its panels in a row."""
    figure = Figure(figsize=(WIDTH, height))
    return figure, list(figure.subplots(1, count, squeeze=False, **layout)[0])


def side_legend(figure: Figure, axes: Axes, title: str | None = None) -> None:
    """One panel's legend, for all of them."""
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", title=title)


def note_above(axes: Axes, text: str, point: tuple[float, float], size: float = 8.5) -> None:
    axes.annotate(text, point, (0, 5), textcoords="offset points", ha="center", fontsize=size)


def dots(axes: Axes, rows: pd.DataFrame, name: str, colours: Sequence[str], form: str | None = None) -> None:
    """A dot for each row from the top, with its interval if it has one, and its value if `form` is given."""
    places = np.arange(len(rows))
    if f"{name}_low" in rows:
        axes.hlines(places, rows[f"{name}_low"], rows[f"{name}_high"], colors=colours, linewidth=1.7)
    axes.scatter(rows[name], places, 30, colours, zorder=3)
    for place, value in enumerate(rows[name]) if form else ():
        note_above(axes, number(value, form or ""), (value, place))
    axes.set_ylim(len(rows) - 0.5, -0.8)
    rule_rows(axes)


def rule_rows(axes: Axes) -> None:
    axes.grid(axis="y")
    axes.tick_params(axis="y", length=0)


def name_rows(axes: Axes, labels: Iterable[str], **font: Any) -> None:
    labels = list(labels)
    axes.set_yticks(range(len(labels)), labels, **font)


def line(axes: Axes, x: Any, y: Any, look: str, colour: str, label: str, size: int = 4, **more: Any) -> None:
    """`look` is a marker and a style of line, such as `o-`."""
    axes.plot(x, y, look, color=colour, markersize=size, label=label, **more)


def band(axes: Axes, rows: pd.DataFrame, x: str, y: str, colour: Any, alpha: float) -> None:
    """The interval of the column `y`."""
    axes.fill_between(rows[x], rows[f"{y}_low"], rows[f"{y}_high"], color=colour, alpha=alpha, linewidth=0)


def log_ticks(axes: Axes, form: str, *, linear_below: float = 0) -> None:
    """For a logarithmic y axis. If its ends differ by less than that factor, the ticks are even."""
    span = np.divide(*axes.get_ylim()[::-1])
    subs = (1, 2, 5) if span < 300 else (1,)
    axes.yaxis.set_major_locator(MaxNLocator(6) if span < linear_below else LogLocator(subs=subs))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(form)
    axes.grid(axis="y")


def verified(axes: Axes, pairs: NDArray[Any], table: pd.DataFrame) -> None:
    """`pairs` is [units, 2]: the estimate and the exact value for each row of a `screen` table."""
    leaders, random = pairs[~table["spot_check"]], pairs[table["spot_check"]]
    axes.scatter(leaders[:, 0], leaders[:, 1], 18, INK, label="leader", zorder=3)
    axes.scatter(random[:, 0], random[:, 1], 18, CONTROL, marker="s", label="random spot check", zorder=3)


def head_grid(result: Record, table: pd.DataFrame, column: str, empty: float = math.nan) -> NDArray[Any]:
    """[layers, heads] from a table with a row for each head."""
    model = result.provenance["model"]
    grid = np.full((model["n_layers"], model["n_heads"]), empty)
    for head, value in zip(map(parse_head, table["unit"]), table[column], strict=True):
        grid[head.layer, head.index] = value
    return grid


def head_map(axes: Axes, grid: NDArray[Any], gap: float, **colours: Any) -> QuadMesh:
    """A cell for each of [layers, heads], with white lines as wide as `gap` between them."""
    rows, columns = (np.arange(size + 1) - 0.5 for size in grid.shape[:2])
    axes.set(xlabel="Head", ylim=(len(grid) - 0.5, -0.5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
    return axes.pcolormesh(columns, rows, grid, edgecolor="white", linewidth=gap, **colours)
