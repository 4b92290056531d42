"""One layer's fitted system, its spectrum with error bars, and the checks on it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from lesion.methods.common.part import PartialResult
from lesion.methods.spectrum.moments import MeasuredLayer
from lesion.methods.spectrum.observables import Vectors
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.stats.estimate import Estimate
from lesion.stats.koopman import modes
from lesion.stats.koopman.estimate import Fit, whitening
from lesion.stats.koopman.halves import MEASURES, Convergence, Halves, invariance_residual
from lesion.stats.koopman.matching import Complexes


def analyse(
    measured: MeasuredLayer, halves: Halves, options: SpectrumOptions
) -> tuple[PartialResult, Convergence]:
    """The layer's rows of each table, and its arrays."""
    number, moments = measured.layer, measured.moments
    fit = moments.fit()
    system = _system(measured, fit, options.control)
    values, vectors = (np.asarray(system[name] @ [1, 1j], complex) for name in ("values", "vectors"))
    table = discs(number, values, halves)
    errors, gaps = table["error"].to_numpy(), modes.gaps(values)
    table["mode"], table["modulus"] = range(len(values)), np.abs(values)
    table["resolved"] = (gaps - errors).min(1) > errors
    table["component"], table["angle"] = modes.nearest_components(system["C"] @ vectors, system["components"])

    convergence = Convergence.of(moments, halves, options.control, options.seed)
    value, low, high, identity = invariance_residual(moments, fit)
    slopes = convergence.exponent()
    lifted = Vectors(measured.observables(measured.inputs.values).astype(np.float32))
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
        "condition": (condition := float(np.linalg.cond(vectors))),
        # Bauer and Fike: no eigenvalue moves further than the condition number times the matrix does.
        "bound": condition * fit.error_bound(options.control, moments.counts.sum()),
        "departure": modes.departure(system["A"], values),
        "median_angle": float(table["angle"].median()),
        "gap": float(gaps.min()),
        "excitation": fit.excitation(),
        "kurtosis": measured.inputs.kurtosis(),
        "kurtosis_lifted": lifted.kurtosis(),
    }
    means = dict(zip(MEASURES, np.exp(convergence.curve()[0]).T, strict=True))
    curve = pd.DataFrame({"layer": number, "tokens": convergence.tokens} | means)
    tables = {"eigenvalues": table, "layers": pd.DataFrame([row]), "convergence": curve}
    arrays = {f"{number}.{name}": array for name, array in system.items()}
    return PartialResult(tables=tables, arrays=arrays), convergence


def discs(layer: int, values: Complexes, halves: Halves) -> pd.DataFrame:
    """Each eigenvalue, with the radius of its 95% disc as `error`."""
    return pd.DataFrame(
        {"layer": layer, "real": values.real, "imag": values.imag, "error": halves.radii(values)}
    )


def _system(measured: MeasuredLayer, fit: Fit, control: str) -> dict[str, Any]:
    """The arrays that `Koopman` reads: the fit in the model's coordinates, with Ψ whitened anew.

    For the control's covariance Σ, `drive` is [size, size] BΣBᵀ, and `write_scale` [1] the root of Σ's
    largest eigenvalue. `values` and `vectors` are A's, with real and imaginary parts on a last axis.
    """
    moments, old = measured.moments, measured.observables
    plain = replace(moments, robust=False).fit() if moments.robust else fit
    middle, white = plain.moments[0, fit.before], whitening(plain.covariance(fit.before, fit.before))
    colour = np.linalg.inv(white)
    # The whitened write is `into @ (u − its mean)`, and the rows of `into` are orthogonal.
    into = measured.write_whitening.T
    back = into.T / np.square(into).sum(1)

    gain, feedback = white @ fit.coefficients[:, fit.controls], fit.slopes(fit.controls, fit.before)
    writes = fit.covariance(fit.controls, fit.controls)
    if control == "residual":
        writes = writes - feedback @ fit.covariance(fit.before, fit.controls)
    offset = white @ (fit.coefficients[:, 0] + fit.transition("raw") @ middle - middle)
    states = measured.states.sum(0) / moments.counts.sum()
    largest = linalg.eigvalsh(back @ writes @ back.T, subset_by_index=(len(back) - 1, len(back) - 1))
    transition = white @ fit.transition(control) @ colour
    values, vectors = modes.decompose(transition)
    centred = replace(old, mean=old.mean + middle @ np.linalg.pinv(old.whitening))
    return {
        "A": transition,
        "B": gain @ into,
        "C": (states[:, 1:] - np.outer(states[:, 0], middle)) @ white,
        "K": back @ feedback @ colour,
        "offset": offset - gain @ into @ measured.write_mean,
        "mean": old.centre + states[:, 0],
        "drive": gain @ writes @ gain.T,
        "write_scale": np.sqrt(largest.clip(0)),
        "components": measured.inputs.axes[1][:, : moments.size].copy(),
        "values": np.stack([values.real, values.imag], -1),
        "vectors": np.stack([vectors.real, vectors.imag], -1),
    } | replace(centred, whitening=old.whitening @ white).arrays()
