"""The options of a fit, checked without a model."""

from dataclasses import dataclass

from lesion.errors import LesionError
from lesion.methods import options

CONTROLS = ("raw", "residual")
ESTIMATORS = ("least-squares", "median-of-means")
BUILT_IN = ("spectral", "random")
TABLES = ("eigenvalues", "layers", "convergence", "comparison", "other_eigenvalues", "text")
_LEAST_WINDOWS = 16
_MOST_OBSERVABLES = 4096


@dataclass(frozen=True)
class Request:
    layers: list[int] | None
    size: int
    control: str
    estimator: str
    length: int
    windows: int | None
    seed: int


def read_request(
    *,
    layers: object,
    size: int,
    control: str,
    estimator: str,
    length: int,
    windows: int | None,
    seed: int,
) -> Request:
    options.check_shared(seed=seed)
    options.check_count("number of observables", size, 2)
    if size > _MOST_OBSERVABLES:
        raise LesionError(
            f"{size:,} observables are too many to solve for. Give at most {_MOST_OBSERVABLES:,}."
        )
    options.check_choice("control", control, CONTROLS)
    options.check_choice("estimator", estimator, ESTIMATORS)
    options.check_count("window length", length, 4)
    if windows is not None:
        options.check_count("number of windows", windows, _LEAST_WINDOWS)
    return Request(
        None if layers is None else options.read_layers(layers),
        int(size),
        control,
        estimator,
        int(length),
        None if windows is None else int(windows),
        int(seed),
    )
