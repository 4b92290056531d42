"""A model's edges as a [writers, readers] matrix, named and ordered as in EAP-IG and MIB."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lesion.data.circuits.edge_names import LOGITS, PORTS, Edge
from lesion.units import Kind, Target

Bools = NDArray[np.bool_]
Cell = tuple[int, int]
"""A writer and a reader, by their places in the matrix."""


@dataclass(frozen=True)
class EdgeGraph:
    """Writers are the input, and then each layer's heads and its MLP.

    Readers are each layer's queries, keys, values and MLP, and last the logits.
    """

    n_layers: int
    n_heads: int
    parallel: bool
    """Whether a layer's MLP reads the stream before its heads have written."""

    @cached_property
    def writers(self) -> list[str]:
        layers = (
            [*(f"a{layer}.h{head}" for head in range(self.n_heads)), f"m{layer}"]
            for layer in range(self.n_layers)
        )
        return ["input", *(name for names in layers for name in names)]

    @cached_property
    def readers(self) -> list[str]:
        layers = (
            [*(f"a{layer}.h{head}<{part}>" for part in "qkv" for head in range(self.n_heads)), f"m{layer}"]
            for layer in range(self.n_layers)
        )
        return [*(name for names in layers for name in names), "logits"]

    def writers_of(self, layer: int) -> slice:
        """Its heads, and then its MLP."""
        return slice(1 + layer * (self.n_heads + 1), 1 + (layer + 1) * (self.n_heads + 1))

    def readers_of(self, layer: int) -> slice:
        return slice(layer * (3 * self.n_heads + 1), (layer + 1) * (3 * self.n_heads + 1))

    def unit(self, writer: int | np.integer) -> Target:
        """The head or MLP that is this writer. It must not be the input."""
        layer, place = divmod(int(writer) - 1, self.n_heads + 1)
        return Target(layer, Kind.MLP_OUT) if place == self.n_heads else Target(layer, Kind.HEADS, place)

    @cached_property
    def nodes(self) -> NDArray[np.intp]:
        """[readers] the writer that each reader belongs to. The logits come after all writers."""
        within = np.array([*range(self.n_heads)] * 3 + [self.n_heads])
        layers = [self.writers_of(layer).start + within for layer in range(self.n_layers)]
        return np.concatenate([*layers, [len(self.writers)]])

    @cached_property
    def real(self) -> Bools:
        """[writers, readers] whether the writer comes before the reader."""
        layer, place = np.divmod(np.arange(len(self.writers) + 1) - 1, self.n_heads + 1)
        depth = 2 * layer + (place == self.n_heads) * (not self.parallel)
        real: Bools = depth[:-1, None] < depth[self.nodes]
        return real

    def cell(self, edge: Edge) -> Cell:
        writer, place = edge.writer, 3 * self.n_heads
        if edge.kind in PORTS:
            place = PORTS.index(edge.kind) * self.n_heads + (edge.index or 0)
        column = len(self.readers) - 1 if edge.kind is LOGITS else self.readers_of(edge.layer).start + place
        if writer is None:
            return 0, column
        return self.writers_of(writer.layer).start + (
            self.n_heads if writer.index is None else writer.index
        ), column

    def edge(self, writer: int, reader: int) -> Edge:
        (layer, place), source = divmod(reader, 3 * self.n_heads + 1), self.unit(writer) if writer else None
        if layer == self.n_layers:
            return Edge.to_logits(source)
        port, head = divmod(place, self.n_heads)
        return (
            Edge(layer, PORTS[port], head, writer=source)
            if port < 3
            else Edge(layer, Kind.MLP_OUT, writer=source)
        )

    def name(self, writer: int, reader: int) -> str:
        return f"{self.writers[writer]}->{self.readers[reader]}"

    def ranked(self, scores: NDArray[np.floating]) -> NDArray[np.intp]:
        """[edges] flat places in the matrix, from the highest score down."""
        places = np.flatnonzero(self.real)
        return places[np.argsort(-scores.ravel()[places], kind="stable")]

    def circuit(self, places: NDArray[np.intp]) -> Bools:
        """[writers, readers] those of these edges that lie on a path from the input to the logits."""
        writers, readers = np.divmod(places, len(self.readers))
        ends = [0, len(self.writers)]
        while True:
            inner = np.union1d(np.intersect1d(writers, self.nodes[readers]), ends)
            kept = np.isin(writers, inner) & np.isin(self.nodes[readers], inner)
            if kept.all():
                break
            writers, readers = writers[kept], readers[kept]
        mask = np.zeros_like(self.real)
        mask[writers, readers] = True
        return mask
