"""The dictionary of observables Ψ, which lifts a token's residual stream to a short vector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.dictionaries.codes import Values
from lesion.dictionaries.dictionary import Dictionary
from lesion.engine.forward.kernels import linear
from lesion.errors import LesionError
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.estimate import principal
from lesion.stats.seeds import stream

Array = NDArray[np.floating]
Map = Callable[[Tensor], Tensor]

# All features are computed before some are chosen, so tokens go a few at a time.
_ROWS = 512
_ENCODING = ("encoder", "encoder_bias", "offset", "threshold", "gate_bias", "log_gain")
# A direction with less than this share of the values' mean square holds only float32's rounding.
_ROUNDING = 1e-11
_PAIRS = 4096


def on_device(array: Array, device: torch.device) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device=device)


def _affine(centre: Array, matrix: Array, device: torch.device) -> Map:
    """values → (values − centre) @ matrix, in float32."""
    shift, weight = on_device(centre, device), on_device(matrix.T, device)
    return lambda values: linear(values.float() - shift, weight)


@dataclass(frozen=True, eq=False)
class SelectedFeatures:
    """Some of an SAE's features, as observables."""

    dictionary: Dictionary
    features: NDArray[np.int64]

    @classmethod
    def best(cls, dictionary: Dictionary, values: Values, count: int, rule: str | None) -> "SelectedFeatures":
        """The features with the highest `variance` or `firing-rate` on [tokens, width] values."""
        sums = torch.zeros(3, len(dictionary), dtype=torch.float64)
        for rows in torch.from_numpy(values).split(_ROWS):
            codes = dictionary.features(rows.to(dictionary.bias))
            sums += torch.stack([(codes != 0).sum(0), codes.sum(0), codes.square().sum(0)]).cpu()
        rate, mean, square = (sums / len(values)).numpy()
        scores = rate if rule == "firing-rate" else square - mean**2
        return cls(dictionary, np.argsort(-scores, kind="stable")[:count])

    def on(self, device: torch.device) -> Map:
        """[tokens, width] → [tokens, features]."""
        sae = replace(self.dictionary, skip=None).to(device)
        chosen = torch.tensor(self.features, device=device)
        return lambda values: torch.cat(
            [sae.features(rows)[:, chosen] for rows in values.float().split(_ROWS)]
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        """With `describe`, all that encoding needs."""
        tensors = self.dictionary.tensors
        kept = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if name in _ENCODING}
        return kept | {"features": self.features}

    @staticmethod
    def describe(dictionary: Dictionary) -> dict[str, Any]:
        return {name: getattr(dictionary, name) for name in ("activation", "k", "normalisation", "centred")}

    @classmethod
    def read(cls, arrays: Mapping[str, NDArray[Any]], about: Mapping[str, Any]) -> "SelectedFeatures":
        tensors: dict[str, Any] = {name: torch.tensor(arrays[name]) for name in _ENCODING if name in arrays}
        blank = Dictionary(tensors["encoder"], tensors["encoder_bias"], torch.zeros(0), torch.zeros(0))
        described = {name: about[name] for name in cls.describe(blank)}
        return cls(replace(blank, **tensors, **described), arrays["features"])


@dataclass(frozen=True, eq=False)
class Observables:
    """Ψ(x) = (φ(x) − mean) @ whitening, where φ is `(x − centre) @ directions`, or else the codes.

    The last coordinates of φ, one for each phase, go through a cosine.
    """

    centre: Array
    """[width]."""
    directions: Array
    """[width, k]."""
    phases: Array
    mean: Array
    """[k]."""
    whitening: Array
    """[k, size]."""
    codes: SelectedFeatures | None = None

    @property
    def size(self) -> int:
        return int(self.whitening.shape[1])

    def on(self, device: torch.device) -> Map:
        """[tokens, width] → [tokens, size] float32."""
        project = self.codes.on(device) if self.codes else _affine(self.centre, self.directions, device)
        whiten = _affine(self.mean, self.whitening, device)
        phases, plain = on_device(self.phases, device), len(self.mean) - len(self.phases)

        def lift(values: Tensor) -> Tensor:
            raw = project(values)
            return whiten(torch.cat([raw[:, :plain], (raw[:, plain:] + phases).cos()], dim=1))

        return lift

    def __call__(self, values: Array) -> NDArray[np.float64]:
        cpu = torch.device("cpu")
        return self.on(cpu)(on_device(values, cpu)).double().numpy()


@dataclass(frozen=True)
class Vectors:
    """One vector for each of some tokens, and their principal components."""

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


def built_in(options: SpectrumOptions, draw: int, layer: int, states: Vectors) -> Observables:
    """`states` are the layer's inputs on the calibration text."""
    rng = stream(options.seed, f"observables {draw}", layer)
    build = _spectral if options.dictionary == "spectral" else _random
    return _whitened(build(states, options.size, rng), states, layer)


def from_sae(dictionary: Dictionary, options: SpectrumOptions, layer: int, states: Vectors) -> Observables:
    codes = SelectedFeatures.best(dictionary, states.values, options.size, options.select)
    size, none = len(codes.features), np.zeros((len(states.mean), 0))
    plain = Observables(states.mean, none, np.zeros(0), np.zeros(size), np.eye(size), codes)
    return _whitened(plain, states, layer)


def _spectral(states: Vectors, size: int, rng: np.random.Generator) -> Observables:
    """Half whitened principal components, half random Fourier features at the median pairwise distance."""
    components = states.whitening[:, : size // 2]
    first, second = rng.integers(len(states.values), size=(2, _PAIRS))
    distances = np.linalg.norm(states.values[first] - states.values[second], axis=1)
    bandwidth = np.median(distances[distances > 0]) if distances.any() else 1.0
    count = size - components.shape[1]
    frequencies = rng.normal(size=(len(components), count)) / bandwidth
    return _unwhitened(states, np.hstack([components, frequencies]), rng.uniform(0, 2 * np.pi, count))


def _random(states: Vectors, size: int, rng: np.random.Generator) -> Observables:
    """Orthonormal directions, as many as the width allows."""
    return _unwhitened(states, np.linalg.qr(rng.normal(size=(len(states.mean), size)))[0], np.zeros(0))


def _unwhitened(states: Vectors, directions: Floats, phases: Floats) -> Observables:
    size = directions.shape[1]
    return Observables(states.mean, directions, phases, np.zeros(size), np.eye(size))


def _whitened(observables: Observables, states: Vectors, layer: int) -> Observables:
    """With zero mean and unit covariance on `states`. Any that the others determine are dropped."""
    lifted = Vectors(observables(states.values).astype(np.float32))
    if not (lifted.whitening.size and states.axes[0].size):
        raise LesionError(
            f"At layer {layer}, the observables are the same for every token. Give more varied text."
        )
    return replace(observables, mean=lifted.mean, whitening=lifted.whitening)
