"""The figures of a `direction` result."""

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lesion.errors import printable
from lesion.report import style
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, GREEN, GUIDE, INK, MUTED, VIOLET

_COLOURS = (CONTROL, ACCENT, GREEN, VIOLET, INK, MUTED)


def figures(result: Record) -> dict[str, Figure]:
    return {"projections": _projections(result)} | style.for_tables(
        result, sites=_sites, patches=_patches, dose=_dose
    )


def _label(name: str) -> str:
    return "".join(c if ord(c) < 0x500 else "·" for c in printable(name))[:24]


def _projections(result: Record) -> Figure:
    values, levels, names = result.arrays["projections"], result.arrays["levels"], result.summary["classes"]
    figure, (axes,) = style.panels(2.1 if values.shape[1] == 1 else 3.4)
    for level, name in enumerate(names):
        own, colour, label = values[levels == level], _COLOURS[level % len(_COLOURS)], f" {_label(name)}"
        if values.shape[1] == 1:
            axes.hist(
                own[:, 0], np.histogram_bin_edges(values, 40).tolist(), alpha=0.6, color=colour, label=label
            )
        else:
            axes.scatter(own[:, 0], own[:, 1], 14, color=colour, label=label)
    axes.set(xlabel="Along the direction", ylabel="Prompts" if values.shape[1] == 1 else "Along the second")
    if len(names) <= len(_COLOURS):
        style.side_legend(figure, axes)
    return figure


def _sites(result: Record) -> Figure:
    table = result.tables["sites"]
    grid = table.pivot(index="position", columns="layer", values="effect").reindex(table["position"].unique())
    chosen = table[table["chosen"]]
    if "kl" in table:
        figure, (left, right) = style.panels(2.4, 2)
        for axes, column, title in (
            (left, "effect", "Gain in log-odds"),
            (right, "kl", "KL on ordinary text"),
        ):
            style.line(axes, table["layer"], table[column], "o-", INK, "")
            axes.scatter(chosen["layer"], chosen[column], 130, "none", edgecolors=ACCENT)
            axes.set(title=f"{title}, at strength 1", xlabel="Layer")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.axhline(0, **GUIDE)
        return figure
    figure, (axes,) = style.panels(1.2 + 0.3 * len(grid))
    image = axes.imshow(
        grid, cmap="RdBu", norm=CenteredNorm(halfrange=1), aspect="auto", interpolation="none"
    )
    cell = [*grid.columns].index(chosen["layer"].item()), [*grid.index].index(chosen["position"].item())
    axes.scatter(cell[0], cell[1], 110, "none", edgecolors=ACCENT, linewidth=2)
    step = -(-len(grid.columns) // 32)
    axes.set_xticks(range(0, len(grid.columns), step), [*map(str, grid.columns[::step])])
    style.name_rows(axes, map(_label, grid.index))
    axes.set(xlabel="Layer")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(image, format="{x:.0%}", aspect=8)
    return figure


def _patches(result: Record) -> Figure:
    table = result.tables["patches"]
    figure, (axes,) = style.panels(0.8 + 0.33 * len(table))
    style.dots(axes, table, "share", [ACCENT, *[INK] * (len(table) - 2), CONTROL], ".0%")
    style.name_rows(axes, map(style.capital, table["patch"]))
    axes.axvline(0, **GUIDE)
    axes.set(xlabel="Share of the way to the other class")
    axes.xaxis.set_major_formatter(lambda value, _: style.number(value, ".0%"))
    return figure


def _dose(result: Record) -> Figure:
    table, strength = result.tables["dose"], result.summary["strength"]
    figure, (left, middle, right) = style.panels(2.7, 3)
    for axes, column, title in ((left, "gain", "Gain in log-odds"), (middle, "kl", "KL on ordinary text")):
        style.band(axes, table, "strength", column, INK, 0.12)
        style.line(axes, table["strength"], table[column], "o-", INK, "")
        axes.axvline(strength, color=ACCENT, linewidth=1.2)
        axes.set(title=title, xlabel="Strength")
    left.axhline(0, **GUIDE)
    middle.axhline(0.1, **GUIDE, linestyle="--")
    middle.set(ylim=(0, min(max(table["kl"].max() * 1.05, 0.12), 1)))
    responses = result.tables["responses"]["response"]
    edges = np.linspace(-(reach := responses.abs().max() or 1), reach, 31).tolist()
    right.hist(
        [responses[responses <= 0], responses[responses > 0]], edges, color=[ACCENT, MUTED], stacked=True
    )
    right.set(title="Each prompt's response", xlabel=f"Gain at strength {strength:g}")
    right.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
