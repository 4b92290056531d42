"""Circuits as users write them: lines of text, a table, JSON, or a Python literal."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.circuits.graphs import from_graph, is_graph
from lesion.data.circuits.members import (
    MAX_UNITS,
    Circuit,
    Member,
    Number,
    as_member,
    as_members,
    at,
    kind_of,
    limited,
    whole,
)
from lesion.data.circuits.tables import check_header, field_of, from_records, names_units
from lesion.data.files import decoding, tables
from lesion.data.files.columns import Record, normalise
from lesion.errors import LesionError, quote
from lesion.units import Kind, split_list

# Parsing takes up to 25 times a file's size in memory, and for Python's own parser 600 times.
_MAX_GRAPH, _MAX_LIST, _MAX_LITERAL = 32 * 2**20, 4 * 2**20, 2**19
_HEADER_LINES = 20
_LITERAL = re.compile(r"(?:\s|#.*\n)*+(?:\w+\s*=\s*)?(?=[\[{]|\(\s*[('\"])")
_WRAPPERS = ("circuit", "unit", "units", "nodes", "members", "roles")
_NOTES = ("model", "model_name", "task", "name", "title", "description", "note", "notes", "comment", "source")
_FIGURES = ("score", "scores", "threshold", "metric", "faithfulness", "seed", "version", "metadata")


def read_file(path: Path, warnings: list[str]) -> Circuit:
    name, ending = path.name, path.suffix.lower()
    if ending in (".pt", ".pth", ".pkl"):
        raise LesionError(f"{name} is a pickle, which lesion does not open. Save a graph with its to_json.")
    data = decoding.read_bytes(path, _MAX_GRAPH)
    _check_size(len(data), _MAX_GRAPH if b'"in_graph"' in data else _MAX_LIST, name)
    content = decoding.decode(data, name)
    if ending in (".json", ".jsonl") or _LITERAL.match(content):
        return from_object(_document(content, name), name)
    _check_size(len(content), _MAX_LIST, name)
    if content.count("\n") > MAX_UNITS + _HEADER_LINES:
        raise LesionError(f"{name} has over {MAX_UNITS:,} lines, which is too many for a circuit.")
    if (records := _table(content, name, warnings)) is not None:
        return Circuit(from_records(records, name), name)
    return Circuit(_lines(content, name, cells=ending in (".csv", ".tsv")), name)


def _check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise LesionError(
            f"{name} is over {limit / 2**20:g} MB, too large for a circuit. List only its members."
        )


def _table(content: str, name: str, warnings: list[str]) -> list[Record] | None:
    top = re.split(r"\n(?:[\s,;]*\n)?", content, maxsplit=_HEADER_LINES)[:_HEADER_LINES]
    rows = [[cell.strip(' "') for cell in re.split(r"[,;\t|]", line[:2000])] for line in top]
    # A title can be named like a column, but a header has more such names.
    header = max(rows, key=lambda cells: sum(bool(field_of(cell)) for cell in cells))
    for column in filter(names_units, header):
        check_header(header, name)
        with suppress(tables.MissingColumnError):
            return list(tables.parse(content.encode(), name, warnings, normalise(column)))
    return None


def _lines(content: str, name: str, *, cells: bool) -> list[Member]:
    """A role alone on its line holds until the next, or until an indented list ends."""
    members, last = list[Member](), 0
    heading, depth, indented, carried = "", 0, False, False
    limited(re.finditer(r"\([^()]*\)|[^\s,;]+", re.sub(r"(?m)#.*|^.*:", "", content)))
    for number, line in enumerate(content.split("\n"), 1):
        line = re.sub(r"""["\[\]]|(?<!\w)'|'(?!\w)""", "", line.partition("#")[0]).rstrip()
        indent, body = len(line) - len(line.lstrip()), re.sub(r"^\s*[-*•]\s+", "", line).strip(" \t\xa0,;")
        if not body:
            continue
        role, colon, units = (part.strip() for part in body.rpartition(":"))
        with at(f"line {number} of {name}"):
            if normalise(role) == "role" and units and not _are_units(units):
                members[last:] = [replace(member, role=units) for member in members[last:]]
                continue
            if colon and _are_units(role) and units:
                if (
                    _are_units(units)
                    or not re.search(r"[^\W\d]", units)
                    or units.lower() in ("true", "false")
                ):
                    raise LesionError(f"{quote(units)} is no role for {quote(role)}. Write ROLE: UNITS.")
                role, units, heading, carried = units, role, "", False
            elif colon:
                if (
                    any(_are_units(word) and word[0].isalpha() for word in re.split("[,;]", role)[:-1])
                    or ":" in role
                ):
                    raise LesionError("It has several roles. Start a new line for each.")
                heading, depth, indented, carried = role, indent, False, not units or line.endswith(",")
            else:
                if indent <= depth and (indented or not carried):
                    heading = ""
                role, indented = heading, indent > depth
            last, kind = len(members), kind_of(role)
            role = "" if normalise(role) in _WRAPPERS else role
            members += [as_member(item, role, kind, cell=cells) for item in split_list(units)]
    return members


