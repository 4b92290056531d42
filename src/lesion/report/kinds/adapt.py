"""The figures of an `adapt` result."""

from itertools import cycle

import pandas as pd
from matplotlib.figure import Figure

from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, GREEN, GUIDE, INK, MUTED

_COLOURS = {"fixed": INK, "bias": GREEN, "ridge": ACCENT, "rotation": MUTED, "gae": CONTROL}


def leaders(result: Record) -> pd.DataFrame:
    """The features whose firing rate rose most, and those whose fell most."""
    if (table := result.tables.get("features")) is None:
        return pd.DataFrame()
    table = table.assign(change=table["rate_text"] - table["rate_reference"])
    risen, fallen = table.nlargest(6, "change"), table.nsmallest(6, "change")
    return pd.concat([risen.query("change > 0"), fallen.query("change < 0")])


def figures(result: Record) -> dict[str, Figure]:
    drawn = {"diagnosis": _diagnosis(result)}
    drawn |= {"rates": _rates(result)} if "features" in result.tables else {}
    return drawn | ({"trade_off": _trade_off(result)} if "comparison" in result.tables else {})


def _diagnosis(result: Record) -> Figure:
    table, found = result.tables["diagnosis"], result.summary["diagnosis"]
    figure, panels = style.panels(1.9, 4, sharey=True)
    titles = {"fvu": "Unexplained variance", "delta_ce": "ΔCE, nats", "kl": "KL, nats"}
    titles["gap"] = f"Gap at rank {found['rank']}"
    chance = found["gap_chance"]
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        style.dots(axes, table, name, [ACCENT, CONTROL], ".2f")
        ends = [0, *table[f"{name}_low"], *table[f"{name}_high"], chance * (name == "gap")]
        axes.set(title=title, xlim=(1.1 * min(ends), 1.1 * max(*ends, 1e-6)))
    panels[3].axvline(chance, color=MUTED, linestyle=":")
    panels[3].annotate("chance", (chance, 1.45), (-3, 0), textcoords="offset points", ha="right", color=MUTED)
    reference = "Reference" if result.summary["reference"] == "given" else "Proxy"
    style.name_rows(panels[0], ["New text", reference])
    return figure


def _rates(result: Record) -> Figure:
    summary, table = result.summary, result.tables["features"]
    # A feature that never fires is drawn at a third of one firing.
    floor = 1 / (3 * (summary["length"] - 1) * max(summary["n_eval_windows"], summary["n_reference_windows"]))
    before, after = table[["rate_reference", "rate_text"]].clip(lower=floor).drop_duplicates().to_numpy().T
    figure, (axes,) = style.panels(3.6)
    axes.scatter(before, after, 7, CONTROL, alpha=0.4, linewidths=0, rasterized=len(before) > 5000)
    axes.plot([floor, 1], [floor, 1], **GUIDE)
    axes.set(xscale="log", yscale="log", xlabel="Firing rate on the reference", ylabel="On the new text")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    return figure


def _trade_off(result: Record) -> Figure:
    tried, table = result.tables["candidates"], result.tables["comparison"]
    figure, (left, right) = style.panels(3.7, 2)
    tried = tried[tried["n_tokens"] == tried["n_tokens"].min()]
    markers = cycle("s^vDPX")
    for (method, rank), rows in tried.groupby(["method", "rank"]):
        marker, label = (next(markers), f"rank {rank}") if rank else ("o", "")
        style.line(left, rows["cosine"], rows["fvu"], f"{marker}-", _COLOURS[str(method)], label, linewidth=1)
    if tried["rank"].any():
        left.legend(fontsize=8.5)
    left.set(title="All that was tried, on the second part", ylabel="Unexplained variance")
    left.margins(0.08, 0.12)
    for row in table.head(-1).to_dict("records"):
        colour = _COLOURS[row["method"]]
        right.vlines(row["cosine"], row["delta_ce_low"], row["delta_ce_high"], color=colour)
        style.line(right, row["cosine"], row["delta_ce"], "o", colour, row["method"], 5)
    chosen, reference = table.iloc[-1], result.summary["diagnosis"]["delta_ce_reference"]
    style.line(right, chosen["cosine"], chosen["delta_ce"], "o", INK, "chosen", 12, fillstyle="none")
    right.axhline(reference, color=MUTED, linestyle=":", label="reference")
    right.set(title="Each method's pick, on the third part", ylabel="ΔCE, nats")
    right.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.supxlabel("Mean cosine to the original directions (1 is no drift)", fontsize=9.5)
    return figure
