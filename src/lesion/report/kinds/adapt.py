"""The figures of an `adapt` result."""

from itertools import cycle

import pandas as pd
from matplotlib.figure import Figure

from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, INK, MUTED, WIDTH, dots

_COLOURS = {"fixed": INK, "bias": "#0f766e", "ridge": ACCENT, "rotation": MUTED, "gae": CONTROL}


def leaders(result: Record) -> pd.DataFrame:
    """The features whose firing rate rose most, and those whose fell most."""
    if (table := result.tables.get("features")) is None:
        return pd.DataFrame()
    table = table.assign(change=table["rate_text"] - table["rate_reference"])
    return pd.concat(
        [table.nlargest(6, "change").query("change > 0"), table.nsmallest(6, "change").query("change < 0")]
    )


def figures(result: Record) -> dict[str, Figure]:
    drawn = {"diagnosis": _diagnosis(result)}
    drawn |= {"rates": _rates(result)} if "features" in result.tables else {}
    return drawn | ({"trade_off": _trade_off(result)} if "comparison" in result.tables else {})


def _diagnosis(result: Record) -> Figure:
    table, found = result.tables["diagnosis"], result.summary["diagnosis"]
    figure = Figure(figsize=(WIDTH, 1.9))
    panels = figure.subplots(1, 4, sharey=True)
    titles = {
        "fvu": "Unexplained variance",
        "delta_ce": "ΔCE, nats",
        "kl": "KL, nats",
        "gap": f"Gap at rank {found['rank']}",
    }
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        dots(axes, table, name, [ACCENT, CONTROL], ".2f")
        ends = [0, *table[f"{name}_low"], *table[f"{name}_high"], found["gap_chance"] * (name == "gap")]
        axes.set(title=title, xlim=(1.1 * min(ends), 1.1 * max(*ends, 1e-6)))
    panels[3].axvline(found["gap_chance"], color=MUTED, linestyle=":")
    panels[3].annotate(
        "chance", (found["gap_chance"], 1.45), (-3, 0), textcoords="offset points", ha="right", color=MUTED
    )
    panels[0].set_yticks(
        [0, 1], ["New text", "Reference" if result.summary["reference"] == "given" else "Proxy"]
    )
    return figure


def _rates(result: Record) -> Figure:
    summary, table = result.summary, result.tables["features"]
    # A feature that never fires is drawn at a third of one firing.
    floor = 1 / (3 * (summary["length"] - 1) * max(summary["n_eval_windows"], summary["n_reference_windows"]))
    rates = table[["rate_reference", "rate_text"]].clip(lower=floor).drop_duplicates()
    figure = Figure(figsize=(WIDTH, 3.6))
    axes = figure.subplots()
    axes.scatter(
        rates["rate_reference"],
        rates["rate_text"],
        7,
        CONTROL,
        alpha=0.4,
        linewidths=0,
        rasterized=len(rates) > 5000,
    )
    axes.plot([floor, 1], [floor, 1], color=MUTED, linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="Firing rate on the reference", ylabel="On the new text")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{value:g}")
    return figure


def _trade_off(result: Record) -> Figure:
    tried, table = result.tables["candidates"], result.tables["comparison"]
    figure = Figure(figsize=(WIDTH, 3.7))
    left, right = figure.subplots(1, 2)
    tried = tried[tried["n_tokens"] == tried["n_tokens"].min()]
    markers = cycle("s^vDPX")
    for (method, rank), rows in tried.groupby(["method", "rank"]):
        look = {"marker": next(markers), "label": f"rank {rank}"} if rank else {"marker": "o"}
        left.plot(*rows[["cosine", "fvu"]].to_numpy().T, color=_COLOURS[str(method)], ms=4, lw=1)[0].set(
            **look
        )
    if tried["rank"].any():
        left.legend(fontsize=8.5)
    left.set(title="All that was tried, on the second part", ylabel="Unexplained variance")
    left.margins(0.08, 0.12)
    for row in table.head(-1).to_dict("records"):
        colour = _COLOURS[row["method"]]
        right.vlines(row["cosine"], row["delta_ce_low"], row["delta_ce_high"], color=colour)
        right.plot(row["cosine"], row["delta_ce"], "o", color=colour, markersize=5, label=row["method"])
    right.plot(
        *table.iloc[-1][["cosine", "delta_ce"]],
        "o",
        color=INK,
        markersize=12,
        fillstyle="none",
        label="chosen",
    )
    right.axhline(
        result.summary["diagnosis"]["delta_ce_reference"], color=MUTED, linestyle=":", label="reference"
    )
    right.set(title="Each method's pick, on the third part", ylabel="ΔCE, nats")
    right.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.supxlabel("Mean cosine to the original directions (1 is no drift)", fontsize=9.5)
    return figure
