"""Run a model over the text, and sum the moments of what each layer does to each token.

x goes in, attention writes u, and x' comes out. Each window's first token is left out, since its values are
outliers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Values
from lesion.engine.forward import loop
from lesion.engine.forward.kernels import linear
from lesion.engine.forward.runner import Runner, running
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.activity import later_values, window_batches
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.spectrum.observables import Array, Observables, Vectors, on_device
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.spectrum.text import BlockedText
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.estimate import BlockMoments
from lesion.stats.koopman.halves import BLOCKS
from lesion.units import TRANSITION, HookPoint

BuildObservables = Callable[[int, Vectors], Observables]
"""(a layer, its inputs on the calibration text) → its observables."""
# Layers whose moments would not fit in this many bytes together take further passes.
_MEMORY = 4 * 2**30
# The moments are symmetric, so only this many steps of a staircase over the lower triangle are computed.
_PANELS = 3


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Those in which a layer's moments are summed. They are whitened, so float32 products are enough."""

    layer: int
    observables: Observables
    write_mean: Array
    """[width]."""
    write_whitening: Array
    """[width, controls]."""

    @property
    def n_columns(self) -> int:
        """Of z = (1, whitened u, Ψ(x), Ψ(x'))."""
        return 1 + int(self.write_whitening.shape[1]) + 2 * self.observables.size

    @property
    def panels(self) -> list[slice]:
        step = -(-self.n_columns // _PANELS)
        return [slice(start, start + step) for start in range(0, self.n_columns, step)]

    def on(self, device: torch.device) -> Callable[[dict[HookPoint, Tensor]], list[Tensor]]:
        """A batch's activations → each panel's rows of Σ z zᵀ, and then Σ (1, Ψ(x)) (x − centre)ᵀ."""
        lift, centre = self.observables.on(device), on_device(self.observables.centre, device)
        mean, whitening = on_device(self.write_mean, device), on_device(self.write_whitening.T, device)

        def products(seen: dict[HookPoint, Tensor]) -> list[Tensor]:
            x, u, after = (seen[HookPoint(self.layer, kind)] for kind in TRANSITION)
            # A token is a column, which is the layout that the products below are fast in.
            lifted, writes = lift(x).T, linear(whitening, u.float() - mean)
            ones = torch.ones_like(lifted[:1])
            z = torch.cat([ones, writes, lifted, lift(after).T])
            panels = [linear(z[rows], z[: rows.stop]) for rows in self.panels]
            return [*panels, linear(torch.cat([ones, lifted]), (x.float() - centre).T)]

        return products


@dataclass(frozen=True)
class MeasuredLayer:
    """One layer under one set of observables."""

    coordinates: Coordinates
    moments: BlockMoments
    states: Floats
    """[width, 1 + size] the sum of (x − the observables' centre) (1, Ψ(x))ᵀ, over all blocks."""
    inputs: Vectors
    outputs: Values
    """These two are x and x' on the calibration text."""


def measure(
    model: Model,
    text: BlockedText,
    layers: Sequence[int],
    builders: Sequence[BuildObservables],
    options: SpectrumOptions,
) -> Iterator[list[MeasuredLayer]]:
    """For each layer in turn, one item for each builder."""
    columns, progress = 1 + model.anatomy.width + 2 * options.size, options.progress
    together = max(1, _MEMORY // (8 * BLOCKS * columns**2 * len(builders)))
    for start in range(0, len(layers), together):
        some = layers[start : start + together]
        with running(model) as runner:
            measured = _calibrate(runner, text, some, builders, options)
            _sum_moments(runner, text.blocks, measured, progress.at("Reading the text"))
        for _ in progress.at("Fitting").track(some, len(some)):
            yield [measured.pop(0) for _ in builders]


def read(
    runner: Runner, windows: Sequence[Tokens], points: Sequence[HookPoint], progress: Progress = SILENT
) -> dict[HookPoint, Values]:
    """[tokens, width] at each point, for a few windows."""
    batches = window_batches(runner, windows, points)
    passes = list(batches.each(partial(later_values, batches), progress))
    found = {
        p: torch.cat([seen.pop(p) for seen in passes]).float().cpu().numpy() for p in dict.fromkeys(points)
    }
    for point, values in found.items():
        _check_finite(runner, point.layer, values)
    return found


def _calibrate(
    runner: Runner,
    text: BlockedText,
    layers: Sequence[int],
    builders: Sequence[BuildObservables],
    options: SpectrumOptions,
) -> list[MeasuredLayer]:
    """Choose each layer's coordinates on the calibration text. The sums start at zero."""
    points = [HookPoint(layer, kind) for layer in layers for kind in TRANSITION]
    seen = read(runner, text.calibration, points, options.progress.at("Building the observables"))
    measured, robust = [], options.estimator == "median-of-means"
    for layer in layers:
        before, writes, after = (Vectors(seen.pop(HookPoint(layer, kind))) for kind in TRANSITION)
        for build in builders:
            coordinates = Coordinates(layer, build(layer, before), writes.mean, writes.whitening)
            size, n = coordinates.observables.size, coordinates.n_columns
            moments = BlockMoments(np.zeros((len(text.blocks), n, n)), size, robust)
            states = np.zeros((len(before.mean), 1 + size))
            measured.append(MeasuredLayer(coordinates, moments, states, before, after.values))
    return measured


def _sum_moments(
    runner: Runner, blocks: Sequence[Sequence[Tokens]], measured: Sequence[MeasuredLayer], progress: Progress
) -> None:
    """Fill in all sums, in one pass over the blocks. No activation is kept after its forward pass."""
    coordinates = [layer.coordinates for layer in measured]
    points = [HookPoint(layer, kind) for layer in {each.layer for each in coordinates} for kind in TRANSITION]
    multipliers = [each.on(runner.model.device) for each in coordinates]
    batches = window_batches(runner, [window for block in blocks for window in block], points)
    batches = replace(batches, groups=[number for number, block in enumerate(blocks) for _ in block])

    def work(indices: list[int]) -> Arrays:
        seen = later_values(batches, indices)
        return tuple(product.cpu().numpy() for multiply in multipliers for product in multiply(seen))

    states: dict[int, list[Array]] = {}
    for number, sums in loop.totals(batches, ("moments", coordinates), work, progress):
        parts, states[number] = iter(sums), []
        for layer in measured:
            square = layer.moments.sums[number]
            for rows in layer.coordinates.panels:
                square[rows, : rows.stop] = next(parts)
            square[:] = np.tril(square) + np.tril(square, -1).T
            _check_finite(runner, layer.coordinates.layer, square.diagonal())
            states[number].append(next(parts))
    for number in sorted(states):  # In a fixed order, whichever block finished first.
        for layer, block_sum in zip(measured, states[number], strict=True):
            layer.states[:] += block_sum.T


def _check_finite(runner: Runner, layer: int, values: Array) -> None:
    if not np.isfinite(values).all():
        raise LesionError(
            f"The activations of {quote(runner.model.name, 200)} at layer {layer} are not finite. "
            "Use float32, and check its weights."
        )
