"""The look that all figures share."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.figure import Figure

INK, MUTED, FAINT = "#1f2933", "#66717e", "#e4e7eb"
ACCENT, CONTROL = "#c2410c", "#2563a8"
WIDTH = 9.4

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


def data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with styled():
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
