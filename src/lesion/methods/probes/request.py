"""The options of a probe, checked before any model is needed."""

from dataclasses import dataclass
from numbers import Real

from lesion.data.files.columns import normalise
from lesion.errors import LesionError, quote
from lesion.methods.common import old as options
from lesion.units import CONTINUATION, Place, parse_place, spell_place

KINDS = ("auto", "numeric", "log", "categorical")
TABLES = ("sites", "effects", "cuts", "patches", "routes", "sensitivity", "prompts")


@dataclass(frozen=True)
class Request:
    target: str
    places: list[Place] | None
    """None is the default, and an empty list is each position."""
    layers: list[int] | None
    group_by: str | None
    factors: list[str]
    """Empty without routes."""

    @property
    def at(self) -> list[str] | str | None:
        return None if self.places is None else [spell_place(place) for place in self.places] or "each"


def read_request(
    *,
    target: object,
    kind: object,
    at: object,
    layers: object,
    group_by: object,
    holdout: float,
    margin: object,
    all_sites: bool,
    routes: bool,
    factors: object,
    threshold: object,
) -> Request:
    options.check_choice("kind of target", kind, KINDS)
    options.check_shared(seed=0, holdout=holdout)
    for what, value, example in (("margin", margin, 0.1), ("threshold", threshold, 0.02)):
        if not isinstance(value, Real) or not 0 < float(value) < 1:
            raise LesionError(
                f"The {what} is {quote(value)}. Give a share between 0 and 1, such as {example}."
            )
    if (routes or all_sites) and not holdout:
        raise LesionError("--routes and --all-sites need held-out prompts. Raise --holdout.")
    if (factors is not None or threshold != 0.02) and not routes:
        raise LesionError("--factors and --threshold are options of --routes. Pass that too.")
    # A column's name may hold spaces.
    listed = [name for name in factors.split(",") if name.strip()] if isinstance(factors, str) else factors
    names = map(_column, [target] if factors is None else options.read_list(listed, "factors"))
    return Request(
        _column(target),
        _places(at),
        None if layers is None else options.read_layers(layers),
        None if group_by is None else _column(group_by),
        list(dict.fromkeys(names)) if routes else [],
    )


def _column(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise LesionError(f"{quote(name)} is not the name of a column.")
    return normalise(name)


def _places(at: object) -> list[Place] | None:
    if at is None:
        return None
    if isinstance(at, str) and at.strip().lower() == "each":
        return []
    places = [parse_place(item) for item in options.read_list(at, "positions")]
    if any(place is None or CONTINUATION in place for place in places):
        raise LesionError(
            f"A probe reads one token of the prompt, so it cannot be at {quote(at)}. Give positions, "
            "names of spans, or each."
        )
    return places
