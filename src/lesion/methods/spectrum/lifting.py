"""Build observables on a sample of a layer's input."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lesion.dictionaries.dictionary import Dictionary
from lesion.errors import LesionError
from lesion.methods.spectrum.observables import Observables
from lesion.methods.spectrum.observing import Chosen
from lesion.methods.spectrum.request import Request
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.estimate import principal
from lesion.stats.seeds import stream

Values = NDArray[np.float32]

# A direction with less than this share of the values' mean square holds only float32's rounding.
_ROUNDING = 1e-11
_PAIRS = 4096


@dataclass(frozen=True)
class Cloud:
    """A sample of vectors, and its principal components."""

    values: Values
    """[tokens, width]."""

    @cached_property
    def mean(self) -> Floats:
        return np.asarray(self.values.mean(0, dtype=np.float64), float)

    @cached_property
    def axes(self) -> tuple[Floats, Floats]:
        """The variances that are more than rounding, falling, and their [width, kept] directions."""
        centred = self.values - self.mean
        covariance = centred.T @ centred / len(centred)
        return principal(covariance, _ROUNDING * (covariance.trace() + self.mean @ self.mean))

    @property
    def whitening(self) -> Floats:
        variances, directions = self.axes
        return np.asarray(directions / np.sqrt(variances), float)

    def kurtosis(self) -> float:
        """The largest excess kurtosis of any coordinate."""
        squares = np.square(self.values - self.mean.astype(np.float32))
        spread = squares.mean(0)
        return float((np.square(squares[:, spread > 0] / spread[spread > 0]).mean(0)).max(initial=3) - 3)


def built_in(name: str, request: Request, draw: int, layer: int, states: Cloud) -> Observables:
    rng = stream(request.seed, f"observables {draw}", layer)
    return whitened((_spectral if name == "spectral" else _random)(states, request.size, rng), states, layer)


def from_sae(dictionary: Dictionary, request: Request, layer: int, states: Cloud) -> Observables:
    codes = Chosen.best(dictionary, states.values, request.size, request.select or "variance")
    size, none = len(codes.features), np.zeros((len(states.mean), 0))
    return whitened(
        Observables(states.mean, none, np.zeros(0), np.zeros(size), np.eye(size), codes), states, layer
    )


def _spectral(states: Cloud, size: int, rng: np.random.Generator) -> Observables:
    """Half whitened principal components, half random Fourier features at the median pairwise distance."""
    components = states.whitening[:, : size // 2]
    first, second = rng.integers(len(states.values), size=(2, _PAIRS))
    distances = np.linalg.norm(states.values[first] - states.values[second], axis=1)
    bandwidth = np.median(distances[distances > 0]) if distances.any() else 1.0
    count = size - components.shape[1]
    frequencies = rng.normal(size=(len(components), count)) / bandwidth
    return _unwhitened(states, np.hstack([components, frequencies]), rng.uniform(0, 2 * np.pi, count))


def _random(states: Cloud, size: int, rng: np.random.Generator) -> Observables:
    """Orthonormal directions, as many as the width allows."""
    return _unwhitened(states, np.linalg.qr(rng.normal(size=(len(states.mean), size)))[0], np.zeros(0))


def _unwhitened(states: Cloud, directions: Floats, phases: Floats) -> Observables:
    size = directions.shape[1]
    return Observables(states.mean, directions, phases, np.zeros(size), np.eye(size))


def whitened(observables: Observables, states: Cloud, layer: int) -> Observables:
    """With zero mean and unit covariance on the sample. Any that the others determine are dropped."""
    lifted = Cloud(observables(states.values).astype(np.float32))
    if not (lifted.whitening.size and states.axes[0].size):
        raise LesionError(
            f"At layer {layer}, the observables are the same for every token. Give more varied text."
        )
    return replace(observables, mean=lifted.mean, whitening=lifted.whitening)
