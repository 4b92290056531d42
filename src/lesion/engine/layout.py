"""A block of prompts as one flat row of distinct tokens: no padding, and each shared prefix once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from lesion.data.examples import Example, Tokens

Tags = Callable[[Example], Sequence[Hashable]]
"""One value for each token of an example's context. Tokens are shared only where their tags agree."""


@dataclass(frozen=True)
class Block:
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
    """[R] the nodes whose logits are needed. The first B are the examples' last context tokens."""
    read_index: dict[tuple[int, Tokens], int]
    """(example, tokens after its context) → place in `reads`."""

    @property
    def rectangular(self) -> bool:
        """Whether the flat row is just the grid, row after row."""
        return self.grid.numel() == len(self.tokens)

    def to_grid(self, flat: Tensor) -> Tensor:
        """[N, ...] → [S, T, ...]."""
        cells = flat if self.rectangular else flat.index_select(0, self.grid.flatten())
        return torch.unflatten(cells, 0, self.grid.shape)

    def to_flat(self, grid: Tensor) -> Tensor:
        """[S, T, ...] → [N, ...]."""
        cells = grid.flatten(0, 1)
        if self.rectangular:
            return cells
        return cells.index_select(0, self.sequences * self.grid.shape[1] + self.positions)


def pack(examples: Sequence[Example], device: torch.device, tags: Tags = lambda _: ()) -> Block:
    """Lay examples out as a prefix tree."""
    index: dict[tuple[int, int, Hashable], int] = {}
    nodes: list[tuple[int, int, int, int]] = []
    paths: list[list[int]] = []
    read_nodes: dict[tuple[int, Tokens], int] = {}
    for owner, example in enumerate(examples):
        own_tags = tags(example)
        for stem in example.stems:
            path: list[int] = []
            for position, (token, tag) in enumerate(zip_longest(example.context + stem, own_tags)):
                node = index.setdefault((path[-1] if path else -1, token, tag), len(nodes))
                if node == len(nodes):
                    nodes.append((token, position, len(paths), owner))
                path.append(node)
            paths.append(path)
            for seen, node in enumerate(path[len(example.context) - 1 :]):
                read_nodes[owner, stem[:seen]] = node

    longest = max(map(len, paths))
    reads = sorted(read_nodes, key=lambda key: bool(key[1]))
    tokens, positions, sequences, owners = torch.tensor(nodes, device=device).T.contiguous()
    return Block(
        examples=examples,
        tokens=tokens,
        positions=positions,
        sequences=sequences,
        owners=owners,
        grid=torch.tensor([path + [0] * (longest - len(path)) for path in paths], device=device),
        reads=torch.tensor([read_nodes[key] for key in reads], device=device),
        read_index={key: place for place, key in enumerate(reads)},
    )


def unshared(example: Example) -> Sequence[Hashable]:
    """Tags that give every example its own nodes."""
    return [example.row] * len(example.context)
