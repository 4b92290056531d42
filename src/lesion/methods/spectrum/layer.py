"""One layer's spectrum, its error bars, and the checks on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lesion.methods.spectrum.lifting import Cloud
from lesion.methods.spectrum.measuring import Measured
from lesion.methods.spectrum.request import Request
from lesion.methods.spectrum.system import System, realise
from lesion.stats.koopman import modes
from lesion.stats.koopman.halves import MEASURES, Convergence, Halves, invariance_residual
from lesion.stats.koopman.matching import Complexes


@dataclass(frozen=True)
class Layer:
    number: int
    system: System
    eigenvalues: pd.DataFrame
    convergence: Convergence
    row: dict[str, Any]
    """Of the table `layers`."""

    def curve(self) -> pd.DataFrame:
        means = dict(zip(MEASURES, np.exp(self.convergence.curve()[0]).T, strict=True))
        return pd.DataFrame({"layer": self.number, "tokens": self.convergence.tokens} | means)


def analyse(measured: Measured, halves: Halves, request: Request) -> Layer:
    number, sample = measured.frame.layer, measured.sample
    fit = sample.fit()
    system = realise(measured, fit, request.control)
    values, vectors = system.eigenvalues, system.eigenvectors
    table = discs(number, values, halves)
    errors, gaps = table["error"].to_numpy(), modes.gaps(values)
    table["mode"], table["modulus"] = range(len(values)), np.abs(values)
    table["resolved"] = (gaps - errors).min(1) > errors
    table["component"], table["angle"] = modes.nearest_components(system.C @ vectors, system.components)

    convergence = Convergence.of(sample, halves, request.control, request.seed)
    *residual, identity = invariance_residual(sample, fit)
    slopes = convergence.exponent()
    lifted = Cloud(measured.frame.observables(measured.inputs.values).astype(np.float32))
    row = {
        "layer": number,
        "size": len(values),
        "n_resolved": int(table["resolved"].sum()),
        "n_unstable": int((np.abs(values) > 1).sum()),
        "median_error": float(np.median(errors)),
        **with_interval("exponent", slopes[:, 0]),
        **{f"exponent_{name}": slopes[0, place] for place, name in enumerate(MEASURES) if place},
        **with_interval("residual", residual),
        "residual_identity": identity,
        "condition": float(np.linalg.cond(vectors)),
        "departure": modes.departure(system.A, values),
        "median_angle": float(table["angle"].median()),
        "gap": float(gaps.min()),
        "excitation": fit.excitation(),
        "kurtosis": measured.inputs.kurtosis(),
        "kurtosis_lifted": lifted.kurtosis(),
    }
    return Layer(number, system, table, convergence, row)


def discs(layer: int, values: Complexes, halves: Halves) -> pd.DataFrame:
    return pd.DataFrame(
        {"layer": layer, "real": values.real, "imag": values.imag, "error": halves.radii(values)}
    )


def with_interval(name: str, values: Any) -> dict[str, float]:
    return {f"{name}{end}": float(value) for end, value in zip(("", "_low", "_high"), values, strict=True)}