def _are_units(words: object) -> bool:
    try:
        return bool(as_members(words))
    except LesionError:
        return False


def from_object(value: object, name: str = "the circuit") -> Circuit:
    """Units, records with a `unit`, a mapping from each role to its units, or a graph."""
    if isinstance(value, str) and _LITERAL.match(value):
        value = _document(value, name)
    if isinstance(value, pd.DataFrame):
        check_header(value.columns, name)
        limited(value.index)
        # An index such as (layer, head) is part of the table.
        named = [level for level in value.index.names if field_of(level) and level not in value.columns]
        value = (value.reset_index(named) if named else value).to_dict("records")
    if isinstance(value, Mapping):
        return from_graph(value, name) if is_graph(value) else _from_mapping(value, name)
    return Circuit(_listed(value, name), name)


def _listed(value: object, name: str, role: str = "", kind: Kind | None = None) -> list[Member]:
    items = limited(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
    if not (isinstance(items, list) and items and all(isinstance(item, Mapping) for item in items)):
        return as_members(items, role, kind)
    typed: dict[object, object] = {"type": kind.word} if kind else {}
    records: list[Record] = [
        (f"item {number} of {name}", item if "type" in map(field_of, item) else {**item, **typed})
        for number, item in enumerate(items, 1)
    ]
    return [replace(own, role=own.role or role) for own in from_records(records, name)]


def _from_mapping(mapping: Mapping[Any, Any], name: str) -> Circuit:
    limited(mapping)
    fields = {field_of(key) for key in mapping}
    if "layer" in fields or (
        any(map(names_units, mapping)) and fields & {"type", "position", "in_circuit", "role"}
    ):
        return Circuit(_listed(_rows(mapping, name), name), name)
    mapping = {key: own for key, own in mapping.items() if not _is_note(normalise(key), own)}
    if len(mapping) == 1 and normalise(only := next(iter(mapping))) in (*_WRAPPERS, "head", "heads"):
        return from_object(mapping[only], name)
    members: list[Member] = []
    for key, value in mapping.items():
        with at(f"the role {quote(key)} of {name}"):
            members += _entry(key, value, name)
        if len(members) > MAX_UNITS:
            break
    return Circuit(members, name)


def _is_note(key: str, value: object) -> bool:
    return key in _FIGURES or (key in _NOTES and isinstance(value, str | None) and not _are_units(value))


def _entry(key: object, value: object, name: str) -> list[Member]:
    """A role and its units, a layer and its heads, or a unit and what is said of it."""
    if isinstance(value, Real | Number) and not isinstance(value, bool):
        raise LesionError(f"It holds the number {value}. Give a list of units: scores are no circuit.")
    if isinstance(key, tuple) or (isinstance(key, str) and _are_units(key)):
        if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
            raise LesionError(
                "It is a unit with a list of values, and scores are no circuit. List the members."
            )
        said = (
            value
            if isinstance(value, Mapping)
            else {"in_circuit" if isinstance(value, bool) else "role": value}
        )
        return from_records([("its value", {**said, "unit": key})], name)
    listed = limited(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else None
    if whole(key) is not None and listed and all(isinstance(head, int | np.integer) for head in listed):
        return [as_member((whole(key), head)) for head in listed]
    if isinstance(value, Mapping):
        inner = _from_mapping(value, name).members
        if kind_of(key) not in (None, Kind.HEADS) and any(own.unit.kind is Kind.HEADS for own in inner):
            raise LesionError("Write these units by name, as in L3MLP or L3N120.")
        return [replace(own, role=own.role or str(key)) for own in inner]
    return _listed(value if listed is None else listed, name, str(key), kind_of(key))


def _rows(mapping: Mapping[Any, Any], name: str) -> Iterator[dict[Any, Any]]:
    """Of one record, or of a record of columns. pandas writes each column as row label → value."""
    cells = {key: list(own.values()) if isinstance(own, Mapping) else own for key, own in mapping.items()}
    lists = {key: own for key, own in cells.items() if isinstance(own, list | np.ndarray | pd.Series)}
    if not any(map(names_units, lists)):
        return iter([cells])
    if len({len(own) for own in lists.values()}) > 1:
        raise LesionError(f"The lists of {name} differ in length, so they are not the columns of a table.")
    return (cells | dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))


def _document(content: str, name: str) -> object:
    decoder = json.JSONDecoder(parse_float=Number, object_pairs_hook=lambda pairs: _unique(pairs, name))
    try:
        with suppress(json.JSONDecodeError):
            return decoder.decode(content)
        _check_size(len(content), _MAX_LIST, name)
        with suppress(json.JSONDecodeError):
            lines = limited(line for line in content.split("\n") if line.strip())
            return [decoder.decode(str(line)) for line in lines]
        _check_size(len(content), _MAX_LITERAL, f"{name} is not valid JSON, and as a Python literal it")
        start = found.end() if (found := _LITERAL.match(content)) else 0
        source = "\n" * content.count("\n", 0, start) + content[start:]
        return _literal(ast.parse(source, mode="eval").body, source.encode().split(b"\n"), name)
    except SyntaxError as error:
        raise LesionError(
            f"Line {error.lineno} of {name} is not valid JSON, nor a plain Python list."
        ) from None
    except (RecursionError, MemoryError):
        raise LesionError(f"{name} is nested too deeply to be a circuit.") from None
    except (ValueError, TypeError) as error:
        raise LesionError(f"{name} is not a list of units: {error}.") from None


def _literal(node: ast.expr | None, lines: list[bytes], name: str) -> object:
    """As `ast.literal_eval`, which would turn 9.10 into 9.1 and lose a set's order. Nothing is run."""
    match node:
        case ast.Constant(value=float()):
            return Number(lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode())
        case ast.Constant():
            return node.value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List() | ast.Set() | ast.Tuple():
            items = [_literal(item, lines, name) for item in node.elts]
            return tuple(items) if isinstance(node, ast.Tuple) else items
        case ast.Dict():
            keys, values = ([_literal(own, lines, name) for own in part] for part in (node.keys, node.values))
            return _unique(list(zip(keys, values, strict=True)), name)
        case ast.Name(id="true" | "false" | "null" as constant):  # JSON with a trailing comma.
            return json.loads(constant)
        case ast.Name() | ast.Attribute() if _are_units(word := ast.unparse(node)):
            return word
    raise LesionError(
        f"Line {getattr(node, 'lineno', 1)} of {name} is not valid JSON, nor a plain Python list. "
        "Code is never run."
    )


def _unique(pairs: list[tuple[Any, object]], name: str) -> dict[Any, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise LesionError(f"{name} has the same key twice, and one would be lost. Join their units.")
    return fields
