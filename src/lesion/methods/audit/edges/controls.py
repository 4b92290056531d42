"""Random sets of edges to compare a circuit with."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from lesion.data.circuits.edge_names import LOGITS, PORTS, Edge, nodes_of
from lesion.data.circuits.edges import EdgeGraph
from lesion.methods.audit.ablator import RANDOM_SETS
from lesion.methods.common.controls import Controls
from lesion.stats.seeds import stream
from lesion.units import Kind, Target


class EdgeControls(Controls):
    """Edges that are wired like `edges`, through other heads of the same layers.

    Edges that were drawn one by one would form no path, and so be too easy to beat. Where the copy of an edge
    is in the circuit, as between two MLPs, an outside edge of its kind from the nearest layers stands in.
    """

    def __init__(self, graph: EdgeGraph, edges: Sequence[Edge], circuit: Sequence[Edge], seed: int) -> None:
        self._graph, self._seed, self._outside = graph, seed, graph.real.copy()
        for edge in circuit:
            self._outside[graph.cell(edge)] = False
        self._used = {unit for unit in nodes_of(circuit) if unit.kind is Kind.HEADS}
        self.sets = [[*self._draw(edges, stream(seed, "controls", draw))] for draw in range(RANDOM_SETS)]
        self.mismatched, self.short = 0, len(edges) - len(self.sets[0])

    def _other_heads(self, edges: Sequence[Edge], rng: np.random.Generator) -> dict[Target | None, Target]:
        """Another head of its layer for each that the edges touch: from outside the circuit, while any is."""
        touched, found = defaultdict[int, list[Target]](list), dict[Target | None, Target]()
        for head in (unit for unit in nodes_of(edges) if unit.kind is Kind.HEADS):
            touched[head.layer].append(head)
        for layer, heads in touched.items():
            pool = [Target(layer, Kind.HEADS, int(index)) for index in rng.permutation(self._graph.n_heads)]
            chosen = sorted(pool, key=self._used.__contains__)[: len(heads)]
            found |= zip(heads, (chosen[index] for index in rng.permutation(len(heads))), strict=True)
        return found

    def _draw(self, edges: Sequence[Edge], rng: np.random.Generator) -> Iterator[Target]:
        graph, heads, free = self._graph, self._other_heads(edges, rng), self._outside.copy()
        for edge in edges:
            reader = heads.get(edge.reader, edge)
            cell = graph.cell(replace(edge, index=reader.index, writer=heads.get(edge.writer, edge.writer)))
            if not free[cell]:
                blocks = (block for block in _nearest(graph, _block(edge)) if free[block].any())
                if (block := next(blocks, None)) is None:
                    return
                row, column = rng.choice(np.argwhere(free[block])).tolist()
                cell = block[0].start + row, block[1].start + column
            free[cell] = False
            yield replace(graph.edge(*cell), at=edge.at)


_Block = tuple[tuple[Kind, int], tuple[Kind, int]]
"""The kind and the layer of some edges' writers, and of their readers."""


def _block(edge: Edge) -> _Block:
    writer = (edge.writer.kind, edge.writer.layer) if edge.writer else (Kind.RESID_PRE, 0)
    return writer, (edge.kind, 0 if edge.kind is LOGITS else edge.layer)


@cache
def _nearest(graph: EdgeGraph, own: _Block) -> list[tuple[slice, slice]]:
    """The blocks of the matrix: first those with the same kinds of ends, and among those the nearest."""
    rows, columns = {(Kind.RESID_PRE, 0): slice(0, 1)}, {(LOGITS, 0): slice(len(graph.readers) - 1, None)}
    for layer in range(graph.n_layers):
        writers, readers, n = graph.writers_of(layer), graph.readers_of(layer), graph.n_heads
        rows[Kind.HEADS, layer] = slice(writers.start, writers.stop - 1)
        rows[Kind.MLP_OUT, layer] = slice(writers.stop - 1, writers.stop)
        for port, start in zip(PORTS, range(readers.start, readers.stop, n), strict=False):
            columns[port, layer] = slice(start, start + n)
        columns[Kind.MLP_OUT, layer] = slice(readers.stop - 1, readers.stop)

    def distance(block: _Block) -> tuple[int, int]:
        ends = list(zip(block, own, strict=True))
        return sum(a[0] is not b[0] for a, b in ends), sum(abs(a[1] - b[1]) for a, b in ends)

    blocks = sorted(((row, column) for row in rows for column in columns), key=distance)
    return [(rows[row], columns[column]) for row, column in blocks]
