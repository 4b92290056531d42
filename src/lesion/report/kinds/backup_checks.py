"""The figures of the checks and comparisons that follow a backup search."""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lesion.data.tokens.examples import Metric
from lesion.report.prompts import share_labels
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, INK, MUTED, TIMES, WIDTH, dots

_SETS = {"backups": ACCENT, "random": CONTROL}
_OURS = "gain"


def figures(result: Record) -> dict[str, Figure]:
    drawers = {
        "knockout": _knockout,
        "wake_up": _mechanism,
        "comparison": _comparison,
        "synergy": _synergy,
        "rounds": _rounds,
    }
    return {name: draw(result) for name, draw in drawers.items() if name in result.tables}


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _share_axis(axes: Axes, label: str) -> None:
    axes.set(xlabel=fill(_capital(label), 18), xlim=(-0.12, 1.15), xticks=[0, 0.5, 1])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0%}"))


def _knockout(result: Record) -> Figure:
    table, controls = result.tables["knockout"].set_index("removed"), result.tables["controls"]
    n, metric = len(result.summary["backups"]), Metric(result.summary["metric"])
    rows = {
        "nothing": ("Intact", MUTED),
        "backups": ("Without the backups only", MUTED),
        "primary": ("Without the primaries", INK),
        "primary+random": (f"… and {n} at random", CONTROL),
        "primary+backups": (f"… and the {n} backups" if n > 1 else "… and the backup", ACCENT),
        "primary+first_order": (f"… and the top {n} by single ablation", MUTED),
    }
    rows = {name: look for name, look in rows.items() if name in table.index}
    labels, colours = zip(*rows.values(), strict=True)
    text, shares = result.tables.get("collateral"), share_labels(result)
    figure = Figure(figsize=(WIDTH, 0.85 + 0.42 * len(rows)))
    ratios = [3] + [2] * (len(shares) + (text is not None))
    panels = figure.subplots(1, len(ratios), sharey=True, width_ratios=ratios)
    jitter = 3.22 + 0.2 * (np.arange(len(controls)) * 0.618 % 1)
    for axes, name in zip(panels, ("metric", *shares), strict=False):
        axes.scatter(controls[name], jitter, 7, CONTROL, alpha=0.4, linewidths=0)
        dots(axes, table.loc[list(rows)], name, colours, ".0%" if name in shares else ".2f")
        if name in shares:
            _share_axis(axes, shares[name])
    panels[0].set_xlabel(_capital(metric.label))
    panels[0].set_yticks(range(len(rows)), labels)
    if text is not None:
        dots(panels[-1], text.set_index("removed").reindex(list(rows)), "rise", colours, "+.3f")
        panels[-1].axvline(0, color=MUTED, linewidth=0.8)
        panels[-1].set_xlabel("Rise in loss\non text (nats)")
        panels[-1].margins(x=0.18)
    return figure


def _mechanism(result: Record) -> Figure:
    tables = result.tables
    figure = Figure(figsize=(WIDTH, 2.9))
    waking, *middle, frozen = figure.subplots(1, 2 + ("hand_off" in tables))
    for units, colour in _SETS.items():
        rows = tables["wake_up"][tables["wake_up"]["units"] == units]
        waking.fill_between(
            rows["n_removed"], rows["ratio_low"], rows["ratio_high"], color=colour, alpha=0.15, linewidth=0
        )
        waking.plot(rows["n_removed"], rows["ratio"], "o-", color=colour, markersize=4, label=units)
    waking.set(title="Wake-up", xlabel="Primaries removed", ylabel="Output norm over intact")
    waking.xaxis.set_major_locator(MaxNLocator(integer=True))
    waking.yaxis.set_major_formatter(TIMES)
    waking.legend(loc="upper left")
    for axes in middle:
        rows = tables["hand_off"].sort_values(
            "units", key=lambda units: units.map(["primary", *_SETS].index), kind="stable"
        )
        dots(axes, rows, "attribution", [_SETS.get(units, INK) for units in rows["units"]], ".2f")
        state = np.where(rows["removed"] == "nothing", ", intact", ", after")
        axes.set_yticks(range(len(rows)), rows["units"] + state)
        axes.set(title="Hand-off", xlabel="Direct attribution, a unit")
    dots(frozen, tables["freezing"], "loss", list(_SETS.values()), ".2f")
    frozen.set_yticks(range(2), tables["freezing"]["units"])
    frozen.set(title="Freezing", xlabel="Further loss of the metric")
    for axes in (*middle, frozen):
        axes.axvline(0, color=MUTED, linewidth=0.8)
        axes.margins(x=0.15)
    return figure


