"""Run a model over the text, and sum the moments of what each layer does to each token.

x goes in, attention writes u, and x' comes out. Each window's first token is left out, since its values are
outliers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.site_values import check_activations, read_joined
from lesion.engine.forward import loop
from lesion.engine.forward.kernels import linear
from lesion.engine.forward.runner import Runner, running
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.activity import later_values, window_batches
from lesion.engine.model.model import Model
from lesion.methods.spectrum.observables import Array, Observables, Vectors, on_device
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.spectrum.text import BlockedText
from lesion.progress import Progress
from lesion.sites import Site
from lesion.stats.koopman.estimate import BlockMoments
from lesion.stats.koopman.halves import BLOCKS
from lesion.units import TRANSITION, HookPoint

BuildObservables = Callable[[int, Vectors], Observables]
"""(a layer, its inputs on the calibration text) → its observables."""
# Layers whose moments would not fit in this many bytes together take further passes.
_MEMORY = 4 * 2**30
# The moments are symmetric, so only this many steps of a staircase over the lower triangle are computed.
_PANELS = 3


class MeasuredLayer:
    """One layer's sums under one set of observables, in the coordinates z = (1, u, Ψ(x), Ψ(x')).

    Those are whitened on the calibration text, u too, so float32 products are enough.
    """

    def __init__(
        self, layer: int, build: BuildObservables, calibration: Sequence[Vectors], blocks: int, robust: bool
    ) -> None:
        """`calibration` is x, u and x' on that text. The sums start at zero."""
        self.inputs, writes, self.outputs = calibration
        self.layer, self.observables = layer, build(layer, self.inputs)
        self.write_mean, self.write_whitening = writes.mean, writes.whitening
        """[width] and [width, controls]."""
        size, (width, controls) = self.observables.size, self.write_whitening.shape
        n = 1 + controls + 2 * size
        self.moments = BlockMoments(np.zeros((blocks, n, n)), size, robust)
        self.states = np.zeros((blocks, width, 1 + size))
        """Each block's sum of (x − the observables' centre) (1, Ψ(x))ᵀ."""
        step = -(-n // _PANELS)
        self._panels = [slice(start, start + step) for start in range(0, n, step)]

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
            panels = [linear(z[rows], z[: rows.stop]) for rows in self._panels]
            return [*panels, linear(torch.cat([ones, lifted]), (x.float() - centre).T)]

        return products

    def store(self, block: int, sums: Iterator[Array]) -> None:
        """Take a block's totals of what `on` gives, and leave the other layers' in `sums`."""
        square = self.moments.sums[block]
        for rows in self._panels:
            square[rows, : rows.stop] = next(sums)
        square[:] = np.tril(square) + np.tril(square, -1).T
        self.states[block] = next(sums).T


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
    # The spectral observables draw pairs of tokens by their place, so this order is part of the result.
    calibration, robust = sorted(text.calibration), options.estimator == "median-of-means"
    for start in range(0, len(layers), together):
        some, measured = layers[start : start + together], []
        sites = [Site(HookPoint(layer, kind)) for layer in some for kind in TRANSITION]
        with running(model) as runner:
            seen = read_joined(runner, sites, calibration, progress.at("Building the observables"))
            for layer in some:
                steps = [Vectors(values.numpy()) for values, _ in islice(seen, len(TRANSITION))]
                measured += [MeasuredLayer(layer, each, steps, len(text.blocks), robust) for each in builders]
            _sum_moments(runner, text.blocks, measured, progress.at("Reading the text"))
        for _ in progress.at("Fitting").track(some, len(some)):
            yield [measured.pop(0) for _ in builders]


def _sum_moments(
    runner: Runner, blocks: Sequence[Sequence[Tokens]], measured: Sequence[MeasuredLayer], progress: Progress
) -> None:
    """Fill in all sums, in one pass over the blocks. No activation is kept after its forward pass."""
    points = [HookPoint(layer, kind) for layer in {each.layer for each in measured} for kind in TRANSITION]
    multipliers = [each.on(runner.model.device) for each in measured]
    batches = window_batches(runner, [window for block in blocks for window in block], points)
    batches = replace(batches, groups=[number for number, block in enumerate(blocks) for _ in block])

    def work(indices: list[int]) -> Arrays:
        seen = later_values(batches, indices)
        return tuple(product.cpu().numpy() for multiply in multipliers for product in multiply(seen))

    coordinates = [(each.layer, each.observables, each.write_mean, each.write_whitening) for each in measured]
    for number, sums in loop.totals(batches, ("moments", coordinates), work, progress):
        parts = iter(sums)
        for each in measured:
            each.store(number, parts)
            check_activations(runner.model, each.layer, torch.tensor(each.moments.sums[number].diagonal()))
