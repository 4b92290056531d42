"""The options of an audit, checked before any model is needed."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lesion.errors import LesionError, quote
from lesion.methods.common import old as options
from lesion.units import UNITS, Kind, Target

CHECKS = ("competent", "necessary", "sufficient", "complete", "minimal", "specific", "robust")
COMPANIONS = ("probe", "retrieval", "dictionary")
TABLES = ("checks", "members", "takeover", "variants", "controls", "proposal", "prompts")
MAX_UNITS = 40

Band = tuple[float, float]
"""The least and the most that pass."""
ThresholdsLike = str | Iterable[str] | Mapping[str, float | tuple[float, float]]

# Those of `competent` and `minimal` depend on the metric and on the circuit's size.
_DEFAULTS: dict[str, Band] = {
    "necessary": (0.5, math.inf),
    "sufficient": (0.7, 1.3),
    "complete": (-math.inf, 0.1),
    "specific": (-math.inf, 0.1),
    "robust": (-math.inf, 0.05),
    "probe": (0.1, math.inf),
    "retrieval": (0.5, math.inf),
    "dictionary": (0.7, 1.3),
}
_RANGES, _CEILINGS = ("sufficient", "dictionary"), ("complete", "specific", "robust")
# Any other stays under 1. A larger share is a percentage without its sign, which would pass anything.
_LIMITS = {"necessary": 5, "sufficient": 5, "dictionary": 5, "specific": math.inf}


@dataclass(frozen=True)
class Request:
    kinds: list[Kind]
    """Those of the circuit, or to propose it from."""
    max_units: int
    given: dict[str, Band]
    skipped: list[str]

    @property
    def bands(self) -> dict[str, Band]:
        return _DEFAULTS | self.given

    @property
    def spelled(self) -> list[str] | None:
        """The thresholds that were set, as on a command line."""
        ends = {name: [repr(end) for end in band if math.isfinite(end)] for name, band in self.given.items()}
        return [f"{name}={':'.join(own)}" for name, own in ends.items()] or None


def read_request(
    members: Sequence[Target] | None,
    *,
    units: object,
    max_units: Any,
    thresholds: object,
    skip: object,
    ablation: object,
    holdout: object,
    metric: object,
    seed: object,
    dictionary: object,
    site: object,
) -> Request:
    options.check_shared(
        seed=seed, ablation="zero" if ablation is None else ablation, holdout=holdout, metric=metric
    )
    if members is not None and (units is not None or max_units is not None):
        raise LesionError(
            "--units and --max-units shape a proposed circuit. Leave them out, or leave out --circuit."
        )
    max_units = MAX_UNITS if max_units is None else max_units
    options.check_count("largest number of units", max_units)
    kinds = [unit.kind for unit in members or ()]
    if members is None:
        kinds = [UNITS[name] for name in _names(units or "heads", "kind of unit", list(UNITS))]
        if {Kind.MLP_OUT, Kind.NEURONS} <= set(kinds):
            raise LesionError("MLPs are made of neurons, so a circuit is proposed from one or the other.")
    if Kind.FEATURES in kinds and dictionary is None:
        raise LesionError("Features belong to a dictionary. Give it with --dictionary.")
    if dictionary is None and site is not None:
        raise LesionError("--site says where a dictionary sits. Give the dictionary with --dictionary.")
    skipped = [] if skip is None else _names(skip, "check", (*CHECKS, *COMPANIONS))
    return Request(sorted(set(kinds)), int(max_units), _read_thresholds(thresholds), skipped)


def _names(value: object, what: str, choices: Sequence[str]) -> list[str]:
    names = options.read_list(value, f"names for each {what}")
    for name in names:
        options.check_choice(what, name, choices)
    return list(dict.fromkeys(map(str, names)))


def _read_thresholds(value: object) -> dict[str, Band]:
    if value is None:
        return {}
    pairs: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):
        pairs = value.items()
    else:
        pairs = (str(item).partition("=")[::2] for item in options.read_list(value, "thresholds"))
    bands = {}
    for name, given in pairs:
        options.check_choice("check", name, (*CHECKS, *COMPANIONS))
        bands[str(name)] = _band(str(name), given)
    return bands


def _band(name: str, given: object) -> Band:
    parts = given.split(":") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    ends = [_number(part) for part in parts]
    most = _LIMITS.get(name, 1)
    if name in _RANGES and len(ends) == 2 and 0 <= ends[0] < ends[1] < most:
        return ends[0], ends[1]
    if len(ends) == 1 and 0 < ends[0] < most:
        return (-math.inf, ends[0]) if name in _CEILINGS else (ends[0], math.inf)
    example = f"{name}=0.8:1.2 or {name}=80%" if name in _RANGES else f"{name}=0.2"
    example += f" or {name}=20%" * (name not in (*_RANGES, "specific"))
    limit = f" and under {most}" * math.isfinite(most)
    raise LesionError(
        f"The threshold of {name} is {quote(given)}. Give a number above 0{limit}, as in {example}."
    )


def _number(value: object) -> float:
    """NaN if it is none."""
    if isinstance(value, str) and (
        found := re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]{1,2})?)(%?)", value.strip())
    ):
        return float(found[1]) / (100 if found[2] else 1)
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
