"""The figures of the checks and comparisons that follow a backup search."""

from collections.abc import Sequence
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lesion.data.tokens.examples import Metric
from lesion.report import style
from lesion.report.prompts import share_labels
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, GUIDE, INK, MUTED

_SETS = {"backups": ACCENT, "random": CONTROL}


def figures(result: Record) -> dict[str, Figure]:
    checks = style.for_tables(result, knockout=_knockout, wake_up=_mechanism)
    return checks | style.for_tables(result, comparison=_comparison, synergy=_synergy, rounds=_rounds)


def _outcomes(
    result: Record, rows: pd.DataFrame, colours: Sequence[str], height: float, spare: int = 0
) -> tuple[Figure, list[Axes]]:
    """A panel for the metric, one for each share of right answers, and then the `spare` ones."""
    shares = share_labels(result)
    ratios = [3] + [2] * (len(shares) + spare)
    figure, panels = style.panels(height, len(ratios), sharey=True, width_ratios=ratios)
    style.dots(panels[0], rows, "metric", colours, ".2f")
    panels[0].set_xlabel(style.capital(Metric(result.summary["metric"]).label))
    for axes, (name, label) in zip(panels[1:], shares.items(), strict=False):
        style.dots(axes, rows, name, colours, ".0%")
        axes.set(xlabel=fill(style.capital(label), 18), xlim=(-0.12, 1.15), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter("{x:.0%}")
    return figure, panels


def _knockout(result: Record) -> Figure:
    table, controls = result.tables["knockout"].set_index("removed"), result.tables["controls"]
    n, text = len(result.summary["backups"]), result.tables.get("collateral")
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
    figure, panels = _outcomes(
        result, table.loc[list(rows)], colours, 0.85 + 0.42 * len(rows), text is not None
    )
    jitter = 3.22 + 0.2 * (np.arange(len(controls)) * 0.618 % 1)
    for axes, name in zip(panels, ("metric", *share_labels(result)), strict=False):
        axes.scatter(controls[name], jitter, 7, CONTROL, alpha=0.4, linewidths=0)
    style.name_rows(panels[0], labels)
    if text is not None:
        style.dots(panels[-1], text.set_index("removed").reindex(list(rows)), "rise", colours, "+.3f")
        panels[-1].axvline(0, **GUIDE)
        panels[-1].set_xlabel("Rise in loss\non text (nats)")
        panels[-1].margins(x=0.18)
    return figure


def _mechanism(result: Record) -> Figure:
    tables = result.tables
    figure, (waking, *middle, frozen) = style.panels(2.9, 2 + ("hand_off" in tables))
    for units, colour in _SETS.items():
        rows = tables["wake_up"][tables["wake_up"]["units"] == units]
        style.band(waking, rows, "n_removed", "ratio", colour, 0.15)
        style.line(waking, rows["n_removed"], rows["ratio"], "o-", colour, units)
    waking.set(title="Wake-up", xlabel="Primaries removed", ylabel="Output norm over intact")
    waking.xaxis.set_major_locator(MaxNLocator(integer=True))
    waking.yaxis.set_major_formatter("{x:.3g}×")
    waking.legend(loc="upper left")
    for axes in middle:
        order = ["primary", *_SETS].index
        rows = tables["hand_off"].sort_values("units", key=lambda units: units.map(order), kind="stable")
        style.dots(axes, rows, "attribution", [_SETS.get(units, INK) for units in rows["units"]], ".2f")
        state = np.where(rows["removed"] == "nothing", ", intact", ", after")
        style.name_rows(axes, rows["units"] + state)
        axes.set(title="Hand-off", xlabel="Direct attribution, a unit")
    style.dots(frozen, tables["freezing"], "loss", list(_SETS.values()), ".2f")
    style.name_rows(frozen, tables["freezing"]["units"])
    frozen.set(title="Freezing", xlabel="Further loss of the metric")
    for axes in (*middle, frozen):
        axes.axvline(0, **GUIDE)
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
    shown = {name: label for name, label in labels.items() if name in table}
    shown = shown or {"overlap": "Shared with the backups"}
    figure, panels = style.panels(0.9 + 0.25 * len(table), len(shown), sharey=True)
    colours = [{"gain": ACCENT, "depth": CONTROL}.get(method, MUTED) for method in table["method"]]
    for axes, (name, label) in zip(panels, shown.items(), strict=True):
        style.dots(axes, table, name, colours)
        axes.axvline(0.5 if name == "auc" else 0, **GUIDE)
        axes.set_xlabel(label, fontsize=8.5)
    style.name_rows(panels[0], table["method"])
    return figure


def _synergy(result: Record) -> Figure:
    units, dormancy = result.summary["synergy"]["units"], result.tables["dormancy"]
    grid = pd.DataFrame(np.nan, index=units, columns=units)
    for row in result.tables["synergy"].to_dict("records"):
        grid.loc[row["unit"], row["other"]] = grid.loc[row["other"], row["unit"]] = row["synergy"]
    figure, (left, right) = style.panels(4.1, 2)
    figure.colorbar(left.imshow(grid, cmap="Oranges", vmin=0), ax=left, shrink=0.8)
    left.set_xticks(range(len(units)), units, rotation=90, fontsize=8)
    style.name_rows(left, units, fontsize=8)
    left.set_title("Synergy of each pair")
    left.spines[:].set_visible(False)
    right.axline((0, 0), slope=1, **GUIDE)
    for dormant, colour in ((True, ACCENT), (False, MUTED)):
        rows = dormancy[dormancy["dormant"] == dormant]
        if len(rows):
            label = "dormant" if dormant else "active"
            right.scatter(rows["interaction"], rows["growth"], 22, colour, label=label)
            right.legend(loc="lower right")
    for row in dormancy.nlargest(3, "interaction").to_dict("records"):
        style.note_above(right, row["unit"], (row["interaction"], row["growth"]), 8)
    right.set_title("Growth against synergy with the primaries")
    right.set(xlabel="Energy of the interaction", ylabel="Growth")
    right.margins(0.12)
    return figure


def _rounds(result: Record) -> Figure:
    table = result.tables["rounds"]
    colours = [{"primary": INK, "growth": ACCENT}.get(by, MUTED) for by in table["by"]]
    figure, (left, *_) = _outcomes(result, table, colours, 1 + 0.36 * len(table))
    totals = np.cumsum([len(added.split()) for added in table["added"]])
    style.name_rows(left, [f"Round {n}: {total} removed" for n, total in enumerate(totals)])
    left.axvline(0, **GUIDE)
    return figure
