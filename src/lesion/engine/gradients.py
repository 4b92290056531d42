"""First-order estimates for all heads at once.

Each head of each example gets a gate g, and outputs `a + g · (replacement − a)`. At g = 0 the pass is
unchanged, and the gradient with respect to g estimates the effect of going to g = 1, the ablation.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.examples import Example
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.edits import INTACT, Edits, Replacement, Resample, points_with
from lesion.engine.layout import Block, pack, unshared
from lesion.engine.readout import Readout
from lesion.engine.replacements import Replacer
from lesion.engine.runner import START, Runner, Trace
from lesion.progress import SILENT, Progress
from lesion.stats.seeds import stream
from lesion.targets import Kind, Point


def estimate_energies(
    runner: Runner,
    examples: Sequence[Example],
    base: Edits,
    replacement: Replacement,
    *,
    draws: int,
    seed: int,
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """Estimate the energy of ablating each head, intact and under `base`: [2, layers, heads, examples].

    The energy of a small change d in the logits is dᵀFd, with F the Fisher matrix of the intact
    distribution. For a random v with covariance F, (v · d)² has that mean, and one backward pass gives
    v · d for every head. Both states use the same v, so much of the noise cancels in their ratio.
    """
    model = runner.model
    energies = np.zeros((2, model.n_layers, model.n_heads, len(examples)))
    for indices, block in graph_blocks(runner, examples, progress):
        gated, rows = _Gated(runner, block, replacement, base), len(indices)
        # The second pass reuses the first one's layers, and their graph, up to the first edit.
        states = [gated.forward(INTACT), gated.forward(base, start=min(edit.target.point for edit in base))]
        probabilities = states[0][:rows].detach().softmax(-1)
        for draw in range(draws):
            direction = torch.zeros_like(states[0])
            direction[:rows] = fisher_direction(probabilities, block.examples, seed, draw)
            for state in range(2):
                (slopes,) = torch.autograd.grad(states[state], gated.gates, direction, retain_graph=True)
                energies[state][..., indices] += _by_head(slopes) ** 2 / draws
        del gated, states  # Free this block's graph before the next is built.
    return energies


def direct_effects(
    runner: Runner, examples: Sequence[Example], replacement: Replacement, progress: Progress = SILENT
) -> NDArray[np.float64]:
    """First-order change in the answer's score from ablating each head: [layers, heads, examples].

    Only the path from the head straight to the logits counts, so later layers cannot mask the effect.
    It is negative for a head that writes the answer.
    """
    model = runner.model
    effects = np.zeros((model.n_layers, model.n_heads, len(examples)))
    for indices, block in graph_blocks(runner, examples, progress):
        gated = _Gated(runner, block, replacement, INTACT)
        logits = gated.forward(INTACT, direct=True)
        with torch.enable_grad():
            score = Readout(block, logits).answer_score(logits).sum()
        effects[..., indices] = _by_head(torch.autograd.grad(score, gated.gates)[0])
    return effects


def graph_blocks(
    runner: Runner, examples: Sequence[Example], progress: Progress, kept: Collection[Point] = ()
) -> Iterator[tuple[list[int], Block]]:
    """Blocks that leave room for a backward pass, each with its indices into `examples`."""
    blocks = split_blocks(runner, examples, gradients=True, kept=kept)
    for indices in progress.track(blocks, len(blocks)):
        release_memory()
        # A shared token would mix the gradients of the examples that share it.
        yield indices, pack([examples[i] for i in indices], runner.model.device, unshared)


class _Gated:
    """Passes over one block whose logits depend on `gates`, which is [layers, examples, heads]."""

    def __init__(self, runner: Runner, block: Block, replacement: Replacement, base: Edits) -> None:
        model = runner.model
        self._runner, self._block, self._replacement, self._trace = runner, block, replacement, Trace()
        self._points = model.points(Kind.HEADS)
        donated = points_with(base, Resample).union(self._points if replacement == Resample() else ())
        self._replacer = Replacer(runner, block, donated)
        shape = (model.n_layers, len(block.examples), model.n_heads)
        self.gates = torch.zeros(shape, device=model.device, requires_grad=True)

    def forward(self, edits: Edits, *, start: Point = START, direct: bool = False) -> Tensor:
        taps = self._replacer.taps(edits)
        for point in self._points:
            taps.edits[point].append(partial(self._gate, point))
        with torch.enable_grad():
            return self._runner.forward(self._block, taps, trace=self._trace, start=start, direct=direct)

    def _gate(self, point: Point, heads: Tensor, nodes: Tensor | None) -> Tensor:
        step = self._replacer.values(self._replacement, point, heads) - heads.detach()
        return heads + (self.gates[point.layer, self._block.owners, :, None] * step).to(heads.dtype)


def fisher_direction(probabilities: Tensor, examples: Sequence[Example], seed: int, draw: int) -> Tensor:
    """[B, vocabulary] random vectors with covariance diag(p) − p pᵀ."""
    size = probabilities.shape[1]
    bits = [stream(seed, f"signs {draw}", e.row).integers(2, size=size, dtype=np.int8) for e in examples]
    scaled = probabilities.sqrt() * torch.from_numpy(2 * np.stack(bits) - 1).to(probabilities.device)
    return scaled - probabilities * scaled.sum(-1, keepdim=True)


def _by_head(slopes: Tensor) -> NDArray[np.float64]:
    return slopes.permute(0, 2, 1).cpu().double().numpy()
