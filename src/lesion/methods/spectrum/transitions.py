"""What a layer does to each token: x goes in, attention writes u, and x' comes out.

Each window's first token is left out, since its values are outliers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from lesion.data.tokens.examples import Tokens
from lesion.engine.forward import loop
from lesion.engine.forward.kernels import linear
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.activity import later_values, window_batches
from lesion.errors import LesionError, quote
from lesion.methods.spectrum.observables import Array, Observables, on_device
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import TRANSITION, HookPoint

# The moments are symmetric, so only this many steps of a staircase over the lower triangle are computed.
_PANELS = 3


@dataclass(frozen=True, eq=False)
class Frame:
    """The coordinates in which a layer's moments are summed. They are whitened, so float32 products do."""

    layer: int
    observables: Observables
    write_mean: Array
    """[width]."""
    write_whitening: Array
    """[width, controls]."""

    @property
    def n_columns(self) -> int:
        return 1 + int(self.write_whitening.shape[1]) + 2 * self.observables.size


@dataclass(frozen=True)
class Sums:
    blocks: Floats
    """[blocks, n, n] of z zᵀ, for z = (1, whitened u, Ψ(x), Ψ(x'))."""
    states: Floats
    """[width, 1 + size] of (x − the observables' centre) (1, Ψ(x))ᵀ, over all blocks."""


def read(
    runner: Runner, windows: Sequence[Tokens], points: Sequence[HookPoint], progress: Progress = SILENT
) -> dict[HookPoint, NDArray[np.float32]]:
    """[tokens, width] at each point, for a few windows."""
    batches = window_batches(runner, windows, points)
    passes = list(batches.each(partial(later_values, batches), progress))
    found = {
        p: torch.cat([seen.pop(p) for seen in passes]).float().cpu().numpy() for p in dict.fromkeys(points)
    }
    for point, values in found.items():
        _check_finite(runner, point.layer, values)
    return found


def sum_moments(
    runner: Runner, blocks: Sequence[Sequence[Tokens]], frames: Sequence[Frame], progress: Progress = SILENT
) -> list[Sums]:
    """One pass over blocks of windows, for all frames. No activation outlives its own forward pass."""
    device, width = runner.model.device, runner.model.anatomy.width
    points = [HookPoint(layer, kind) for layer in {frame.layer for frame in frames} for kind in TRANSITION]
    maps = [
        (
            f.observables.on(device),
            on_device(f.write_mean, device),
            on_device(f.write_whitening.T, device),
            on_device(f.observables.centre, device),
        )
        for f in frames
    ]
    totals = [
        Sums(np.zeros((len(blocks), f.n_columns, f.n_columns)), np.zeros((width, 1 + f.observables.size)))
        for f in frames
    ]
    windows = window_batches(runner, [window for own in blocks for window in own], points)
    windows = replace(windows, groups=[number for number, own in enumerate(blocks) for _ in own])

    def work(indices: list[int]) -> Arrays:
        seen, products = later_values(windows, indices), []
        for frame, (lift, mean, whitening, centre) in zip(frames, maps, strict=True):
            x, u, after = (seen[HookPoint(frame.layer, kind)] for kind in TRANSITION)
            # A token is a column, which is the layout that the products below are fast in.
            lifted, writes = lift(x).T, linear(whitening, u.float() - mean)
            ones = torch.ones_like(lifted[:1])
            z = torch.cat([ones, writes, lifted, lift(after).T])
            products += [linear(z[rows], z[: rows.stop]) for rows in _panels(frame)]
            products.append(linear(torch.cat([ones, lifted]), (x.float() - centre).T))
        return tuple(own.cpu().numpy() for own in products)

    states: dict[int, list[Array]] = {}
    for number, sums in loop.totals(windows, ("moments", frames), work, progress):
        parts, states[number] = iter(sums), []
        for frame, total in zip(frames, totals, strict=True):
            square = total.blocks[number]
            for rows in _panels(frame):
                square[rows, : rows.stop] = next(parts)
            square[:] = np.tril(square) + np.tril(square, -1).T
            _check_finite(runner, frame.layer, square.diagonal())
            states[number].append(next(parts))
    for number in sorted(states):
        for total, own in zip(totals, states[number], strict=True):
            total.states[:] += own.T
    return totals


def _panels(frame: Frame) -> list[slice]:
    step = -(-frame.n_columns // _PANELS)
    return [slice(start, start + step) for start in range(0, frame.n_columns, step)]


def _check_finite(runner: Runner, layer: int, values: Array) -> None:
    if not np.isfinite(values).all():
        raise LesionError(
            f"The activations of {quote(runner.model.name, 200)} at layer {layer} are not finite. "
            "Use float32, and check its weights."
        )
