"""First-order estimates for all units of a kind at once, in the order of `Model.units`."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.forward.fisher import Fisher
from lesion.engine.forward.mask import Ablations, Gated, by_unit, count_units, graph_batch
from lesion.engine.forward.readout import Readout
from lesion.engine.forward.runner import START, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.prefix_tree import Batch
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

    def of_batch(batch: Batch) -> NDArray[np.float64]:
        gated, states = Gated(runner, batch, ablations, INTACT.union(*bases)), list[Tensor]()
        for before, base in zip([None, *bases], bases, strict=False):
            start = START if before is None else min(edit.target.point for edit in base ^ before)
            states.append(gated.forward(base, start=start))
        fisher = Fisher(batch, runner.forward(batch) if bases[0] else states[0].detach())
        energies = _zeros(runner, len(bases), ablations, batch.examples)
        for draw in range(draws):
            direction = fisher.direction(seed, draw)
            for total, logits in zip(energies, states, strict=True):
                total += by_unit(_slopes(logits, gated.gates, direction)) ** 2 / draws
        return energies

    about, found = (
        ("energies", bases, ablations, draws, seed),
        _zeros(runner, len(bases), ablations, examples),
    )
    return _fill(found, runner, examples, about, of_batch, progress)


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

    def of_batch(batch: Batch) -> NDArray[np.float64]:
        gated = Gated(runner, batch, ablations, base)
        logits = gated.forward(base, direct=direct)
        score = _score(Readout(batch, runner.forward(batch) if base else logits), logits)
        return by_unit(_slopes(score, gated.gates))

    found = _zeros(runner, 1, ablations, examples)[0]
    return _fill(found, runner, examples, ("slopes", ablations, base, direct), of_batch, progress)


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
    batches, points, n = Batches(runner, examples, gradients=True), list(ablations), runner.model.n_layers
    first, ends = points[0].layer, np.cumsum([0, *(count_units(runner.model, point) for point in points)])

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        """A step for each layer from the first: its units' own scores, and what its cut adds to others'."""
        batch = graph_batch(batches, indices)
        gated = Gated(runner, batch, ablations, base)
        logits = gated.forward(base)
        readout = Readout(batch, runner.forward(batch) if base else logits)
        outputs = [gated.outputs[layer] for layer in range(first, n)]
        found = _slopes(_score(readout, logits), [*gated.gates, *outputs])
        slopes, downstream = found[: len(points)], found[len(points) :]
        for step in steps:
            # Cutting a block changes nothing after it. Before it, the slope arrives by the skip path alone.
            earlier = _slopes(outputs[step - 1], gated.gates[:step], downstream[step]) if step else []
            own = [slopes[step]] * 3 if step < len(points) else [slopes[0][:, :0]] * 3
            for share in range(1, _STEPS) if step < len(points) else ():
                logits, gate = gated.partway(base, points[step], share / _STEPS)
                own[1] = own[1] + _slopes(_score(readout, logits), [gate])[0]
            dropped = torch.cat([*earlier, (first + step) * own[2]], dim=1).abs()
            yield tuple(x.T.cpu().numpy() for x in (own[0], own[1], dropped))

    scores = _zeros(runner, 3, ablations, examples)
    for piece in loop.by_step(batches, ("attribution scores", base, ablations), n - first, work, progress):
        slope, integrated, dropped = piece.values
        if len(slope):
            scores[:2, ends[piece.step] : ends[piece.step + 1], piece.indices] = slope, integrated
        scores[2, : len(dropped)][:, piece.indices] += dropped
    scores[1:] /= np.array([_STEPS, max(n - 1, 1)])[:, None, None]
    return scores


def _fill(
    found: NDArray[np.float64],
    runner: Runner,
    examples: Sequence[Example],
    about: object,
    of_batch: Callable[[Batch], NDArray[np.float64]],
    progress: Progress,
) -> NDArray[np.float64]:
    """The examples are the last axis."""
    batches = Batches(runner, examples, gradients=True)
    pieces = loop.by_batch(batches, about, lambda own: (of_batch(graph_batch(batches, own)),), progress)
    for indices, (values,) in pieces:
        found[..., indices] = values
    return found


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
