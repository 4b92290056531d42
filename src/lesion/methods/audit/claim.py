"""The circuit under audit, from a list, a file or an earlier result."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.data import circuits
from lesion.data.circuits import Roles
from lesion.errors import LesionError, quote
from lesion.results.result import Result, load_result
from lesion.results.storage import INDEX
from lesion.targets import Place, Target
from lesion.units import HeadLike

CircuitLike = (
    str
    | os.PathLike[str]
    | Iterable[HeadLike]
    | Mapping[str, str | Iterable[HeadLike]]
    | pd.DataFrame
    | Result
)
# Where each kind of result names its units.
_NAMED = {
    "audit": ("circuit",),
    "backups": ("primary", "backups"),
    "retrieval": ("heads",),
    "sweep": ("top",),
}


@dataclass(frozen=True)
class Claim:
    roles: Roles
    path: str | None = None
    earlier: dict[str, Any] | None = None
    """The provenance of the result that named it."""
    warnings: list[str] = field(default_factory=list)
    picked: bool = True
    """Whether that result chose it from its prompts."""

    @property
    def setting(self) -> str | list[str] | None:
        """What repeats it on a command line. Roles can only be given in a file."""
        return self.path or (None if any(self.roles.values()) else [str(unit) for unit in self.roles])

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([(str(u), r) for u, r in self.roles.items()]).encode()).hexdigest()

    def cautions(self, model: dict[str, Any], prompts: Collection[str]) -> Iterator[str]:
        yield from self.warnings
        if not (self.earlier and self.picked):
            return
        if self.earlier["model"]["weights"] != model["weights"]:
            yield f"The circuit was found on other weights, those of {self.earlier['model']['name']}."
        if self.earlier["inputs"].get("prompts") in prompts:
            yield (
                "The circuit comes from a result on these same prompts, which flatters it. Audit it on "
                "others."
            )


def read_claim(circuit: "CircuitLike | Claim") -> Claim:
    if isinstance(circuit, Claim):
        return circuit
    if isinstance(circuit, Result):
        return _from_result(circuit, None)
    if isinstance(circuit, os.PathLike) or (isinstance(circuit, str) and _is_path(circuit)):
        path, warnings = Path(circuit).expanduser(), list[str]()
        if path.is_dir() or path.name == INDEX:
            return _from_result(load_result(path if path.is_dir() else path.parent), os.fspath(circuit))
        return Claim(_merged(circuits.read_file(path, warnings)), os.fspath(circuit), warnings=warnings)
    return Claim(_merged(circuits.from_object(circuit)))


def _is_path(text: str) -> bool:
    """A file that happens to be named like a unit does not count."""
    try:
        circuits.from_object(text)
    except LesionError:
        return os.path.exists(text) or bool(re.search(r"[/\\]|\.(txt|[ct]sv|jsonl?)$", text, re.I))  # noqa: PTH110
    return False


def _from_result(result: Result, path: str | None) -> Claim:
    if result.kind not in _NAMED:
        raise LesionError(
            f"A result of kind {quote(result.kind)} names no circuit. Give one of: {', '.join(_NAMED)}."
        )
    named: object = {key: result.summary[key] for key in _NAMED[result.kind]}
    if result.kind == "audit":
        named = result.tables["members"][["unit", "role"]]
    elif result.kind != "backups":
        named = result.summary[_NAMED[result.kind][0]]
    roles = _merged(circuits.from_object(named, f"that {result.kind} result"))
    return Claim(roles, path, result.provenance, picked=result.summary.get("proposed", True))


def _merged(roles: Roles) -> Roles:
    """A unit that is named at several places becomes one member, at all of them."""
    found: dict[Target, tuple[Place, str]] = {}
    for unit, role in roles.items():
        place, first = found.get(whole := replace(unit, at=None), ((), role))
        joint = None if place is None or unit.at is None else tuple(dict.fromkeys(place + unit.at))
        found[whole] = joint, first
    return {replace(unit, at=place): role for unit, (place, role) in found.items()}
