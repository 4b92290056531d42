"""Attribution patching: first-order estimates for all units of a kind, in the order of `Model.units`."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.forward.mask import Ablations, Mask, slopes
from lesion.engine.forward.readout import Fisher, Readout
from lesion.engine.forward.runner import START, Runner
from lesion.engine.jobs.records import Arrays
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind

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
    batches, shape = Batches(runner, examples, gradients=True), (len(bases), _n_units(runner, ablations))

    def work(indices: list[int]) -> Tensor:
        mask, by_base = Mask(runner, batches.of(indices), ablations, INTACT.union(*bases)), list[Tensor]()
        for before, base in zip([None, *bases], bases, strict=False):
            start = START if before is None else min(edit.target.point for edit in base ^ before)
            by_base.append(mask.forward(base, start=start))
        fisher = Fisher(mask.batch, runner.forward(mask.batch) if bases[0] else by_base[0].detach())
        energies = torch.zeros(*shape, len(indices), dtype=torch.float64)
        for draw in range(draws):
            direction = fisher.direction(seed, draw)
            for total, logits in zip(energies, by_base, strict=True):
                total += _by_unit(slopes(logits, mask.gates, direction)) ** 2 / draws
        return energies

    return loop.by_example(batches, ("energies", bases, ablations, draws, seed), shape, work, progress)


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
    batches, shape = Batches(runner, examples, gradients=True), [_n_units(runner, ablations)]

    def work(indices: list[int]) -> Tensor:
        mask = Mask(runner, batches.of(indices), ablations, base)
        logits = mask.forward(base, direct=direct, keep=False)
        score = _score(Readout(mask.batch, runner.forward(mask.batch) if base else logits), logits)
        return _by_unit(slopes(score, mask.gates, last=True))

    return loop.by_example(batches, ("slopes", ablations, base, direct), shape, work, progress)


def slopes_under_each(
    runner: Runner,
    examples: Sequence[Example],
    ablations: Ablations,
    bases: Sequence[Edits],
    *,
    direct: bool = False,
    progress: Progress = SILENT,
) -> NDArray[np.float64]:
    """`estimate_slopes` under several different bases: [bases, units, examples].

    They share the passes of the donors and of the intact model, and each resumes from the one before.
    """
    batches, shape = Batches(runner, examples, gradients=True), (len(bases), _n_units(runner, ablations))

    def work(indices: list[int]) -> Tensor:
        mask, found = Mask(runner, batches.of(indices), ablations, INTACT.union(*bases)), list[Tensor]()
        readout = Readout(mask.batch, runner.forward(mask.batch)) if bases[0] else None
        for before, base in zip([None, *bases], bases, strict=False):
            start = START if before is None else min(edit.target.point for edit in base ^ before)
            logits = mask.forward(base, start=start, direct=direct)
            readout = readout or Readout(mask.batch, logits)
            found.append(_by_unit(slopes(_score(readout, logits), mask.gates)))
        return torch.stack(found)

    return loop.by_example(batches, ("slopes under each", ablations, bases, direct), shape, work, progress)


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
    model, batches = runner.model, Batches(runner, examples, gradients=True)
    outputs = model.points(Kind.RESID_POST)[min(ablations).layer :]

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        mask = Mask(runner, batches.of(indices), ablations, base, tracked=outputs)
        return _scores_by_layer(runner, mask, list(ablations), base, steps)

    scores = np.zeros((3, _n_units(runner, ablations), len(examples)))
    for piece in loop.by_step(batches, ("attribution scores", base, ablations), len(outputs), work, progress):
        slope, integrated, dropped = piece.values
        scores[:2, len(dropped) - len(slope) : len(dropped), piece.indices] = slope, integrated
        scores[2, : len(dropped)][:, piece.indices] += dropped
    scores[1:] /= np.array([_STEPS, max(model.n_layers - 1, 1)])[:, None, None]
    return scores


def _scores_by_layer(
    runner: Runner, mask: Mask, points: list[HookPoint], base: Edits, steps: list[int]
) -> Iterator[Arrays]:
    """A step for each layer from the first with gates. It gives three [units, B] arrays, as sums.

    They are the layer's slopes, its integrated slopes, and what its cut adds to GradDrop up to that layer.
    """
    logits = mask.forward(base)
    readout = Readout(mask.batch, runner.forward(mask.batch) if base else logits)
    outputs = list(mask.activations.values())
    found = slopes(_score(readout, logits), [*mask.gates, *outputs])
    at_gates, at_outputs = found[: len(points)], found[len(points) :]
    for step in steps:
        layer = points[0].layer + step
        before = sum(point.layer < layer for point in points)
        own = [point for point in points if point.layer == layer]
        # Cutting a block changes nothing after it. Before it, the slope arrives by the skip path alone.
        earlier = slopes(outputs[step - 1], mask.gates[:before], at_outputs[step]) if step else []
        slope = integrated = at_gates[before] if own else at_gates[0][..., :0]
        for share in range(1, _STEPS) if own else ():
            gate = torch.full_like(slope, share / _STEPS, requires_grad=True)
            logits = mask.forward_with({own[0]: gate}, base, start=own[0])
            integrated = integrated + slopes(_score(readout, logits), [gate])[0]
        dropped = torch.cat([*earlier, layer * slope], dim=2).abs()
        yield tuple(score[:, 0].T.cpu().numpy() for score in (slope, integrated, dropped))


def _by_unit(by_layer: Sequence[Tensor]) -> Tensor:
    """[B, 1, units] for each layer → [all units, B], in float64 on the CPU."""
    return torch.cat(list(by_layer), dim=2)[:, 0].T.cpu().double()


def _score(readout: Readout, logits: Tensor) -> Tensor:
    with torch.enable_grad():
        return readout.answer_score(logits).sum()


def _n_units(runner: Runner, ablations: Ablations) -> int:
    return sum(map(runner.model.n_units, ablations))
