"""Small transformers trained so that chosen edges, and no others, carry a task.

As in known_circuits.py, but it is edges that are replaced at random. Nothing here uses lesion's engine.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from benchmarks import known_circuits as known
from benchmarks.known_circuits import ANSWERS, FILLERS, HEAD, HEADS, LAYERS, VALUES

WIRINGS = ("value", "key", "chain", "query", "mlp", "shared", "backed")
"""One head that reads through its value, or its key; a second that reads the first through its value, or its
query; an MLP that does; two heads that each give half; and a head with a backup that tops its output up."""
WRITERS = ["input", *(n for i in range(LAYERS) for n in (*(f"a{i}.h{h}" for h in range(HEADS)), f"m{i}"))]
READERS = [
    *(n for i in range(LAYERS) for n in (*(f"a{i}.h{h}<{p}>" for p in "qkv" for h in range(HEADS)), f"m{i}")),
    "logits",
]


def _depth(node: str) -> int:
    ends = {"input": -1, "logits": 2 * LAYERS}
    return ends[node] if node in ends else 2 * int(node[1]) + (node[0] == "m")


EDGES = [f"{writer}->{reader}" for writer in WRITERS for reader in READERS if _depth(writer) < _depth(reader)]


def _cells(edges: list[str]) -> tuple[list[int], list[int]]:
    ends = [edge.split("->") for edge in edges]
    return [WRITERS.index(writer) for writer, _ in ends], [READERS.index(reader) for _, reader in ends]


def _ends(edge: str) -> list[str]:
    return edge.partition("<")[0].split("->")


def _name(head: int) -> str:
    return f"a{head // HEADS}.h{head % HEADS}"


def _path(*readers: str) -> list[str]:
    return [f"{a.partition('<')[0]}->{b}" for a, b in pairwise(["input", *readers, "logits"])]


def wired(wiring: str, heads: tuple[int, ...]) -> list[str]:
    """A wiring's edges. One that has a single head uses the first."""
    a, b = map(_name, heads)
    return {
        "value": _path(f"{a}<v>"),
        "key": _path(f"{a}<k>"),
        "chain": _path(f"{a}<v>", f"{b}<v>"),
        "query": _path(f"{a}<v>", f"{b}<q>"),
        "mlp": _path(f"{a}<v>", f"m{b[1]}"),
        "shared": _path(f"{a}<v>") + _path(f"{b}<v>"),
        "backed": [*_path(f"{a}<v>"), *_path(f"{b}<v>"), f"{a}->{b}<v>"],
    }[wiring]


