"""Circuits as users write them: a list of units, perhaps each with a role."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

from lesion.data import columns, files, text
from lesion.errors import LesionError, quote
from lesion.targets import Target, parse_units

Roles = dict[Target, str]
"""Each member's role, or an empty string."""

_UNIT_COLUMNS = ("layer", "unit", "units", "head", "heads")
_ROLE_COLUMNS = ("role", "group", "class")
_WHOLE = re.compile(r"[0-9]+(\.0+)?")


def read_file(path: Path, warnings: list[str]) -> Roles:
    """JSON, a table, or lines of units that may each start with `ROLE:`."""
    name = path.name
    content = text.decode(text.read_bytes(path), name, warnings)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*[\[{]", content):
        return from_object(_documents(content, name), name)
    for column in _UNIT_COLUMNS:
        with suppress(files.MissingColumnError):
            return _from_records(list(files.parse(content, name, warnings, column)), name, warnings)
    members: list[tuple[Target, str]] = []
    for number, line in enumerate(content.split("\n"), 1):
        role, _, units = line.partition("#")[0].rpartition(":")
        with _at(f"Line {number} of {name}"):
            members += [(unit, role.strip()) for unit in parse_units(units.replace('"', " "), places=True)]
    if path.suffix.lower() in (".csv", ".tsv"):
        _check_decimals(re.split(r"[\s,;]+", content), name, warnings)
    return _joined(members, name)


def from_object(value: object, name: str = "the circuit") -> Roles:
    """Units, records with a `unit`, or a mapping from each role to its units."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, Mapping):
        if len(value) == 1 and str(next(iter(value))).lower() in ("circuit", *_UNIT_COLUMNS[1:]):
            return from_object(next(iter(value.values())), name)
        members = []
        for role, units in value.items():
            with _at(f"The role {quote(role)} of {name}"):
                members += [(unit, str(role)) for unit in _units(units)]
        return _joined(members, name)
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
    if isinstance(items, list) and items and all(isinstance(item, Mapping) for item in items):
        return _from_records([(f"item {i} of {name}", item) for i, item in enumerate(items, 1)], name, [])
    return _joined([(unit, "") for unit in _units(items)], name)


def _documents(content: str, name: str) -> object:
    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(dict(pairs)) < len(pairs):
            raise LesionError(f"{name} has the same key twice, and one would be lost. Join their units.")
        return dict(pairs)

    # Numbers with a point stay text: the head 9.10 is not 9.1.
    decoder = json.JSONDecoder(parse_float=str, object_pairs_hook=fields)
    try:
        with suppress(json.JSONDecodeError):
            lines = [decoder.decode(line) for line in content.split("\n") if line.strip()]
            if len(lines) > 1:
                return lines
        return decoder.decode(content)
    except json.JSONDecodeError as error:
        raise LesionError(f"Line {error.lineno} of {name} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise LesionError(f"{name} is nested too deeply to be a circuit.") from None


def _units(value: object) -> list[Target]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = [tuple(item) if isinstance(item, list) else item for item in value]
    return parse_units(value, places=True)


def _from_records(records: list[columns.Record], name: str, warnings: list[str]) -> Roles:
    members, cells = [], []
    for place, fields in records:
        row = {columns.normalise(key): value for key, value in fields.items() if not columns.is_blank(value)}
        if not row:
            continue
        cell = next((row[column] for column in _UNIT_COLUMNS[1:] if column in row), None)
        if cell is None:
            raise LesionError(f"There is no unit at {place}. Give a column 'unit', or 'layer' and 'head'.")
        role = next((str(row[column]).strip() for column in _ROLE_COLUMNS if column in row), "")
        with _at(place[0].upper() + place[1:]):
            if "layer" in row and _WHOLE.fullmatch(str(cell).strip()):
                cell = _head(str(row["layer"]).strip(), str(cell).strip())
            members += [
                (unit, role) for unit in parse_units([cell] if isinstance(cell, tuple) else cell, places=True)
            ]
        cells.append(str(cell).strip())
    _check_decimals(cells, name, warnings)
    return _joined(members, name)


def _head(layer: str, head: str) -> str:
    """pandas writes whole numbers as 9.0 once a column has held a gap."""
    if not _WHOLE.fullmatch(layer):
        raise LesionError(f"The layer {quote(layer)} is not a whole number.")
    number, index = layer.partition(".")[0], head.partition(".")[0]
    if head == f"{layer}.0" and index != "0":
        raise LesionError(f"The head {head} may mean L{layer}H{layer} or L{layer}H0. Write it in that way.")
    return f"L{number}H{index}"


def _check_decimals(cells: list[str], name: str, warnings: list[str]) -> None:
    if cut := [cell for cell in cells if re.fullmatch(r"[0-9]+\.[1-9]", cell) and cell.endswith("1")]:
        warnings.append(
            f"{name} has the head {cut[0]}, which is also what a spreadsheet makes of {cut[0]}0. "
            "Write heads as in L9H10 to be safe."
        )


def _joined(members: list[tuple[Target, str]], name: str) -> Roles:
    """A unit that is listed twice keeps its first role."""
    if not members:
        raise LesionError(
            f"There are no units in {name}. Name some, or leave it out to have a circuit proposed."
        )
    roles: Roles = {}
    for unit, role in members:
        roles.setdefault(unit, role.encode(errors="replace").decode())
    return roles


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except LesionError as error:
        raise LesionError(f"{place}: {error}") from None
