"""The figures of a `sweep` result."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lesion.data.tokens.examples import Metric
from lesion.errors import printable
from lesion.report.prompts import pairs
from lesion.report.record import Record
from lesion.report.style import ACCENT, CONTROL, FAINT, INK, MUTED, WIDTH

_MOST_PANELS = 12
_NEURON_COLUMNS = 128
_MOST_LABELS = 40


@dataclass(frozen=True)
class _Axis:
    column: str
    title: str
    values: list[int] | list[str]
    labels: list[str] | None = None
    """None for plain numbers."""


def leaders(result: Record) -> pd.DataFrame:
    return result.tables["scores"].head(20)


def figures(result: Record) -> dict[str, Figure]:
    drawn = {"map": _map(result), "ranking": _ranking(result)}
    if "screen" in result.tables:
        drawn["screen"] = _screen(result)
    return drawn


def _quantity(result: Record) -> tuple[str, str]:
    """The column to draw, and its label."""
    if result.settings["attribution"]:
        return "contribution", f"Contribution to the {_split(result)}"
    return "effect", f"Change in the {Metric(result.summary['metric']).label}"


def _split(result: Record) -> str:
    """What an attribution splits. A result that does not name its answers' metric split a bare logit."""
    metric = Metric(result.summary["metric"])
    if "answer_metric" not in result.summary and metric is not Metric.LOGIT_DIFFERENCE:
        return "logit"
    return "top token's log-probability" if metric is Metric.KL else metric.label


def _layout(result: Record) -> tuple[pd.DataFrame, _Axis, _Axis, dict[str, pd.DataFrame]]:
    """The cells, their rows and columns, and the panels that they are divided among."""
    units, scores = result.settings["units"], result.tables["scores"]
    scores = scores[scores["layer"] >= 0]
    layers = sorted(set(scores["layer"]))
    by_layer = _Axis(
        "layer", "Layer", layers, None if layers == list(range(len(layers))) else list(map(str, layers))
    )
    places = _places(result, "position", "at", "Query" if units == "routes" else "Position")
    if result.settings["attribution"]:
        heads = list(range(result.provenance["model"]["n_heads"]))
        return (
            scores,
            by_layer,
            _Axis("number", "Head", [*heads, -1], [*map(str, heads), "MLP"]),
            {"": scores},
        )
    if units == "routes":
        panels = {f"Layer {layer}": scores[scores["layer"] == layer] for layer in layers}
        keys = _places(result, "key_position", "keys", "Key")
        if len(places.values) == 1:
            return scores, by_layer, keys, {f"From the queries at {(places.labels or [])[0]}": scores}
        return scores, places, keys, panels
    if units in ("mlps", "residual"):
        if len(places.values) == 1:
            return scores, places, by_layer, {"": scores}
        return scores, by_layer, places, {"": scores}
    step = (
        math.ceil((scores["number"].max() + 1) / _NEURON_COLUMNS) if units in ("neurons", "features") else 1
    )
    # Rows are ranked, so each bin keeps its largest neuron.
    scores = scores.assign(number=scores["number"] // step * step).drop_duplicates(
        ["layer", "number", "position"]
    )
    numbers = list(range(0, scores["number"].max() + 1, step))
    title = units[:-1].capitalize() + f" (the largest of each {step})" * (step > 1)
    panels = {
        "" if place == "all" else f"At {label}": scores[scores["position"] == place]
        for place, label in zip(places.values, places.labels or (), strict=True)
    }
    return (
        scores,
        by_layer,
        _Axis("number", title, numbers, None if step == 1 else list(map(str, numbers))),
        panels,
    )


def _tokens(result: Record) -> dict[str, list[str]]:
    """The first row's tokens that numbered positions count, by whose they are."""
    if not (first := pairs(result, 1)):
        return {}
    row, ran = result.tables["prompts"].iloc[0], "counterfactual" if result.settings["denoise"] else "prompt"
    sides = {"prompt": first[0].prompt, "counterfactual": first[0].counterfactual}
    sizes = {ran: row["n_tokens"]}
    if "n_counterfactual_tokens" in row:
        sizes = {"prompt": row["n_tokens"], "counterfactual": row["n_counterfactual_tokens"]}
    # A character of several tokens is one piece, after which the pieces no longer match the positions.
    return {name: sides[name] for name, size in sizes.items() if len(sides[name]) == size == sizes[ran]}


def axis_note(result: Record) -> str:
    """Says whose tokens the map shows, if it shows any."""
    axes, sides = result.summary["axes"], _tokens(result)
    numbered = [int(place) for place in axes["at"] + axes["keys"] if place.removeprefix("-").isdecimal()]
    if not sides or not numbered:
        return ""
    differ = any(len({own[place] for own in sides.values()}) > 1 for place in numbered)
    other = ", and after a slash its counterfactual's" * differ
    return f"Numbered positions show the first {next(iter(sides))}'s token{other}."


