"""The look that all figures share."""

import base64
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

INK, MUTED, FAINT = "#1f2933", "#66717e", "#e4e7eb"
ACCENT, CONTROL = "#c2410c", "#2563a8"
WIDTH = 9.4
TIMES = FuncFormatter(lambda value, _: f"{value:.3g}×")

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


@contextmanager
def styled() -> Iterator[None]:
    """Our settings in place of the user's, and theirs back afterwards."""
    with matplotlib.style.context(["default", _SETTINGS]):
        yield


def number(value: float | None, form: str = ".2f") -> str:
    if value is None or math.isnan(value):
        return "–"
    # What rounds to zero has no sign.
    text = re.sub(r"^[+-](?=[0.]+%?$)", "", format(value, form))
    return text.replace("-", "−").replace("inf", "∞")


def dots(axes: Axes, rows: pd.DataFrame, name: str, colours: Sequence[str], form: str | None = None) -> None:
    """A dot for each row from the top, with its interval if it has one, and its value if `form` is given."""
    places = np.arange(len(rows))
    if f"{name}_low" in rows:
        axes.hlines(places, rows[f"{name}_low"], rows[f"{name}_high"], colors=colours, linewidth=1.7)
    axes.scatter(rows[name], places, 30, colours, zorder=3)
    for place, value in enumerate(rows[name]) if form else ():
        text = number(value, form or "")
        axes.annotate(text, (value, place), (0, 5), textcoords="offset points", ha="center", fontsize=8.5)
    axes.set_ylim(len(rows) - 0.5, -0.8)
    axes.grid(axis="y")
    axes.tick_params(axis="y", length=0)


def head_axes(axes: Axes, n_layers: int) -> None:
    """Dress a map whose cells are layers by heads."""
    axes.set(xlabel="Head", ylim=(n_layers - 0.5, -0.5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)


def data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with styled():
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
