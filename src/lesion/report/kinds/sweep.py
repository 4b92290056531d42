"""The figures of a `sweep` result."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lesion.data.tokens.examples import Metric
from lesion.errors import printable
from lesion.report import style
from lesion.report.prompts import pairs
from lesion.report.record import Record, unit_kind
from lesion.report.style import ACCENT, CONTROL, FAINT, GUIDE, MUTED, WIDTH
from lesion.units import WHOLE

_MOST_PANELS = 12
_MOST_COLUMNS = 128
_MOST_LABELS = 40
_PORTS = {"q": "Queries", "k": "Keys", "v": "Values"}


@dataclass(frozen=True)
class _Axis:
    column: str
    title: str
    values: list[int] | list[str]
    labels: list[str]
    numbered: bool = False
    """Whether the values count up from 0, so that matplotlib can place the ticks."""


def leaders(result: Record) -> pd.DataFrame:
    return result.tables["scores"].head(20)


def figures(result: Record) -> dict[str, Figure]:
    # Units that were named one by one make no grid.
    mapped = (
        {"map": _map(result)} if all(item.isalpha() for item in result.settings["units"].split(",")) else {}
    )
    return mapped | {"ranking": _ranking(result)} | style.for_tables(result, screen=_screen)


def _quantity(result: Record) -> tuple[str, str]:
    """The column to draw, and its label."""
    metric = Metric(result.summary["metric"])
    if not result.settings["attribution"]:
        return "effect", f"Change in the {metric.label}"
    split = "top token's log-probability" if metric is Metric.KL else metric.label
    if "answer_metric" not in result.summary and metric is not Metric.LOGIT_DIFFERENCE:
        split = "logit"  # As earlier releases did.
    return "contribution", f"Contribution to the {split}"


def _layout(result: Record) -> tuple[_Axis, _Axis, dict[str, pd.DataFrame]]:
    """What runs along the map's rows and columns, and each panel's cells by its title."""
    row, routes = unit_kind(result), result.settings["units"] == "routes"
    scores = result.tables["scores"].query("layer >= 0")
    layers = sorted(set(scores["layer"]))
    by_layer = _Axis(
        "layer", "Layer", layers, list(map(str, layers)), numbered=layers == list(range(len(layers)))
    )
    places = _places(result, "position", "at", "Query" if routes else "Position")
    kinds = set(scores.get("kind", ()))
    if result.settings["attribution"] or len(kinds) > 1 or kinds & set(_PORTS):
        mlps = [-1] * bool((scores["number"] < 0).any())
        heads = range(result.provenance["model"]["n_heads"])
        columns = _Axis("number", "Head", [*heads, *mlps], [*map(str, heads), *["MLP"] * len(mlps)])
        ports = scores["kind"].map(_PORTS).fillna("Outputs") if kinds & set(_PORTS) else ""
        titles = ports + (" at " + scores["position"]).where(scores["position"] != "all", "")
        return by_layer, columns, {str(x).strip(): cells for x, cells in scores.groupby(titles, sort=True)}
    if routes:
        keys = _places(result, "key_position", "keys", "Key")
        if len(places.values) == 1:
            return by_layer, keys, {f"From the queries at {places.labels[0]}": scores}
        return places, keys, {f"Layer {layer}": scores[scores["layer"] == layer] for layer in layers}
    if row is None or row.kind in WHOLE:
        rows, columns = (places, by_layer) if len(places.values) == 1 else (by_layer, places)
        return rows, columns, {"": scores}
    step = math.ceil((scores["number"].max() + 1) / _MOST_COLUMNS) if row.scalar else 1
    # Rows are ranked, so each bin keeps its largest unit.
    scores = scores.assign(number=scores["number"] // step * step)
    scores = scores.drop_duplicates(["layer", "number", "position"])
    numbers = list(range(0, scores["number"].max() + 1, step))
    title = style.capital(row.noun) + f" (the largest of each {step})" * (step > 1)
    panels = {
        "" if place == "all" else f"At {label}": scores[scores["position"] == place]
        for place, label in zip(places.values, places.labels, strict=True)
    }
    return by_layer, _Axis("number", title, numbers, list(map(str, numbers)), numbered=step == 1), panels


def count_panels(result: Record) -> int:
    return len(_layout(result)[2])


def _tokens(result: Record) -> dict[str, list[str]]:
    """The first row's tokens that numbered positions count, under `prompt` and `counterfactual`."""
    if not (first := pairs(result, 1)):
        return {}
    row, ran = result.tables["prompts"].iloc[0], "counterfactual" if result.settings["denoise"] else "prompt"
    texts = {"prompt": first[0].prompt, "counterfactual": first[0].counterfactual}
    sizes = {ran: row["n_tokens"]}
    if "n_counterfactual_tokens" in row:
        sizes = {"prompt": row["n_tokens"], "counterfactual": row["n_counterfactual_tokens"]}
    # A character of several tokens is one piece, after which the pieces no longer match the positions.
    return {name: texts[name] for name, size in sizes.items() if len(texts[name]) == size == sizes[ran]}


def axis_note(result: Record) -> str:
    """Says whose tokens the map shows, if it shows any."""
    axes, texts = result.summary["axes"], _tokens(result)
    numbered = [int(place) for place in axes["at"] + axes["keys"] if place.removeprefix("-").isdecimal()]
    if not texts or not numbered:
        return ""
    differ = any(len({tokens[place] for tokens in texts.values()}) > 1 for place in numbered)
    other = ", and after a slash its counterfactual's" * differ
    return f"Numbered positions show the first {next(iter(texts))}'s token{other}."


