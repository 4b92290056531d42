"""The options of a fit, checked without a model."""

from dataclasses import dataclass

from lesion.errors import LesionError
from lesion.methods.common import old as options

CONTROLS = ("raw", "residual")
ESTIMATORS = ("least-squares", "median-of-means")
SELECTIONS = ("variance", "firing-rate")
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
    select: str | None = None


def is_built_in(dictionary: object) -> bool:
    return isinstance(dictionary, str) and dictionary in ("spectral", "random")


def read_request(
    *,
    layers: object,
    dictionary: object,
    site: object,
    select: str | None,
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
    if select is not None:
        options.check_choice("selection rule", select, SELECTIONS)
    if is_built_in(dictionary) and (site, select) != (None, None):
        raise LesionError(
            f"--site and --select are for an SAE, but the dictionary is {dictionary}. Give --dictionary PATH."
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
        None if is_built_in(dictionary) else select or "variance",
    )
