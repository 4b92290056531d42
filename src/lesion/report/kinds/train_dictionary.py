"""The figures of a `train-dictionary` result."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL


def figures(result: Record) -> dict[str, Figure]:
    history, summary = result.tables["history"], result.summary
    figure, (left, right) = style.panels(3.2, 2)
    left.plot(history["tokens_seen"], history["fvu"], color=CONTROL, label="training batches")
    title = "Unexplained variance"
    if "boost" in result.provenance["inputs"]:
        title += " of the first dictionary's error"
    else:
        end = history["tokens_seen"].iloc[-1]
        left.vlines(end, summary["fvu_low"], summary["fvu_high"], color=ACCENT)
        left.plot(end, summary["fvu"], "o", color=ACCENT, label="held-out text")
    left.set(title=title, xlabel="Tokens seen", ylim=(0, None))
    left.xaxis.set_major_formatter(EngFormatter(sep=""))
    left.legend()
    rates = result.tables["features"]["rate"]
    right.hist(np.log10(rates[rates > 0]), 24, color=CONTROL)
    right.set(title="Features that fire on held-out text", xlabel="log₁₀ share of tokens", ylabel="Features")
    return {"training": figure}
