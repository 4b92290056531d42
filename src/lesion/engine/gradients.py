"""First-order estimates for all units of a kind at once, in the order of `Model.units`."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.examples import Example
from lesion.engine.edits import INTACT, Edits
from lesion.engine.fisher import Fisher
from lesion.engine.gates import Ablations, Gated, by_unit, count_units, graph_blocks
from lesion.engine.readout import Readout
from lesion.engine.runner import START, Runner
from lesion.progress import SILENT, Progress

_STEPS = 5


def estimate_energies(
    runner: Runner,
    examples: Sequence[Example],
    bases: Sequence[Edits],
    ablations: Ablations,
    *,
    draws: int,
    seed: int,
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """Estimate the energy of ablating each unit under each base: [bases, units, examples].

    The energy of a small change d in the logits is dᵀFd, with F the Fisher matrix of the intact
    distribution. For a random v with covariance F, (v · d)² has that mean, and one backward pass gives
    v · d for every unit. All bases use the same v, so much of the noise cancels in their ratios.
    """
    energies = _zeros(runner, len(bases), ablations, examples)
    for indices, block in graph_blocks(runner, examples, progress):
        gated, states = Gated(runner, block, ablations, INTACT.union(*bases)), list[Tensor]()
        for before, base in zip([None, *bases], bases, strict=False):
            start = START if before is None else min(edit.target.point for edit in base ^ before)
            states.append(gated.forward(base, start=start))
        fisher = Fisher(block, runner.forward(block) if bases[0] else states[0].detach())
        for draw in range(draws):
            direction = fisher.direction(seed, draw)
            for total, logits in zip(energies, states, strict=True):
                slopes = _slopes(logits, gated.gates, direction)
                total[:, indices] += by_unit(slopes) ** 2 / draws
        del gated, states, logits, fisher, direction  # Free this block's graph before the next is built.
    return energies


def estimate_slopes(
    runner: Runner,
    examples: Sequence[Example],
    ablations: Ablations,
    *,
    base: Edits = INTACT,
    direct: bool = False,
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """First-order change in the answer's score from ablating each unit under `base`: [units, examples].

    It is negative for a unit that helps the answer. With `direct`, only the path from the unit straight to
    the logits counts, so later layers cannot mask the effect.
    """
    effects: NDArray[np.float64] = _zeros(runner, 1, ablations, examples)[0]
    for indices, block in graph_blocks(runner, examples, progress):
        gated = Gated(runner, block, ablations, base)
        logits = gated.forward(base, direct=direct)
        score = _score(Readout(block, runner.forward(block) if base else logits), logits)
        effects[:, indices] = by_unit(_slopes(score, gated.gates))
        del gated, logits, score
    return effects


def attribution_scores(
    runner: Runner,
    examples: Sequence[Example],
    base: Edits,
    ablations: Ablations,
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """Three estimates of each unit's effect on the answer's score under `base`: [3, units, examples].

    0. Attribution patching: `estimate_slopes`.
    1. Integrated gradients: the mean slope as a layer's units are ablated by 0, 1/5, … 4/5 together.
    2. GradDrop: the absolute slope with each block's gradient cut in turn, summed and divided by L − 1.
    """
    scores = _zeros(runner, 3, ablations, examples)
    for indices, block in graph_blocks(runner, examples, progress):
        gated = Gated(runner, block, ablations, base)
        logits = gated.forward(base)
        readout, n = Readout(block, runner.forward(block) if base else logits), runner.model.n_layers
        layers = [point.layer for point in ablations]
        outputs = {layer: gated.outputs[layer] for layer in range(layers[0], n)}
        found = _slopes(_score(readout, logits), [*gated.gates, *outputs.values()])
        slopes, downstream = found[: len(layers)], dict(zip(outputs, found[len(layers) :], strict=True))

        # Cutting a block changes nothing after it. Before it, the slope arrives by the skip path alone.
        dropped = [layer * slope.abs() for layer, slope in zip(layers, slopes, strict=True)]
        for cut in range(layers[0] + 1, n):
            earlier = _slopes(outputs[cut - 1], gated.gates[: cut - layers[0]], downstream[cut])
            for total, slope in zip(dropped, earlier, strict=False):
                total += slope.abs()

        integrated = [slope.clone() for slope in slopes]
        for total, point in zip(integrated, ablations, strict=True):
            for step in range(1, _STEPS):
                logits, gate = gated.partway(base, point, step / _STEPS)
                total += _slopes(_score(readout, logits), [gate])[0]
        scores[..., indices] = by_unit(slopes), by_unit(integrated) / _STEPS, by_unit(dropped) / max(n - 1, 1)
        del gated, logits, outputs
    return scores


def _slopes(output: Tensor, inputs: Sequence[Tensor], direction: Tensor | None = None) -> Sequence[Tensor]:
    """Zero for what an edit cuts off, such as the neurons of an ablated MLP."""
    if not output.requires_grad:
        return [torch.zeros_like(own) for own in inputs]
    return torch.autograd.grad(output, inputs, direction, retain_graph=True, materialize_grads=True)


def _score(readout: Readout, logits: Tensor) -> Tensor:
    with torch.enable_grad():
        return readout.answer_score(logits).sum()


def _zeros(runner: Runner, n: int, ablations: Ablations, examples: Sequence[Example]) -> NDArray[np.float64]:
    return np.zeros((n, sum(count_units(runner.model, point) for point in ablations), len(examples)))
