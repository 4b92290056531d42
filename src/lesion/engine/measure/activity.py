"""Statistics of units' outputs. Each prompt's first token is left out, since its values are outliers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.forward.passes import Passes
from lesion.engine.forward.replacements import as_donor
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.capture import batches_under, capture
from lesion.engine.packing.prefix_tree import pack, unshared
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind, Target

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Spread:
    """The mean and covariance over tokens of one layer's heads' outputs, side by side."""

    mean: Floats
    """[width]."""
    covariance: Floats
    """[width, width]."""


def last_norms(runner: Runner, examples: Sequence[Example], units: Sequence[Target], edits: Edits) -> Floats:
    """[units, examples] the size of each unit's output at the prompt's last token."""
    layers = {unit.point: Target(*unit.point, at=(-1,)) for unit in units}
    found = capture(runner, examples, list(layers.values()), edits)
    norms = {point: _norms(runner, point, torch.cat(found[whole])) for point, whole in layers.items()}
    return torch.stack([norms[unit.point][:, unit.index or 0] for unit in units]).numpy()


def correlations(runner: Runner, examples: Sequence[Example], kind: Kind, others: Sequence[Target]) -> Floats:
    """[all units of the kind, others] the correlation over tokens between the sizes of their outputs."""
    points = runner.model.points(kind)
    batches = window_batches(runner, [e.context for e in examples], [*points, *(u.point for u in others)])

    def work(indices: list[int]) -> Arrays:
        seen = later_values(batches, indices)
        x = torch.cat([_norms(runner, point, seen[point]) for point in points], dim=1)
        y = torch.stack([_norms(runner, u.point, seen[u.point])[:, u.index or 0] for u in others], dim=1)
        sums = x.new_tensor(len(x)), x.sum(0), y.sum(0), x.square().sum(0), y.square().sum(0), x.T @ y
        return tuple(part.numpy() for part in sums)

    n, x, y, xx, yy, xy = map(torch.from_numpy, loop.total(batches, ("correlations", kind, others), work))
    spreads = torch.outer(n * xx - x**2, n * yy - y**2)
    # A unit that never varies gets a correlation of zero.
    return ((n * xy - torch.outer(x, y)) / spreads.sqrt()).where(spreads > 0, 0).clamp(-1, 1).numpy()


def live_features(
    runner: Runner, examples: Sequence[Example], edit_sets: Sequence[Edits]
) -> NDArray[np.bool_]:
    """[features] whether each fires on any example under any of the edits, or on an example's donor."""
    (point,) = runner.model.points(Kind.FEATURES)
    live = np.zeros(runner.model.anatomy.shape(point), dtype=bool)

    def work(ready: Callable[[list[int]], Passes], edits: Edits, indices: list[int]) -> Arrays:
        passes = ready(indices)
        hooks = passes.hooks(edits)
        seen = hooks.record([point])
        runner.watch(passes.batch, hooks)
        return (seen[point].any(0).cpu().numpy(),)

    donors = [as_donor(example) for example in examples if example.donor]
    for some, edits in (*((examples, edits) for edits in edit_sets), (donors, INTACT)):
        batches, ready = batches_under(runner, some, edits)
        for _, (fired,) in loop.by_batch(batches, ("live features", edits), partial(work, ready, edits)):
            live |= fired
    return live


def head_spreads(
    runner: Runner, examples: Sequence[Example], progress: Progress = SILENT
) -> dict[int, Spread]:
    """By layer."""
    points = runner.model.points(Kind.HEADS)
    batches = window_batches(runner, [e.context for e in examples], points)

    def work(indices: list[int]) -> Arrays:
        seen = later_values(batches, indices)
        layers = (seen.pop(point).flatten(1).float() for point in points)
        return tuple(moment.cpu().numpy() for x in layers for moment in (x.sum(0), x.T @ x))

    sums, n = loop.total(batches, "head spreads", work, progress), sum(len(e.context) - 1 for e in examples)
    spreads = [Spread(mean, second) for mean, second in zip(sums[::2], sums[1::2], strict=True)]
    for spread in spreads:  # In place, since these are the largest things that pruning holds.
        spread.covariance[:] = spread.covariance / n - np.outer(spread.mean, spread.mean) / n**2
        spread.mean[:] /= n
    return dict(zip(runner.model.attention_layers, spreads, strict=True))


def window_batches(runner: Runner, windows: Sequence[Tokens], points: Sequence[HookPoint]) -> Batches:
    return Batches(runner, [Example(row, window) for row, window in enumerate(windows)], kept=points)


def later_values(batches: Batches, indices: list[int]) -> dict[HookPoint, Tensor]:
    """At each point that is kept, the intact [tokens, ...] values of all but each window's first token."""
    batch, hooks = pack(batches.of(indices), batches.runner.model.device, unshared), Hooks()
    seen, later = hooks.record(batches.kept), batch.positions.nonzero()[:, 0]
    batches.runner.watch(batch, hooks)
    return {point: seen.pop(point).index_select(0, later) for point in list(seen)}


def _norms(runner: Runner, point: HookPoint, values: Tensor) -> Tensor:
    """[tokens, ...] → [tokens, units], on the CPU."""
    by_unit = values.flatten(1).unflatten(1, (runner.model.n_units(point), -1))
    norms: Tensor = by_unit.float().norm(dim=-1).cpu().double()
    return norms