def _places(result: Record, column: str, setting: str, title: str) -> _Axis:
    """A numbered position is shown with the first row's token, and with the span that holds it."""
    present, texts = set(result.tables["scores"][column]), _tokens(result).values()
    values = [place for place in result.summary["axes"][setting] if place in present]

    def quoted(token: str) -> str:
        # The figure's font has little beyond Latin, Greek and Cyrillic.
        return "“" + "".join(c if ord(c) < 0x500 else "·" for c in printable(token.strip(" ")))[:12] + "”"

    def label(place: str) -> str:
        if not place.removeprefix("-").isdecimal():
            return place
        span = result.summary.get("spans", {}).get(place)
        tokens = " / ".join(map(quoted, dict.fromkeys(text[int(place)] for text in texts)))
        return " ".join(filter(None, [place, span and f"({span})", tokens]))

    return _Axis(column, title, values, [label(place) for place in values])


def _map(result: Record) -> Figure:
    (value, label), (rows, columns, panels) = _quantity(result), _layout(result)
    largest = {name: cells[value].abs().max() for name, cells in panels.items()}
    strongest = sorted(panels, key=lambda name: -largest[name])[:_MOST_PANELS]
    panels = {name: cells for name, cells in panels.items() if name in strongest}
    across = 1 if len(panels) == 1 or len(columns.values) > 48 else 2 if len(panels) in (2, 4) else 3
    down = math.ceil(len(panels) / across)
    cell = min(0.32, (WIDTH - 1.8) / across / len(columns.values))
    tall = np.clip(max(cell, 0.15) * len(rows.values), 0.5, 5.5 if down == 1 else 3)
    figure = Figure(figsize=(WIDTH, 1.1 + down * (tall + 0.3) + 0.5 * (columns.title in ("Position", "Key"))))
    grid = figure.subplots(down, across, squeeze=False).ravel()
    norm = CenteredNorm(halfrange=max(*largest.values(), 1e-12))
    for place, (axes, (title, cells)) in enumerate(zip(grid, panels.items(), strict=False)):
        table = cells.pivot(index=rows.column, columns=columns.column, values=value)
        values = table.reindex(index=rows.values, columns=columns.values).to_numpy(dtype=float)
        image = axes.imshow(values, cmap="RdBu", norm=norm, aspect="auto", interpolation="none")
        axes.set(title=title, facecolor=FAINT)
        axes.spines[:].set_visible(False)
        for draw, axis, other in ((axes.hlines, rows, columns), (axes.vlines, columns, rows)):
            if (size := len(axis.values)) <= 48:
                draw(np.arange(1, size) - 0.5, -0.5, len(other.values) - 0.5, "white", linewidth=0.6)
        axes.tick_params(length=0, labelsize=8.5 if across == 1 else 7)
        _label(axes.xaxis, columns, _MOST_LABELS // min(across, 2), shown=place >= len(panels) - across)
        _label(axes.yaxis, rows, _MOST_LABELS if down == 1 else 20, shown=place % across == 0)
    for axes in grid[len(panels) :]:
        axes.remove()
    bar = figure.colorbar(image, ax=figure.axes, location="bottom", shrink=0.45, aspect=30, label=label)
    bar.locator = MaxNLocator(5, steps=[1, 2, 5, 10])
    return figure


def _label(ruler: Axis, axis: _Axis, most: int, *, shown: bool) -> None:
    """Put at most `most` ticks along one edge of a panel."""
    labels, of_units = axis.labels, axis.column == "number"
    if axis.numbered:
        ruler.set_major_locator(MaxNLocator(min(most, 16), integer=True, min_n_ticks=1))
    else:
        step = math.ceil(len(labels) / (most // 2 if of_units and len(labels) > most else most))
        ruler.set_ticks(range(0, len(labels), step), labels[::step])
        if isinstance(ruler, XAxis) and not of_units and max(map(len, labels)) * len(labels) > 2 * most:
            for text in ruler.get_ticklabels():
                text.set(rotation=60, ha="right", rotation_mode="anchor")
    if shown:
        ruler.set_label_text(axis.title)
    else:
        ruler.set_tick_params(label1On=False)


def _ranking(result: Record) -> Figure:
    rows, (value, label) = leaders(result), _quantity(result)
    sign, places = -1 if value == "contribution" else 1, np.arange(len(rows))
    figure, (axes,) = style.panels(0.9 + 0.215 * len(rows))
    colours = np.select([~rows["clear"], rows[value] > 0], [MUTED, CONTROL], ACCENT).tolist()
    axes.hlines(places, sign * rows["low"], sign * rows["high"], colors=colours, linewidth=1.6)
    axes.scatter(rows[value], places, 26, colours, zorder=3)
    axes.axvline(0, **GUIDE)
    style.rule_rows(axes)
    style.name_rows(axes, rows["label" if "label" in rows else "unit"])
    axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    return figure


def _screen(result: Record) -> Figure:
    table = result.tables["screen"]
    figure, (axes,) = style.panels(3.2)
    axes.axline((0, 0), slope=1, **GUIDE)
    style.verified(axes, table[["estimate", "effect"]].to_numpy(), table)
    axes.set(xlabel="Estimated effect", ylabel="Exact effect")
    axes.legend(loc="upper left", handletextpad=0.2)
    return figure
