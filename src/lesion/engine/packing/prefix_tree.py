"""A batch of prompts as one flat row of distinct tokens: no padding, and each shared prefix once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.devices import send
from lesion.units import Place

Tags = Callable[[Example], Sequence[Hashable]]
"""A value for each of an example's first tokens. Tokens are shared only where their tags agree."""


@dataclass(frozen=True)
class Batch:
    """The N nodes of a prefix tree over S sequences of at most T tokens, from B examples.

    An example has several sequences when its answers have several tokens.
    """

    examples: Sequence[Example]
    tokens: Tensor
    """[N] token ids."""
    positions: Tensor
    """[N] each node's position in its sequences."""
    sequences: Tensor
    """[N] the first sequence that holds each node."""
    owners: Tensor
    """[N] the example of that sequence, as an index into `examples`."""
    grid: Tensor
    """[S, T] the node at each position. Cells past a sequence's end are never read."""
    reads: Tensor
    """[R] the nodes whose logits are needed. The first B predict each example's next token."""
    read_index: dict[tuple[int, Tokens], int]
    """(example, the part of an answer already seen) → place in `reads`."""
    energy_reads: Tensor
    """[E] the places in `reads` where energies are read, example by example."""
    _places: dict[Place, Tensor] = field(default_factory=dict)

    def by_node(self, values: Callable[[Example], Sequence[int]]) -> Tensor:
        """[N] from a number for each of an example's `length` positions."""
        width = self.grid.shape[1]
        rows = [list(values(example)) for example in self.examples]
        table = send([row + [0] * (width - len(row)) for row in rows], self.tokens.device)
        return table[self.owners, self.positions]

    def inside(self, place: Place) -> Tensor:
        """[N] whether each node is in the place. Nodes must be shared only where that agrees."""
        if place not in self._places:
            table = torch.zeros(len(self.examples), self.grid.shape[1], dtype=torch.bool)
            for row, example in zip(table, self.examples, strict=True):
                row[example.positions(place)] = True
            self._places[place] = send(table, self.tokens.device)[self.owners, self.positions]
        return self._places[place]

    def downstream(self, marked: Tensor) -> Tensor:
        """[N] → [N]: the marked nodes, and all that follow one in a sequence."""
        return marked[self.grid].cumsum(1)[self.sequences, self.positions] > 0

    def nodes_of(self, owner: int, place: Place) -> Tensor:
        """The nodes of one example at a place, along its first sequence."""
        first = sum(len(example.stems) for example in self.examples[:owner])
        return self.grid[first, self.examples[owner].positions(place)]


class View:
    """The A nodes that a pass computes, laid out for attention as S sequences of at most Q queries.

    Keys always cover whole sequences, so a view of the late nodes still sees the early ones.
    """

    def __init__(self, batch: Batch, nodes: Tensor | None = None) -> None:
        """`nodes` is in rising order. None is all of them."""
        self.batch, self.nodes = batch, nodes
        self.masks: dict[object, Tensor] = {}
        self.causal: dict[object, bool] = {}
        """These two hold what attention has worked out for this view, by its rule."""
        if nodes is None:
            self.key_grid = self._query_grid = batch.grid
            sequences, slots = batch.sequences, batch.positions
        else:
            # Nodes are numbered sequence by sequence, so each sequence's nodes are next to each other.
            used, sequences, counts = batch.sequences[nodes].unique_consecutive(
                return_inverse=True, return_counts=True
            )
            rows = torch.arange(len(nodes), device=nodes.device)
            slots = rows - (counts.cumsum(0) - counts)[sequences]
            self.key_grid = batch.grid[used, : int(batch.positions[nodes].max()) + 1]
            self._query_grid = rows.new_zeros(len(used), int(counts.max()))
            self._query_grid[sequences, slots] = rows
        self._sequences = sequences
        self._cells = sequences * self._query_grid.shape[1] + slots
        self._rectangular = len(self._cells) == self._query_grid.numel()

    def rows(self, values: Tensor) -> Tensor:
        """[N, ...] → [A, ...]."""
        return values if self.nodes is None else values[self.nodes.to(values.device)]

    def queries(self, rows: Tensor) -> Tensor:
        """[A, ...] → [S, Q, ...]. Spare cells repeat the first row."""
        cells = rows if self._rectangular else rows.index_select(0, self._query_grid.flatten())
        return torch.unflatten(cells, 0, self._query_grid.shape)

    def keys(self, values: Tensor) -> Tensor:
        """[N, ...] → [S, T, ...]."""
        if self.nodes is None:
            return self.queries(values)
        return torch.unflatten(values.index_select(0, self.key_grid.flatten()), 0, self.key_grid.shape)

    def at_nodes(self, grid: Tensor) -> Tensor:
        """[S, T, ...] → [A, ...]."""
        return grid[self._sequences, self.rows(self.batch.positions)]

    def flat(self, grid: Tensor) -> Tensor:
        """[S, Q, ...] → [A, ...]."""
        cells = grid.flatten(0, 1)
        return cells if self._rectangular else cells.index_select(0, self._cells)


def pack(examples: Sequence[Example], device: torch.device, tags: Tags = lambda _: ()) -> Batch:
    """Lay examples out as a prefix tree."""
    index: dict[tuple[int, int, Hashable], int] = {}
    nodes: list[tuple[int, int, int, int]] = []
    paths: list[list[int]] = []
    read_nodes: dict[tuple[int, Tokens], int] = {}
    earlier: list[list[int]] = []
    for owner, example in enumerate(examples):
        labels, given = tags(example), example.context + example.after
        for stem in example.stems:
            path: list[int] = []
            for position, (token, tag) in enumerate(zip_longest(given + stem, labels)):
                node = index.setdefault((path[-1] if path else -1, token, tag), len(nodes))
                if node == len(nodes):
                    nodes.append((token, position, len(paths), owner))
                path.append(node)
            paths.append(path)
            for seen, node in enumerate(path[len(given) - 1 :]):
                read_nodes[owner, stem[:seen]] = node
        earlier.append([path[p] for p in example.energy_positions if p < len(given) - 1])

    longest = max(map(len, paths))
    keys = sorted(read_nodes, key=lambda key: bool(key[1]))
    reads, energy_reads = [read_nodes[key] for key in keys], list[int]()
    for owner, (example, before) in enumerate(zip(examples, earlier, strict=True)):
        energy_reads += range(len(reads), len(reads) + len(before))
        energy_reads += [owner] * (len(example.energy_positions) - len(before))
        reads += before
    tokens, positions, sequences, owners = send(nodes, device).T.contiguous()
    return Batch(
        examples=examples,
        tokens=tokens,
        positions=positions,
        sequences=sequences,
        owners=owners,
        grid=send([path + [0] * (longest - len(path)) for path in paths], device),
        reads=send(reads, device),
        read_index={key: place for place, key in enumerate(keys)},
        energy_reads=send(energy_reads, device),
    )


def unshared(example: Example) -> Sequence[Hashable]:
    """Tags that give every example its own nodes."""
    return [example.row] * len(example.context)