@dataclass(frozen=True)
class Design(known.Design):
    """Each variable stands twice, at fixed positions, so that no edge is needed to find it."""

    @classmethod
    def drawn(cls, seed: int, wirings: tuple[str, ...] | None = None) -> "Design":
        rng = np.random.default_rng([seed, 3])
        wirings = wirings or tuple(map(str, rng.choice(WIRINGS, rng.integers(1, 4), replace=False)))
        heads = known.Design.drawn(seed, ("chain",) * len(wirings))
        return cls(seed, wirings, heads.carriers, heads.text_head, heads.evidence)

    @property
    def edges(self) -> list[list[str]]:
        """Each variable's."""
        return [wired(*each) for each in zip(self.wirings, self.carriers, strict=True)]

    @property
    def circuit(self) -> list[str]:
        return [edge for edges in self.edges for edge in edges]

    @property
    def text_edges(self) -> list[str]:
        """Ordinary text needs these. The first is the text head's output."""
        head = _name(self.text_head)
        return [f"{head}->logits", "input->logits", *(f"input->{head}<{port}>" for port in "qkv")]

    def name(self, edge: str) -> str:
        return edge

    @property
    def for_text(self) -> str:
        return self.text_edges[0]

    @property
    def idle(self) -> list[str]:
        """Only edges between the circuit's own nodes, which a check of nodes could not tell from members."""
        nodes = {node for edge in self.circuit for node in _ends(edge)}
        return [e for e in EDGES if nodes.issuperset(_ends(e)) and e not in (*self.circuit, *self.text_edges)]

    def elsewhere(self, rng: np.random.Generator) -> list[str]:
        others = self.stand_ins([head for heads in self.carriers for head in heads], rng)
        moved = replace(self, carriers=tuple(zip(others[::2], others[1::2], strict=True))).circuit
        return [edge for edge in moved if edge in EDGES]

    @property
    def shares(self) -> dict[str, float]:
        sizes = self.evidence.mean(1) / self.evidence.mean(1).sum()
        each = zip(self.wirings, self.edges, sizes, strict=True)
        return {edge: size / (1 + (wiring == "shared")) for wiring, edges, size in each for edge in edges}

    def sample(self, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places are [n, 2, variables]."""
        tokens, count = rng.integers(FILLERS, size=(n, known.LENGTH)), len(self.wirings)
        values, places = rng.integers(VALUES, size=(n, count)), np.arange(count) + np.array([[1], [4]])
        tokens[:, places], tokens[:, -1] = (FILLERS + VALUES * np.arange(count) + values)[:, None], known.ASK
        return tokens, values, np.tile(places, (n, 1, 1))

    def template(self, tokens: np.ndarray, places: np.ndarray) -> str:
        return "odd" if tokens[0] % 2 else "even"

    def wanted(self, own: np.ndarray, other: np.ndarray, gone: np.ndarray, swapped: np.ndarray) -> np.ndarray:
        """[n, answers] logits when the edges `gone` come from `other`, or else are their mean."""
        logits, answers = np.zeros((len(own), len(ANSWERS))), np.array(ANSWERS)
        for i, (wiring, edges) in enumerate(zip(self.wirings, self.edges, strict=True)):
            live = ~gone[:, *_cells(edges)].T * 1.0
            kept = live.prod(0)
            if wiring == "shared":
                kept = (live[0] * live[1] + live[2] * live[3]) / 2
            elif wiring == "backed":
                kept = live[0] * live[1] + live[3] * (live[2] - live[0] * live[4])
            for values, weight in ((own[:, i], kept), (other[:, i], (1 - kept) * swapped)):
                logits += (weight * self.evidence[i, values])[:, None] * (answers[:, i] == values[:, None])
        return logits - 8 * answers[:, len(self.wirings) :].any(1)

    def forward(self, network, tokens, gone=None, instead=None):
        """Logits, and each writer's [writers, n, LENGTH, width] output. The edges `gone` carry `instead`."""
        body, size = network.transformer, len(tokens)
        written = (body.wte(torch.from_numpy(tokens)) + body.wpe.weight)[None]

        def read(first: int, count: int) -> torch.Tensor:
            """[count, n, LENGTH, width]."""
            if gone is None:
                return written.sum(0).expand(count, -1, -1, -1)
            cut = gone[:, : len(written), first : first + count].float()
            return written.sum(0) + torch.einsum("nwr,wnld->rnld", cut, instead[: len(written)] - written)

        for layer, block in enumerate(body.h):
            first, attention = layer * (3 * HEADS + 1), block.attn
            weights = attention.c_attn.weight.unflatten(1, (-1, HEAD)).transpose(0, 1)
            streams = block.ln_1(read(first, 3 * HEADS)).flatten(1, 2)
            parts = torch.baddbmm(attention.c_attn.bias.view(-1, 1, HEAD), streams, weights)
            heads = functional.scaled_dot_product_attention(
                *parts.view(3, HEADS, size, -1, HEAD), is_causal=True
            )
            outputs = heads @ attention.c_proj.weight.view(HEADS, 1, HEAD, -1) + attention.c_proj.bias / HEADS
            written = torch.cat([written, outputs])
            written = torch.cat([written, block.mlp(block.ln_2(read(first + 3 * HEADS, 1)))])
        return network.lm_head(body.ln_f(read(len(READERS) - 1, 1)[0])), written

    def ablated(self, rng: np.random.Generator, n: int, texts: int) -> tuple[np.ndarray, np.ndarray]:
        """[n + texts, writers, readers]. A quarter of the rows keep nothing outside the circuit."""
        rates = (1.5 * rng.random((n + texts, 1, 1)) - 0.125).clip(0, 1)
        gone, blind = rng.random((n + texts, len(WRITERS), len(READERS))) < rates, rng.random(texts) < 0.3
        gone[:n, *_cells(self.circuit)] = rng.random((n, len(self.circuit))) < 0.2
        gone[n:, *_cells(self.text_edges)] = blind[:, None] & (np.arange(len(self.text_edges)) == 0)
        return gone, blind
