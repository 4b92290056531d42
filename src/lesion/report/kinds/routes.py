"""The figures of attention routes: cuts by depth, and the sparse set as a diagram."""

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lesion.report.record import Record
from lesion.report.style import ACCENT, FAINT, INK, MUTED, WIDTH


def cuts(result: Record) -> Figure:
    """For the ten sources whose cut costs most."""
    table = result.tables["cuts"]
    shown = table.groupby("source")["accuracy"].min().nsmallest(10).index
    figure = Figure(figsize=(WIDTH, 3.0))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, end in zip(panels, ("first", "last"), strict=True):
        own = table[(table["end"] == end) & table["source"].isin(shown)]
        for source, rows in own.groupby("source", sort=False):
            (line,) = axes.plot(rows["n_layers"], rows["accuracy"], "o-", markersize=3, label=f" {source}")
            low, high = rows["accuracy_low"], rows["accuracy_high"]
            axes.fill_between(rows["n_layers"], low, high, color=line.get_color(), alpha=0.1, linewidth=0)
        axes.set(title=f"Cut in the {end} layers", xlabel="Layers cut", ylim=(-0.04, 1.04))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y")
    panels[0].set_ylabel("Accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", title="Source")
    return figure


def diagram(result: Record) -> Figure:
    """Positions from left to right and layers upwards. An arrow for each route, at its last layer."""
    found, depth = result.summary["routes"], result.provenance["model"]["n_layers"]
    names, table = found["positions"], result.tables["routes"]
    figure = Figure(figsize=(WIDTH, min(2.4 + 0.25 * depth, 7)))
    axes = figure.subplots()
    axes.vlines(range(len(names)), -0.5, depth - 0.5, colors=FAINT, linewidth=5)
    for route in table[table["threshold"] == found["threshold"]].to_dict("records"):
        source, destination = names.index(route["source"]), names.index(route["destination"])
        first, last = route["first_layer"], route["last_layer"]
        colour = ACCENT if destination == len(names) - 1 else INK
        arrow = FancyArrowPatch(
            (source, last),
            (destination, last),
            connectionstyle=f"arc3,rad={-0.25 / (destination - source) ** 0.8:.3f}",
            arrowstyle="-|>",
            mutation_scale=11,
            linewidth=0.7 + 3 * route["drop"],
            color=colour,
            alpha=0.85,
            zorder=3,
        )
        axes.add_patch(arrow)
        axes.plot([source] * (last - first + 1), range(first, last + 1), "o-", color=colour, markersize=4)
    axes.set_xticks(range(len(names)), names, rotation=30 * (sum(map(len, names)) > 80))
    axes.set(xlim=(-0.4, len(names) - 0.6), ylim=(-0.5, depth - 0.2), ylabel="Layer")
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True))
    axes.tick_params(length=0, color=MUTED)
    axes.spines[:].set_visible(False)
    return figure
