"""The figure of a `reproduce` result."""

import numpy as np
from matplotlib.figure import Figure

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, GUIDE, INK

_COLOURS = {"figure matches": CONTROL, "direction only": INK, "contradicted": ACCENT}
_COLOURS |= {"reproduced": CONTROL, "not reproduced": ACCENT}  # The outcomes of earlier releases.


def figures(result: Record) -> dict[str, Figure]:
    rows = result.tables["claims"].dropna(subset="measured")
    width = rows["accept_high"] - rows["accept_low"]
    rows = rows[np.isfinite(width) & (width > 0)]
    if rows.empty:
        return {}
    if "baseline" in rows:
        origin, unit = rows["baseline"], rows["reported"] - rows["baseline"]
        label, ends = "Share of the reported effect", (-1, 3)
    else:  # Saved with a tolerance for each claim.
        origin, unit = (rows["accept_high"] + rows["accept_low"]) / 2, width[rows.index] / 2
        label, ends = "Distance, in tolerances", (-5, 5)
    scaled = rows[["measured", "low", "high", "accept_low", "accept_high"]].sub(origin, axis=0)
    scaled = scaled.div(unit, axis=0).clip(*ends)
    figure, (axes,) = style.panels(0.9 + 0.2 * len(rows))
    starts = scaled["accept_low"]
    axes.barh(range(len(rows)), scaled["accept_high"] - starts, 1, starts, color=FAINT)
    axes.axvline(0, **GUIDE)
    colours = [_COLOURS.get(status, "#a3acb7") for status in rows["status"]]
    scaled = scaled.rename(columns={"low": "measured_low", "high": "measured_high"})
    style.dots(axes, scaled, "measured", colours)
    style.name_rows(axes, (text if len(text) < 72 else text[:70] + "…" for text in rows["claim"]), fontsize=8)
    axes.set(xlabel=label, xlim=(ends[0] - 0.2, ends[1] + 0.2))
    return {"claims": figure}
