"""A circuit of edges as SVG, with the input at the bottom and the logits at the top."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from markupsafe import Markup

from lesion.data.circuits.edges import Bools, EdgeGraph
from lesion.report.style import ACCENT, CONTROL, GREEN, INK, MUTED
from lesion.stats.bootstrap import Floats

WIDTH, MOST_EDGES = 912, 700
BOX = 58, 26
_LEFT, _MLPS, _ROW, _LEGEND = 16, 110, 62, 30


@dataclass(frozen=True)
class Diagram:
    """The three masks and the two scores are [writers, readers]. Nodes are numbered as writers."""

    graph: EdgeGraph
    circuit: Bools
    backups: Bools
    clear: Bools
    """Whether an edge's sign is known."""
    scores: Floats
    backup_units: frozenset[str]
    words: tuple[str, str] = "sign unclear", "backup"
    """What the key calls the edges that are not `clear`, and the `backups`."""

    @cached_property
    def edges(self) -> list[tuple[int, int]]:
        """The weakest first, so that the strongest are drawn on top."""
        strongest = self.graph.ranked(np.abs(self.scores))
        shown = strongest[self.circuit.flat[strongest]][:MOST_EDGES][::-1]
        return [divmod(int(place), self.scores.shape[1]) for place in shown]

    @cached_property
    def _backups(self) -> list[tuple[int, int]]:
        """Those from a unit that the picture has anyway, or from a backup."""
        writers = {0, *(writer for writer, _ in self.edges)}
        found = ((int(writer), int(reader)) for writer, reader in np.argwhere(self.backups))
        return [edge for edge in found if edge[0] in writers or self.name(edge[0]) in self.backup_units]

    def name(self, node: int) -> str:
        return {0: "input", len(self.graph.writers): "logits"}.get(node) or str(self.graph.unit(node))

    def is_head(self, node: int) -> bool:
        return 0 < node < len(self.graph.writers) and self.graph.unit(node).index is not None

    @cached_property
    def places(self) -> dict[int, tuple[float, float]]:
        """Each node's centre. A layer's heads share a row, and its MLP stands above it on the right."""
        ends = {end for w, r in (*self.edges, *self._backups) for end in (w, int(self.graph.nodes[r]))}
        rows: dict[int, list[int]] = {}
        for node in sorted(ends | {0, len(self.graph.writers)}, reverse=True):
            rows.setdefault((node - 1) // (self.graph.n_heads + 1), []).append(node)
        places, y, room = {}, _LEGEND + BOX[1] / 2 + 8 - _ROW, WIDTH - _LEFT - _MLPS
        for number, (layer, nodes) in enumerate(rows.items()):
            y, heads = y + _ROW, [node for node in reversed(nodes) if self.is_head(node)]
            if not 0 <= layer < self.graph.n_layers:
                places[nodes[0]] = WIDTH / 2, y
            elif not self.is_head(nodes[0]):
                # Staggered, so that an edge between two MLPs does not hide behind a third.
                places[nodes[0]] = WIDTH - _MLPS / 2 + (-18, 18)[number % 2], y - 16 * bool(heads)
            for start in range(0, len(heads), most := room // (BOX[0] + 4)):
                line, y = heads[start : start + most], y + (BOX[1] + 10) * bool(start)
                step = room / len(line)
                shift = (step - BOX[0]) * 0.3 * (-1, 0.4, 1, -0.4)[number % 4]
                places |= {node: (_LEFT + step * (i + 0.5) + shift, y) for i, node in enumerate(line)}
        return places

    @property
    def height(self) -> float:
        return self.places[0][1] + BOX[1]

    def _curve(self, writer: int, reader: int) -> str:
        node, port = int(self.graph.nodes[reader]), self.graph.readers[reader][-2]
        (x, y), (to_x, to_y) = self.places[writer], self.places[node]
        to_x += ("qkv".index(port) - 1) * BOX[0] / 3 if self.is_head(node) else 0
        y, to_y = y - BOX[1] / 2, to_y + BOX[1] / 2
        pull = max((y - to_y) / 2.5, 24)
        return f"M{x:.0f} {y:.0f}C{x:.0f} {y - pull:.0f} {to_x:.0f} {to_y + pull:.0f} {to_x:.0f} {to_y:.0f}"

    def _paths(self) -> Iterator[Markup]:
        path = Markup(
            '<path class="edge n{} n{}" d="{}" stroke="{}" stroke-width="{:.2f}" opacity="{:.2f}"{}>'
            "<title>{}</title></path>"
        )
        largest, backups = float(np.abs(self.scores).max()) or 1, set(self._backups)
        for edge in dict.fromkeys([*self.edges, *self._backups]):
            strength = (abs(self.scores[edge]) / largest) ** 0.5
            colour = (CONTROL if self.scores[edge] > 0 else ACCENT) if self.clear[edge] else MUTED
            look = colour, 0.4 + 6 * strength, min(0.14 + 1.6 * strength, 0.9), Markup()
            if edge in backups:
                look = GREEN, max(look[1], 1.1), 0.75, Markup(' stroke-dasharray="5 3"')
            ends = edge[0], self.graph.nodes[edge[1]]
            yield path.format(*ends, self._curve(*edge), *look, self.graph.name(*edge))

    def _boxes(self) -> Iterator[Markup]:
        box = Markup('<rect x="{:.0f}" y="{:.0f}" width="{}" height="{}" rx="5" fill="{}" stroke="{}"/>')
        text = Markup('<text x="{:.0f}" y="{:.0f}" font-size="{}" fill="{}">{}</text>')
        for node, (x, y) in self.places.items():
            name, head = self.name(node), self.is_head(node)
            fill, line = (
                ("#dcf3ee", GREEN) if name in self.backup_units else ("#fff" if head else "#eef0f3", INK)
            )
            yield box.format(x - BOX[0] / 2, y - BOX[1] / 2, *BOX, fill, line)
            yield text.format(x, y + (1 if head else 4), 12, INK, name)
            for place, port in enumerate("qkv" * head):
                yield text.format(x + (place - 1) * BOX[0] / 3, y + 10, 8, MUTED, port)

    def svg(self) -> Markup:
        entry = Markup(
            '<path d="M{0} 14h26" stroke="{1}" stroke-width="2.5" stroke-dasharray="{2}"/>'
            '<text x="{3}" y="18" font-size="12" fill="{4}" text-anchor="start">{5}</text>'
        )
        looks = (CONTROL, "none"), (ACCENT, "none"), (MUTED, "none"), (GREEN, "5 3")
        places = 16, 106, 212, 268 + 6 * len(self.words[0])
        key = (
            entry.format(x, *look, x + 32, INK, label)
            for x, look, label in zip(places, looks, ("helps", "opposes", *self.words), strict=True)
        )
        return Markup(
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {:.0f}" role="img" fill="none" '
            'font-family="Arial, sans-serif" text-anchor="middle" style="background: #fff">{}</svg>'
        ).format(WIDTH, self.height, _lines([*key, *self._paths(), *self._boxes()]))


def _lines(parts: Iterable[Markup]) -> Markup:
    return Markup("\n").join(parts)
