"""The options of a backup search, checked before any model is needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lesion.data.tokens.examples import Reading
from lesion.errors import LesionError
from lesion.methods.common import old as options
from lesion.units import NOUNS, UNITS, Kind, Target, parse_units

FOUND = "found"
MOST_IN_SYNERGY = 24


@dataclass(frozen=True)
class Request:
    kind: Kind
    primary: list[Target] | None
    known: list[Target] | None
    synergy: list[Target] | None
    """Empty for the primaries and the backups that are found."""
    reading: Reading

    @property
    def named(self) -> list[Target]:
        return [*(self.primary or ()), *(self.known or ()), *(self.synergy or ())]

    def mapped(self, change: Callable[[Target], Target]) -> "Request":
        primary, known, synergy = (
            own and list(map(change, own)) for own in (self.primary, self.known, self.synergy)
        )
        return replace(self, primary=primary, known=known, synergy=synergy)


def read_request(
    *,
    units: str,
    primary: object,
    known: object,
    synergy: object,
    positions: str,
    top_logits: int | None,
    dictionary: object,
    site: object,
) -> Request:
    options.check_choice("kind of unit", units, list(UNITS))
    options.check_choice("choice of positions", positions, ("last", "earlier", "all"))
    if top_logits is not None:
        options.check_count("number of top logits", top_logits, 2)
    found = isinstance(synergy, str) and synergy.strip().lower() == FOUND
    request = Request(
        UNITS[units],
        _units(primary, "primaries", "Name some, or leave it out to have them proposed."),
        _units(known, "known backups", "Name some, or leave it out."),
        [] if found else _units(synergy, "units for synergy", f"Name some, or write {FOUND}."),
        Reading(positions, None if top_logits is None else int(top_logits)),
    )
    if stray := [unit for unit in request.known or () if unit.kind is not request.kind]:
        raise LesionError(
            f"The known backup {stray[0]} cannot be ranked among {NOUNS[request.kind]}s. Change --units."
        )
    if len(request.synergy or ()) > MOST_IN_SYNERGY:
        raise LesionError(f"Synergy measures every pair, so it takes at most {MOST_IN_SYNERGY} units.")
    features = Kind.FEATURES in (request.kind, *(unit.kind for unit in request.named))
    if features and dictionary is None:
        raise LesionError("Features belong to a dictionary. Give it with --dictionary.")
    if not features and (dictionary is not None or site is not None):
        raise LesionError(
            "--dictionary and --site need --units features, or a feature such as F1234 as a primary."
        )
    return request


def table_names(compare: bool, synergy: bool, until_gone: bool) -> list[str]:
    """Those that the result may have."""
    names = ["scores", "knockout", "controls", "proposal", "screen", "prompts"]
    names += ["wake_up", "hand_off", "freezing", "collateral"]
    names += ["comparison", "baselines", "paired_tests"] * compare
    return names + ["synergy", "dormancy"] * synergy + ["removal", "rounds"] * until_gone


def _units(values: object, what: str, remedy: str) -> list[Target] | None:
    if values is None:
        return None
    if not (units := parse_units(values)):
        raise LesionError(f"The list of {what} is empty. {remedy}")
    return units
