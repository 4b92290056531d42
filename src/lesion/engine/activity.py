"""Statistics of units' outputs. Each prompt's first token is left out, since its values are outliers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.examples import Example, Tokens
from lesion.engine.batching import split_blocks
from lesion.engine.capture import blocks_under, capture
from lesion.engine.edits import INTACT, Edits
from lesion.engine.layout import pack, unshared
from lesion.engine.replacements import as_donor
from lesion.engine.runner import Runner, Taps
from lesion.progress import SILENT, Progress
from lesion.targets import SCALARS, Kind, Point, Target

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Spread:
    """Of one layer's heads, side by side, over tokens."""

    mean: Floats
    """[width]."""
    covariance: Floats
    """[width, width]."""


def last_norms(runner: Runner, examples: Sequence[Example], units: Sequence[Target], edits: Edits) -> Floats:
    """[units, examples] the size of each unit's output at the prompt's last token."""
    layers = {unit.point: Target(*unit.point, at=(-1,)) for unit in units}
    found = capture(runner, examples, list(layers.values()), edits)
    norms = {point: _norms(point, torch.cat(found[whole])) for point, whole in layers.items()}
    return torch.stack([norms[unit.point][:, unit.index or 0] for unit in units]).numpy()


def correlations(runner: Runner, examples: Sequence[Example], kind: Kind, others: Sequence[Target]) -> Floats:
    """[all units of the kind, others] the correlation over tokens between the sizes of their outputs."""
    points, sums = runner.model.points(kind), [torch.zeros(())] * 6
    for seen in later_values(
        runner, [e.context for e in examples], [*points, *(unit.point for unit in others)]
    ):
        x = torch.cat([_norms(point, seen[point]) for point in points], dim=1)
        y = torch.stack([_norms(u.point, seen[u.point])[:, u.index or 0] for u in others], dim=1)
        own = x.new_tensor(len(x)), x.sum(0), y.sum(0), x.square().sum(0), y.square().sum(0), x.T @ y
        sums = [total + part for total, part in zip(sums, own, strict=True)]
    n, x, y, xx, yy, xy = sums
    spreads = torch.outer(n * xx - x**2, n * yy - y**2)
    # A unit that never varies goes with nothing.
    return ((n * xy - torch.outer(x, y)) / spreads.sqrt()).where(spreads > 0, 0).clamp(-1, 1).numpy()


def live_features(
    runner: Runner, examples: Sequence[Example], edit_sets: Sequence[Edits]
) -> NDArray[np.bool_]:
    """[features] whether each fires on any example under any of the edits, or on an example's donor."""
    (point,) = runner.model.points(Kind.FEATURES)
    live = torch.zeros(runner.model.anatomy.shape(point), dtype=torch.bool)
    donors = [as_donor(example) for example in examples if example.donor]
    for own, edits in (*((examples, edits) for edits in edit_sets), (donors, INTACT)):
        for _, passes in blocks_under(runner, own, edits):
            taps = passes.taps(edits)
            taps.watchers[point] = lambda values: live.logical_or_(values.any(0).cpu())
            runner.watch(passes.block, taps)
    return live.numpy()


def head_spreads(runner: Runner, examples: Sequence[Example], progress: Progress = SILENT) -> list[Spread]:
    """One for each layer."""
    points, n = runner.model.points(Kind.HEADS), 0
    firsts, seconds = [torch.zeros(())] * len(points), [torch.zeros(())] * len(points)
    for seen in later_values(runner, [e.context for e in examples], points, progress):
        for layer, point in enumerate(points):
            values = seen[point].flatten(1).float()
            firsts[layer] = firsts[layer] + values.sum(0).cpu().double()
            seconds[layer] = seconds[layer] + (values.T @ values).cpu().double()
        n += len(values)
    return [
        Spread((first / n).numpy(), (second / n - torch.outer(first, first) / n**2).numpy())
        for first, second in zip(firsts, seconds, strict=True)
    ]


def later_values(
    runner: Runner, windows: Sequence[Tokens], points: Sequence[Point], progress: Progress = SILENT
) -> Iterator[dict[Point, Tensor]]:
    """For each block, the intact [tokens, ...] values at all but each window's first token."""
    examples = [Example(row, window) for row, window in enumerate(windows)]
    blocks = split_blocks(runner, examples, kept=points)
    for indices in progress.track(blocks, len(blocks)):
        block, taps = pack([examples[i] for i in indices], runner.model.device, unshared), Taps()
        seen, later = taps.record(points), block.positions.nonzero()[:, 0]
        runner.watch(block, taps)
        yield {point: seen.pop(point).index_select(0, later) for point in list(seen)}


def _norms(point: Point, values: Tensor) -> Tensor:
    """[tokens, ...] → [tokens, units], on the CPU."""
    by_unit = values[..., None] if point.kind in SCALARS else values
    by_unit = values[:, None] if point.kind is Kind.MLP_OUT else by_unit
    norms: Tensor = by_unit.float().norm(dim=-1).cpu().double()
    return norms
