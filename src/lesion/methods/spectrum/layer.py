"""One layer's spectrum, its error bars, and the checks on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lesion.methods.spectrum.moments import MeasuredLayer
from lesion.methods.spectrum.observables import Vectors
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.spectrum.system import System, system_of
from lesion.stats.estimate import Estimate
from lesion.stats.koopman import modes
from lesion.stats.koopman.halves import MEASURES, Convergence, Halves, invariance_residual
from lesion.stats.koopman.matching import Complexes


@dataclass(frozen=True)
class LayerSpectrum:
    number: int
    system: System
    eigenvalues: pd.DataFrame
    convergence: Convergence
    row: dict[str, Any]
    """Of the table `layers`."""

    def curve(self) -> pd.DataFrame:
        means = dict(zip(MEASURES, np.exp(self.convergence.curve()[0]).T, strict=True))
        return pd.DataFrame({"layer": self.number, "tokens": self.convergence.tokens} | means)


def analyse(measured: MeasuredLayer, halves: Halves, options: SpectrumOptions) -> LayerSpectrum:
    number, moments = measured.coordinates.layer, measured.moments
    fit = moments.fit()
    system = system_of(measured, fit, options.control)
    values, vectors = system.eigenvalues, system.eigenvectors
    table = discs(number, values, halves)
    errors, gaps = table["error"].to_numpy(), modes.gaps(values)
    table["mode"], table["modulus"] = range(len(values)), np.abs(values)
    table["resolved"] = (gaps - errors).min(1) > errors
    table["component"], table["angle"] = modes.nearest_components(system.C @ vectors, system.components)

    convergence = Convergence.of(moments, halves, options.control, options.seed)
    value, low, high, identity = invariance_residual(moments, fit)
    slopes = convergence.exponent()
    lifted = Vectors(measured.coordinates.observables(measured.inputs.values).astype(np.float32))
    row = {
        "layer": number,
        "size": len(values),
        "n_resolved": int(table["resolved"].sum()),
        "n_unstable": int((np.abs(values) > 1).sum()),
        "median_error": float(np.median(errors)),
        **Estimate(*slopes[:, 0].tolist()).columns("exponent"),
        **{f"exponent_{name}": slopes[0, place] for place, name in enumerate(MEASURES) if place},
        **Estimate(value, low, high).columns("residual"),
        "residual_identity": identity,
        "condition": float(np.linalg.cond(vectors)),
        "departure": modes.departure(system.A, values),
        "median_angle": float(table["angle"].median()),
        "gap": float(gaps.min()),
        "excitation": fit.excitation(),
        "kurtosis": measured.inputs.kurtosis(),
        "kurtosis_lifted": lifted.kurtosis(),
    }
    return LayerSpectrum(number, system, table, convergence, row)


def discs(layer: int, values: Complexes, halves: Halves) -> pd.DataFrame:
    """Each eigenvalue, with the radius of its 95% disc as `error`."""
    return pd.DataFrame(
        {"layer": layer, "real": values.real, "imag": values.imag, "error": halves.radii(values)}
    )
