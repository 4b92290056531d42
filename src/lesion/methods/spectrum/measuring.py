"""Take a model through the text, and keep each layer's moments."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.methods.spectrum import transitions
from lesion.methods.spectrum.lifting import Cloud, Values
from lesion.methods.spectrum.observables import Observables
from lesion.methods.spectrum.request import Request
from lesion.methods.spectrum.text import Text
from lesion.methods.spectrum.transitions import Frame
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.estimate import Sample
from lesion.stats.koopman.halves import BLOCKS
from lesion.units import TRANSITION, HookPoint

Builder = Callable[[int, Cloud], Observables]
"""(a layer, a sample of its input) → its observables."""
# Layers whose moments would not fit in this many bytes together take further passes.
_MEMORY = 4 * 2**30


@dataclass(frozen=True)
class Measured:
    """One layer under one set of observables."""

    frame: Frame
    sample: Sample
    states: Floats
    """As in `transitions.Sums`."""
    inputs: Cloud
    outputs: Values
    """These two are x and x' on the calibration text."""


def measure(
    model: Model,
    text: Text,
    layers: Sequence[int],
    builders: Sequence[Builder],
    request: Request,
    progress: Progress,
) -> Iterator[list[Measured]]:
    """For each layer in turn, one item for each builder."""
    columns = 1 + model.anatomy.width + 2 * request.size
    together = max(1, _MEMORY // (8 * BLOCKS * columns**2 * len(builders)))
    for start in range(0, len(layers), together):
        yield from _one_pass(model, text, layers[start : start + together], builders, request, progress)


def _one_pass(
    model: Model,
    text: Text,
    layers: Sequence[int],
    builders: Sequence[Builder],
    request: Request,
    progress: Progress,
) -> Iterator[list[Measured]]:
    points = [HookPoint(layer, kind) for layer in layers for kind in TRANSITION]
    frames, ends = [], {}
    with running(model) as runner:
        seen = transitions.read(runner, text.calibration, points, progress.at("Building the observables"))
        for layer in layers:
            before, writes, after = (Cloud(seen.pop(HookPoint(layer, kind))) for kind in TRANSITION)
            observables = [build(layer, before) for build in builders]
            frames += [Frame(layer, own, writes.mean, writes.whitening) for own in observables]
            ends[layer] = before, after.values
        sums = transitions.sum_moments(runner, text.blocks, frames, progress.at("Reading the text"))
    robust = request.estimator == "median-of-means"
    for layer in progress.at("Fitting").track(layers, len(layers)):
        own = [(frames.pop(0), sums.pop(0)) for _ in builders]
        yield [
            Measured(f, Sample(s.blocks, f.observables.size, robust), s.states, *ends[layer]) for f, s in own
        ]
