"""The dictionary of observables Ψ, which lifts a token's residual stream to a short vector."""

from collections.abc import Callable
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
from lesion.results.result import Result
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman.estimate import principal
from lesion.stats.seeds import stream

Array = NDArray[np.floating]
Map = Callable[[Tensor], Tensor]

SAE_SETTINGS = ("activation", "k", "normalisation", "centred")
"""With the tensors of `_ENCODING`, all that an SAE needs to give its codes."""
_ENCODING = ("encoder", "encoder_bias", "offset", "threshold", "gate_bias", "log_gain")
_LIFT = ("centre", "directions", "phases", "mean", "whitening")
# All features are computed before some are chosen, so tokens go a few at a time.
_ROWS = 512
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
class Observables:
    """Ψ(x) = (φ(x) − mean) @ whitening, where φ is `(x − centre) @ directions`, or some of an SAE's codes.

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
    sae: Dictionary | None = None
    features: NDArray[np.int64] | None = None
    """[k] the SAE's features that are taken."""

    @property
    def size(self) -> int:
        return int(self.whitening.shape[1])

    def on(self, device: torch.device) -> Map:
        """[tokens, width] → [tokens, size] float32."""
        project = _affine(self.centre, self.directions, device) if self.sae is None else self._codes(device)
        whiten = _affine(self.mean, self.whitening, device)
        phases, plain = on_device(self.phases, device), len(self.mean) - len(self.phases)

        def lift(values: Tensor) -> Tensor:
            raw = project(values)
            return whiten(torch.cat([raw[:, :plain], (raw[:, plain:] + phases).cos()], dim=1))

        return lift

    def _codes(self, device: torch.device) -> Map:
        assert self.sae is not None
        sae, chosen = replace(self.sae, skip=None).to(device), torch.tensor(self.features, device=device)
        return lambda values: torch.cat([sae.features(x)[:, chosen] for x in values.float().split(_ROWS)])

    def __call__(self, values: Array) -> NDArray[np.float64]:
        cpu = torch.device("cpu")
        return self.on(cpu)(on_device(values, cpu)).double().numpy()

    def arrays(self) -> dict[str, Any]:
        """What a result keeps, each under its layer's number."""
        named = {f"lift.{name}": getattr(self, name) for name in _LIFT}
        if self.sae is None:
            return named
        kept = {f"codes.{name}": x.cpu().numpy() for name, x in self.sae.tensors.items() if name in _ENCODING}
        return named | kept | {"codes.features": self.features}

    @classmethod
    def read(cls, result: Result, layer: int) -> "Observables":
        """Raises `KeyError` if an array is missing."""
        arrays, about = result.arrays, result.summary["dictionary"]
        lift: dict[str, Any] = {name: arrays[f"{layer}.lift.{name}"] for name in _LIFT}
        if not about:
            return cls(**lift)
        keys = {name: f"{layer}.codes.{name}" for name in _ENCODING}
        saved: dict[str, Any] = {
            name: torch.tensor(arrays[key]) for name, key in keys.items() if key in arrays
        }
        blank = Dictionary(saved["encoder"], saved["encoder_bias"], torch.zeros(0), torch.zeros(0))
        sae = replace(blank, **saved, **{name: about[name] for name in SAE_SETTINGS})
        return cls(**lift, sae=sae, features=arrays[f"{layer}.codes.features"])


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
    """`states` are the layer's inputs on the calibration text.

    `random` takes orthonormal directions, as many as the width allows. `spectral` takes half whitened
    principal components, and half random Fourier features at the median pairwise distance.
    """
    rng, size, width = stream(options.seed, f"observables {draw}", layer), options.size, len(states.mean)
    if options.dictionary == "random":
        return _whitened(layer, states, np.linalg.qr(rng.normal(size=(width, size)))[0], np.zeros(0))
    components = states.whitening[:, : size // 2]
    first, second = rng.integers(len(states.values), size=(2, _PAIRS))
    distances = np.linalg.norm(states.values[first] - states.values[second], axis=1)
    bandwidth = np.median(distances[distances > 0]) if distances.any() else 1.0
    count = size - components.shape[1]
    frequencies = rng.normal(size=(width, count)) / bandwidth
    return _whitened(layer, states, np.hstack([components, frequencies]), rng.uniform(0, 2 * np.pi, count))


def from_sae(sae: Dictionary, options: SpectrumOptions, layer: int, states: Vectors) -> Observables:
    """The features with the highest variance or firing rate on `states`."""
    sums = torch.zeros(3, len(sae), dtype=torch.float64)
    for rows in torch.from_numpy(states.values).split(_ROWS):
        codes = sae.features(rows.to(sae.bias))
        sums += torch.stack([(codes != 0).sum(0), codes.sum(0), codes.square().sum(0)]).cpu()
    rate, mean, square = (sums / len(states.values)).numpy()
    scores = rate if options.select == "firing-rate" else square - mean**2
    features = np.argsort(-scores, kind="stable")[: options.size]
    return _whitened(layer, states, np.zeros((len(states.mean), 0)), np.zeros(0), sae=sae, features=features)


def _whitened(layer: int, states: Vectors, directions: Floats, phases: Floats, **codes: Any) -> Observables:
    """With zero mean and unit covariance on `states`. Any that the others determine are dropped."""
    size = len(codes["features"]) if codes else directions.shape[1]
    plain = Observables(states.mean, directions, phases, np.zeros(size), np.eye(size), **codes)
    lifted = Vectors(plain(states.values).astype(np.float32))
    if not (lifted.whitening.size and states.axes[0].size):
        raise LesionError(
            f"At layer {layer}, the observables are the same for every token. Give more varied text."
        )
    return replace(plain, mean=lifted.mean, whitening=lifted.whitening)
