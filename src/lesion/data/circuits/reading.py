"""Circuits as users write them: lines of text, a table, JSON, or a Python literal."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.circuits import edge_names
from lesion.data.circuits.graphs import GRAPH_LIMIT, from_edges, from_graph, is_graph
from lesion.data.circuits.members import (
    EXAMPLES,
    UNIT_LIMIT,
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
from lesion.data.files import decoding, json_files, tables
from lesion.data.files.columns import Record, normalise
from lesion.errors import LesionError, Limit, quote
from lesion.units import Kind, split_list

_LIST_LIMIT = Limit(4 * 2**20, "bytes", UNIT_LIMIT.remedy)
# Parsing one takes up to 600 times its size in memory.
_LITERAL_LIMIT = Limit(2**19, "bytes", "That is too much for a Python literal, and it is not valid JSON.")
_LITERAL = re.compile(r"(?:\s|#.*\n)*+(?:\w+\s*=\s*)?(?=[\[{]|\(\s*[('\"])")
_WRAPPERS = ("circuit", "unit", "units", "nodes", "members", "roles")
_NOTES = ("model", "model_name", "task", "name", "title", "description", "note", "notes", "comment", "source")
_FIGURES = ("score", "scores", "threshold", "metric", "faithfulness", "seed", "version", "metadata")


def read_file(path: Path, warnings: list[str]) -> Circuit:
    name, ending = path.name, path.suffix.lower()
    data = decoding.read_bytes(path, GRAPH_LIMIT)
    if b'"in_graph"' not in data:
        _LIST_LIMIT.check(len(data), name)
    content = decoding.decode(data, name)
    if ending in (".json", ".jsonl") or _LITERAL.match(content):
        return from_object(_document(content, name), name)
    _LIST_LIMIT.check(len(content), name)
    replace(UNIT_LIMIT, what="lines").check(content.count("\n") - tables.TITLE_LINES, name)
    if _lists_edges(content):
        return from_edges(limited(edge_names.items(content)), name)
    # A title can be named like a column, but a header has more such names.
    headers = (cells for *_, cells in tables.possible_headers(tables.top_lines(data, name), name))
    header = max(headers, key=lambda cells: sum(bool(field_of(cell)) for cell in cells), default=[])
    for column in filter(names_units, header):
        check_header(header, name)
        with suppress(tables.MissingColumnError):
            records = list(tables.parse(data, name, warnings, normalise(column)))
            return Circuit(from_records(records, name), name)
    return Circuit(_lines(content, name, cells=ending in (".csv", ".tsv")), name)


def _lists_edges(text: str) -> bool:
    return edge_names.is_edge(next(edge_names.items(text), None))


def _lines(content: str, name: str, *, cells: bool) -> list[Member]:
    """Read lines of `ROLE: UNITS`. A role alone holds until the next, or until its indented list ends."""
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
                is_value = not re.search(r"[^\W\d]", units) or units.lower() in ("true", "false")
                if is_value or _are_units(units):
                    raise LesionError(f"{quote(units)} is no role for {quote(role)}. Write ROLE: UNITS.")
                role, units, heading, carried = units, role, "", False
            elif colon:
                words = re.split("[,;]", role)[:-1]
                if ":" in role or any(_are_units(word) and word[0].isalpha() for word in words):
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
    if isinstance(value, str) and _lists_edges(value):
        value = edge_names.items(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = listed = limited(value)
        if listed and edge_names.is_edge(listed[0]):
            return from_edges(listed, name)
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
    return [replace(member, role=member.role or role) for member in from_records(records, name)]


def _from_mapping(mapping: Mapping[Any, Any], name: str) -> Circuit:
    limited(mapping)
    fields = {field_of(key) for key in mapping}
    describes_units = fields & {"type", "position", "in_circuit", "role"}
    if "layer" in fields or (describes_units and any(map(names_units, mapping))):
        return Circuit(_listed(_rows(mapping, name), name), name)
    mapping = {key: value for key, value in mapping.items() if not _is_note(normalise(key), value)}
    if len(mapping) == 1 and normalise(only := next(iter(mapping))) in (*_WRAPPERS, "head", "heads"):
        return from_object(mapping[only], name)
    members: list[Member] = []
    for key, value in mapping.items():
        with at(f"the role {quote(key)} of {name}"):
            members += _entry(key, value, name)
        if len(members) > UNIT_LIMIT.most:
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
            raise LesionError("It is a unit with a list of values. List the members: scores are no circuit.")
        field = "in_circuit" if isinstance(value, bool) else "role"
        said = value if isinstance(value, Mapping) else {field: value}
        return from_records([("its value", {**said, "unit": key})], name)
    listed = limited(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else None
    if whole(key) is not None and listed and all(isinstance(head, int | np.integer) for head in listed):
        return [as_member((whole(key), head)) for head in listed]
    if isinstance(value, Mapping):
        inner = _from_mapping(value, name).members
        if kind_of(key) not in (None, Kind.HEADS) and any(member.unit.kind is Kind.HEADS for member in inner):
            raise LesionError(f"Write these units by name, as in {EXAMPLES}.")
        return [replace(member, role=member.role or str(key)) for member in inner]
    return _listed(value if listed is None else listed, name, str(key), kind_of(key))


def _rows(mapping: Mapping[Any, Any], name: str) -> Iterable[object]:
    """The rows of one record, or of a record of columns. pandas writes each column as row label → value."""
    row = {key: list(cell.values()) if isinstance(cell, Mapping) else cell for key, cell in mapping.items()}
    lists = {key: cell for key, cell in row.items() if isinstance(cell, list | np.ndarray | pd.Series)}
    return json_files.from_columns(row, lists, name) if any(map(names_units, lists)) else [row]


def _document(content: str, name: str) -> object:
    """The value of JSON, JSON Lines or a Python literal."""
    decoder = json.JSONDecoder(parse_float=Number, object_pairs_hook=lambda pairs: _unique(pairs, name))
    try:
        with suppress(json.JSONDecodeError):
            return decoder.decode(content)
        _LIST_LIMIT.check(len(content), name)
        with suppress(json.JSONDecodeError):
            lines = limited(line for line in content.split("\n") if line.strip())
            return [decoder.decode(str(line)) for line in lines]
        _LITERAL_LIMIT.check(len(content), name)
        start = found.end() if (found := _LITERAL.match(content)) else 0
        source = "\n" * content.count("\n", 0, start) + content[start:]
        return _literal(ast.parse(source, mode="eval").body, source.encode().split(b"\n"), name)
    except SyntaxError as error:
        raise _not_plain(error.lineno, name) from None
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
            keys, values = ([_literal(n, lines, name) for n in nodes] for nodes in (node.keys, node.values))
            return _unique(list(zip(keys, values, strict=True)), name)
        case ast.Name(id="true" | "false" | "null" as constant):  # JSON with a trailing comma.
            return json.loads(constant)
        case ast.Name() | ast.Attribute() if _are_units(word := ast.unparse(node)):
            return word
    raise _not_plain(getattr(node, "lineno", 1), name)


def _not_plain(line: int | None, name: str) -> LesionError:
    return LesionError(f"Line {line} of {name} is not valid JSON, nor a Python literal. Code is never run.")


def _unique(pairs: list[tuple[Any, object]], name: str) -> dict[Any, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise LesionError(f"{name} has the same key twice, and one would be lost. Join their units.")
    return fields
