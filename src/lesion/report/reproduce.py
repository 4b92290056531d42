"""The figure of a `reproduce` result."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lesion.report.style import ACCENT, CONTROL, FAINT, MUTED, WIDTH, dots
from lesion.results.result import Result

_REACH = 5


def leaders(result: Result) -> pd.DataFrame:
    """The claims that were measured."""
    return result.tables["claims"].dropna(subset="measured")


def figures(result: Result) -> dict[str, Figure]:
    rows = leaders(result)
    half = (rows["accept_high"] - rows["accept_low"]) / 2
    rows = rows[np.isfinite(half) & (half > 0)]
    if rows.empty:
        return {}
    columns = {"gap": "measured", "gap_low": "low", "gap_high": "high"}
    gaps = pd.DataFrame(
        {new: (rows[old] - rows["accept_low"]) / half[rows.index] - 1 for new, old in columns.items()}
    )
    figure = Figure(figsize=(WIDTH, 0.9 + 0.2 * len(rows)))
    axes = figure.subplots()
    axes.axvspan(-1, 1, color=FAINT, linewidth=0)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    colours = [CONTROL if status == "reproduced" else ACCENT for status in rows["status"]]
    dots(axes, gaps.clip(-_REACH, _REACH), "gap", colours)
    axes.set_yticks(
        range(len(rows)), [text if len(text) < 72 else text[:70] + "…" for text in rows["claim"]], fontsize=8
    )
    axes.set(xlabel="Distance, in tolerances", xlim=(-_REACH - 0.3, _REACH + 0.3))
    return {"claims": figure}