def _places(result: Record, column: str, setting: str, title: str) -> _Axis:
    """A numbered position is shown with the first row's token, and with the span that holds it."""
    present, sides = set(result.tables["scores"][column]), _tokens(result).values()
    values = [place for place in result.summary["axes"][setting] if place in present]

    def quoted(token: str) -> str:
        # The figure's font has little beyond Latin, Greek and Cyrillic.
        return "“" + "".join(c if ord(c) < 0x500 else "·" for c in printable(token.strip(" ")))[:12] + "”"

    def label(place: str) -> str:
        if not place.removeprefix("-").isdecimal():
            return place
        span = result.summary.get("spans", {}).get(place)
        tokens = " / ".join(map(quoted, dict.fromkeys(own[int(place)] for own in sides)))
        return " ".join(filter(None, [place, span and f"({span})", tokens]))

    return _Axis(column, title, values, [label(place) for place in values])


def _map(result: Record) -> Figure:
    (value, label), (scores, rows, columns, panels) = _quantity(result), _layout(result)
    strongest = sorted(panels, key=lambda name: -panels[name][value].abs().max())[:_MOST_PANELS]
    panels = {name: cells for name, cells in panels.items() if name in strongest}
    across = 1 if len(panels) == 1 or len(columns.values) > 48 else 2 if len(panels) in (2, 4) else 3
    down = math.ceil(len(panels) / across)
    cell = min(0.32, (WIDTH - 1.8) / across / len(columns.values))
    tall = float(np.clip(max(cell, 0.15) * len(rows.values), 0.5, 5.5 if down == 1 else 3))
    figure = Figure(figsize=(WIDTH, 1.1 + down * (tall + 0.3) + 0.5 * (columns.title in ("Position", "Key"))))
    grid = figure.subplots(down, across, squeeze=False).ravel()
    norm = CenteredNorm(halfrange=max(scores[value].abs().max(), 1e-12))
    for place, (axes, (title, cells)) in enumerate(zip(grid, panels.items(), strict=False)):
        table = cells.pivot(index=rows.column, columns=columns.column, values=value)
        image = axes.imshow(
            table.reindex(index=rows.values, columns=columns.values).to_numpy(dtype=float),
            cmap="RdBu",
            norm=norm,
            aspect="auto",
            interpolation="none",
        )
        axes.set(title=title, facecolor=FAINT)
        axes.spines[:].set_visible(False)
        for draw, axis, other in ((axes.hlines, rows, columns), (axes.vlines, columns, rows)):
            if len(axis.values) <= 48:
                draw(
                    np.arange(1, len(axis.values)) - 0.5,
                    -0.5,
                    len(other.values) - 0.5,
                    "white",
                    linewidth=0.6,
                )
        axes.tick_params(length=0, labelsize=8.5 if across == 1 else 7)
        _label(axes, "x", columns, _MOST_LABELS // min(across, 2), shown=place >= len(panels) - across)
        _label(axes, "y", rows, _MOST_LABELS if down == 1 else 20, shown=place % across == 0)
    for axes in grid[len(panels) :]:
        axes.remove()
    bar = figure.colorbar(
        image, ax=list(grid[: len(panels)]), location="bottom", shrink=0.45, aspect=30, label=label
    )
    bar.locator = MaxNLocator(5, steps=[1, 2, 5, 10])
    return figure


def _label(axes: Axes, name: str, axis: _Axis, most: int, *, shown: bool) -> None:
    own = axes.xaxis if name == "x" else axes.yaxis
    if axis.labels is None:
        own.set_major_locator(MaxNLocator(min(most, 16), integer=True, min_n_ticks=1))
    else:
        step = math.ceil(
            len(axis.labels) / (most // 2 if axis.column == "number" and len(axis.labels) > most else most)
        )
        slanted = (
            name == "x"
            and axis.column != "number"
            and max(map(len, axis.labels)) * len(axis.labels) > 2 * most
        )
        own.set_ticks(range(0, len(axis.labels), step), axis.labels[::step])
        for text in own.get_ticklabels() if slanted else ():
            text.set(rotation=60, ha="right", rotation_mode="anchor")
    if shown:
        own.set_label_text(axis.title)
    else:
        own.set_tick_params(label1On=False)


def _ranking(result: Record) -> Figure:
    rows, (value, label) = leaders(result), _quantity(result)
    sign = -1 if value == "contribution" else 1
    figure = Figure(figsize=(WIDTH, 0.9 + 0.215 * len(rows)))
    axes, places = figure.subplots(), np.arange(len(rows))
    colours = [
        (CONTROL if size > 0 else ACCENT) if clear else MUTED
        for size, clear in zip(rows[value], rows["clear"], strict=True)
    ]
    axes.hlines(places, sign * rows["low"], sign * rows["high"], colors=colours, linewidth=1.6)
    axes.scatter(rows[value], places, 26, colours, zorder=3)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    axes.grid(axis="y")
    axes.tick_params(axis="y", length=0)
    axes.set_yticks(places, rows["label" if "label" in rows else "unit"])
    axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    return figure


def _screen(result: Record) -> Figure:
    table = result.tables["screen"]
    figure = Figure(figsize=(WIDTH, 3.2))
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color=MUTED, linewidth=0.8)
    for random, label, colour in ((False, "leader", INK), (True, "random spot check", CONTROL)):
        chosen = table[table["spot_check"] == random]
        axes.scatter(
            chosen["estimate"],
            chosen["effect"],
            18,
            colour,
            marker="s" if random else "o",
            label=label,
            zorder=3,
        )
    axes.set(xlabel="Estimated effect", ylabel="Exact effect")
    axes.legend(loc="upper left", handletextpad=0.2)
    return figure
