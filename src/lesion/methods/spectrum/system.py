"""A layer's fitted system, in the form that a result keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from lesion.errors import LesionError
from lesion.methods.spectrum.moments import MeasuredLayer
from lesion.methods.spectrum.observables import Observables, SelectedFeatures
from lesion.stats.bootstrap import Floats
from lesion.stats.koopman import modes
from lesion.stats.koopman.estimate import Fit, whitening
from lesion.stats.koopman.matching import Complexes

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class System:
    """`Ψ(x') ≈ A Ψ(x) + B u + offset` and `x ≈ C Ψ(x) + mean`. Under the residual control, u is u − KΨ(x).

    Ψ has zero mean and unit covariance on the fitted tokens.
    """

    observables: Observables
    A: Floats
    B: Floats
    C: Floats
    K: Floats
    offset: Floats
    mean: Floats
    drive: Floats
    """[size, size] BΣBᵀ, for the control's covariance Σ."""
    write_scale: Floats
    """[1] the root of Σ's largest eigenvalue."""
    components: Floats
    """[width, at most size] the principal components of x."""
    values: Floats
    vectors: Floats
    """[size, 2] and [size, size, 2] A's eigenvalues and eigenvectors, as real and imaginary parts."""

    @property
    def eigenvalues(self) -> Complexes:
        return np.asarray(self.values @ [1, 1j], complex)

    @property
    def eigenvectors(self) -> Complexes:
        return np.asarray(self.vectors @ [1, 1j], complex)

    def arrays(self, layer: int) -> dict[str, NDArray[Any]]:
        named = vars(self) | {f"lift.{name}": value for name, value in vars(self.observables).items()}
        if codes := self.observables.codes:
            named |= {f"codes.{name}": value for name, value in codes.arrays().items()}
        return {f"{layer}.{name}": value for name, value in named.items() if isinstance(value, np.ndarray)}

    @classmethod
    def read(cls, arrays: Arrays, layer: int, sae: Mapping[str, Any] | None) -> "System":
        """`sae` is the summary's `dictionary`. Raises `KeyError` if an array is missing."""
        if not arrays:
            raise LesionError(
                "This spectrum was fitted with --no-text (keep_text=False), which leaves out its matrices, "
                "since they give away the text's words. Fit it again without that."
            )
        lift: dict[str, Any] = {f.name: arrays[f"{layer}.lift.{f.name}"] for f in fields(Observables)[:-1]}
        if sae:
            stored = {name.removeprefix(f"{layer}.codes."): value for name, value in arrays.items()}
            lift["codes"] = SelectedFeatures.read(stored, sae)
        return cls(Observables(**lift), *(np.array(arrays[f"{layer}.{f.name}"]) for f in fields(cls)[1:]))


def system_of(measured: MeasuredLayer, fit: Fit, control: str) -> System:
    """Take a fit from the coordinates that it was summed in to the model's, and whiten Ψ anew."""
    coordinates, moments = measured.coordinates, measured.moments
    plain = replace(moments, robust=False).fit() if moments.robust else fit
    middle, spread = plain.moments[0, fit.before], plain.covariance(fit.before, fit.before)
    white = whitening(spread)
    colour = np.linalg.inv(white)
    # The whitened write is `into @ (u − its mean)`, and the rows of `into` are orthogonal.
    into = coordinates.write_whitening.T
    back = into.T / np.square(into).sum(1)

    gain, feedback = white @ fit.coefficients[:, fit.controls], fit.slopes(fit.controls, fit.before)
    writes = fit.covariance(fit.controls, fit.controls)
    if control == "residual":
        writes = writes - feedback @ fit.covariance(fit.before, fit.controls)
    offset = white @ (fit.coefficients[:, 0] + fit.transition("raw") @ middle - middle)
    states = measured.states / moments.counts.sum()
    last = len(back) - 1
    largest = linalg.eigvalsh(back @ writes @ back.T, subset_by_index=(last, last))
    transition = white @ fit.transition(control) @ colour
    values, vectors = modes.decompose(transition)
    old = coordinates.observables
    return System(
        replace(old, mean=old.mean + middle @ np.linalg.pinv(old.whitening), whitening=old.whitening @ white),
        A=transition,
        B=gain @ into,
        C=(states[:, 1:] - np.outer(states[:, 0], middle)) @ white,
        K=back @ feedback @ colour,
        offset=offset - gain @ into @ coordinates.write_mean,
        mean=old.centre + states[:, 0],
        drive=gain @ writes @ gain.T,
        write_scale=np.sqrt(largest.clip(0)),
        components=measured.inputs.axes[1][:, : moments.size].copy(),
        values=np.stack([values.real, values.imag], -1),
        vectors=np.stack([vectors.real, vectors.imag], -1),
    )