def _comparison(result: Record) -> Figure:
    table = result.tables["comparison"]
    labels = {
        "auc": "AUC for the known backups",
        "average_precision": "Average precision",
        "damage": "Damage, primaries gone",
        "interaction": "… beyond the intact case",
    }
    shown = {name: label for name, label in labels.items() if name in table} or {
        "overlap": "Shared with the backups"
    }
    figure = Figure(figsize=(WIDTH, 0.9 + 0.25 * len(table)))
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    colours = [{_OURS: ACCENT, "depth": CONTROL}.get(method, MUTED) for method in table["method"]]
    for axes, (name, label) in zip(panels, shown.items(), strict=True):
        dots(axes, table, name, colours)
        axes.axvline(0.5 if name == "auc" else 0, color=MUTED, linewidth=0.8)
        axes.set_xlabel(label, fontsize=8.5)
    panels[0].set_yticks(range(len(table)), table["method"])
    return figure


def _synergy(result: Record) -> Figure:
    units, dormancy = result.summary["synergy"]["units"], result.tables["dormancy"]
    grid = pd.DataFrame(np.nan, index=units, columns=units)
    for row in result.tables["synergy"].to_dict("records"):
        grid.loc[row["unit"], row["other"]] = grid.loc[row["other"], row["unit"]] = row["synergy"]
    figure = Figure(figsize=(WIDTH, 4.1))
    left, right = figure.subplots(1, 2)
    figure.colorbar(left.imshow(grid, cmap="Oranges", vmin=0), ax=left, shrink=0.8)
    left.set_xticks(range(len(units)), units, rotation=90, fontsize=8)
    left.set_yticks(range(len(units)), units, fontsize=8)
    left.set_title("Synergy of each pair")
    left.spines[:].set_visible(False)
    right.axline((0, 0), slope=1, color=MUTED, linewidth=0.8)
    for dormant, colour in ((True, ACCENT), (False, MUTED)):
        rows = dormancy[dormancy["dormant"] == dormant]
        if len(rows):
            label = "dormant" if dormant else "active"
            right.scatter(rows["interaction"], rows["growth"], 22, colour, label=label)
            right.legend(loc="lower right")
    for row in dormancy.nlargest(3, "interaction").to_dict("records"):
        right.annotate(
            row["unit"],
            (row["interaction"], row["growth"]),
            (0, 5),
            textcoords="offset points",
            ha="center",
            fontsize=8,
        )
    right.set(
        title="Growth against synergy with the primaries", xlabel="Energy of the interaction", ylabel="Growth"
    )
    right.margins(0.12)
    return figure


def _rounds(result: Record) -> Figure:
    table, metric = result.tables["rounds"], Metric(result.summary["metric"])
    figure = Figure(figsize=(WIDTH, 1.0 + 0.36 * len(table)))
    shares = share_labels(result)
    left, *others = figure.subplots(1, 1 + len(shares), sharey=True, width_ratios=[3] + [2] * len(shares))
    colours = [{"primary": INK, "growth": ACCENT}.get(by, MUTED) for by in table["by"]]
    dots(left, table, "metric", colours, ".2f")
    for axes, (name, label) in zip(others, shares.items(), strict=True):
        dots(axes, table, name, colours, ".0%")
        _share_axis(axes, label)
    sizes = np.cumsum([len(added.split()) for added in table["added"]])
    left.set_yticks(range(len(table)), [f"Round {n}: {size} removed" for n, size in enumerate(sizes)])
    left.axvline(0, color=MUTED, linewidth=0.8)
    left.set_xlabel(_capital(metric.label))
    return figure
