"""A circuit as a table, with a row for each unit."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from lesion.data.circuits.edge_names import is_edge
from lesion.data.circuits.members import EXAMPLES, LAYERLESS, Member, as_member, at, kind_of, limited, whole
from lesion.data.files.columns import Record, Row, check_distinct, filled, normalise
from lesion.errors import LesionError, quote
from lesion.units import HOLDERS, NOUNS, UNIT_KINDS, WHOLE, Kind, Place, Target, parse_place, split_list

_OTHER_TOOLS = {Kind.HEADS: "attn_head attention_head", Kind.FEATURES: "latent"}
# Each kind of unit has a column for its numbers.
_NUMBERED = {
    normalise(row.noun): f"{normalise(row.noun)} {row.plural} {_OTHER_TOOLS.get(row.kind, '')}"
    for row in UNIT_KINDS
}
# Each field's names. Of several that name the unit or the role, the first is read.
_NAMES = {
    "layer": "layer layers block",
    "unit": "unit units node nodes component edge",
    **_NUMBERED,
    "number": "name number index idx",
    "type": "type kind unit_type node_type component_type module sublayer",
    "position": "position positions pos at span token token_position token_pos seq_pos",
    "in_circuit": "in_circuit in_graph in include included keep kept selected member is_member mask active",
    "excluded": "excluded exclude pruned removed",
    "role": "role roles group class category label",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split()}
_UNITS = ("unit", *_NUMBERED)
# A column with one of these words says something about which units are meant.
_MEANINGFUL = re.compile(
    r"(^|_)(types?|kind|pos|positions?|qkv|kv|hook|site|stream|edges?|src|dst|from|to|sender|receiver|parent"
    r"|child|upstream|downstream)(_|$)"
)
_COUNTERS = ("column_1", "unnamed:_0", "id", "row", "rank", "step")
# What tables put in place of the number of a unit that has none.
_NO_NUMBER = ("-1", "-1.0", "-", "none", "na")
_OF_ONE_CIRCUIT = ("circuit", "circuit_name", "task", "model")
_MARKS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_MARKS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)


def field_of(name: object) -> str | None:
    return _FIELDS.get(re.sub(r"_(idx|index|id|num|number|no)$", "", normalise(name)))


def names_units(name: object) -> bool:
    return field_of(name) in ("layer", *_UNITS)


def check_header(names: Iterable[object], source: str) -> None:
    check_distinct(filter(field_of, names), source)


def from_records(records: Sequence[Record], source: str) -> list[Member]:
    limited(records)
    rows = []
    for place, fields in records:
        check_header(fields, source)
        if row := filled(fields):
            rows.append((place, row))
    present = list(dict.fromkeys(name for _, row in rows for name in row))
    columns = _columns(present, source)
    marks = [field for field in ("in_circuit", "excluded") if field in columns]
    for name in present:
        if not field_of(name):
            _check_unread(name, [row[name] for _, row in rows if name in row], source, marked=bool(marks))

    members, outside = [], set()
    for place, row in rows:
        cells = {field: row[name] for field, name in columns.items() if name in row}
        if not {*_UNITS, "number", "type"} & cells.keys():
            raise LesionError(f"There is no unit at {place}. Give a column 'unit', or 'layer' and 'head'.")
        with at(place):
            if all(_mark(cells.get(field), columns[field]) == (field == "in_circuit") for field in marks):
                members += _members(cells)
            else:
                outside |= _left_out(cells)
    if both := [member.unit for member in members if member.unit in outside]:
        raise LesionError(f"{source} marks {both[0]} as both in and out of the circuit. Remove one row.")
    return members


def _columns(present: list[str], source: str) -> dict[str, str]:
    """Each field's column."""
    columns: dict[str, str] = {}
    order = {name: place for place, name in enumerate(_FIELDS)}
    for name in sorted(present, key=lambda name: order.get(name, len(order))):
        field = field_of(name)
        if field and columns.setdefault(field, name) != name and field not in ("role", "number"):
            raise LesionError(f"{source} has both {columns[field]!r} and {name!r}. Remove one of them.")
    return columns


def _check_unread(name: str, cells: list[object], source: str, *, marked: bool) -> None:
    """Scores and notes are passed over, but not a column that may change which units are meant."""
    values, what = {str(cell).strip().lower() for cell in cells}, f"The column {quote(name)} of {source}"
    if not marked and name not in _COUNTERS and {_MARKS.get(value) for value in values} == {True, False}:
        raise LesionError(
            f"{what} may say which rows are in the circuit. If so, name it 'in_circuit', or else remove it."
        )
    if name in _OF_ONE_CIRCUIT and len(values) > 1:
        raise LesionError(f"{what} has several values, so it holds several circuits. Keep the rows of one.")
    if _MEANINGFUL.search(name):
        raise LesionError(
            f"{what} may change which units are meant, and lesion cannot follow it. It reads 'unit', "
            "'layer', 'head', 'neuron', 'type', 'position', 'in_circuit' and 'role'. Rename or remove it."
        )


def _mark(value: object, column: str) -> bool:
    if (mark := _MARKS.get(str(value).strip().lower())) is None:
        shown = "empty" if value is None else quote(value)
        raise LesionError(f"Its {column!r} is {shown}. Write True or False.")
    return mark


def _left_out(row: Row) -> set[Target]:
    try:
        return {member.unit for member in _members(row)}
    except LesionError:  # A row outside the circuit may be of any kind.
        return set()


def _members(row: Row) -> list[Member]:
    if "type" not in row and kind_of(row.get("unit")):  # As in a column `component` of attn and mlp.
        row = {"type" if field == "unit" else field: value for field, value in row.items()}
    kind, layer = kind_of(row.get("type")), whole(row.get("layer"))
    if "type" in row and kind is None:
        raise LesionError(
            f"The type {quote(row['type'])} is not one of: {', '.join(_NUMBERED)}. If it is a role, name "
            "that column 'role'."
        )
    if "layer" in row and (layer is None or layer < 0):
        raise LesionError(f"The layer {quote(row['layer'])} is not a whole number, counted from 0.")
    given = [field for field in _UNITS if field in row] or [*{"number"} & row.keys()]
    given = [field for field in given if str(row[field]).strip().lower() not in _NO_NUMBER]
    first, *others = [_cell(row, field, kind, layer) for field in given or [""]]
    if any([replace(m.unit, at=None) for m in first] != [m.unit for m in other] for other in others):
        raise LesionError(f"Its {' and '.join(map(repr, given))} name different units. Keep one.")

    place, role = _place(row["position"]) if "position" in row else None, str(row.get("role", "")).strip()
    for unit in (member.unit for member in first):
        if kind not in (None, unit.kind, HOLDERS.get(unit.kind)):
            raise LesionError(f"{unit} is not of the type {quote(row['type'])}.")
        if layer not in (None, unit.layer) and unit.kind not in LAYERLESS:
            raise LesionError(f"{unit} is not in layer {layer}.")
        if "position" in row and unit.at not in (None, place):
            raise LesionError(f"{unit} is not at the position {quote(row['position'])}.")
    return [
        Member(replace(m.unit, at=m.unit.at or place), role, m.decimal, layer if m.layer is None else m.layer)
        for m in first
    ]


def _cell(row: Row, field: str, kind: Kind | None, layer: int | None) -> list[Member]:
    """The units of one cell. With no `field`, the row has only a type and a layer."""
    cell = row.get(field, 0)
    column_kind, text = kind_of(field), str(cell).strip()
    if (written := kind_of(text)) and written in WHOLE and layer is not None:
        return [Member(Target(layer, written))]
    # A table of several kinds often keeps every number under `head`.
    kind = (kind or column_kind) if column_kind in (None, Kind.HEADS) else column_kind
    if not field and (kind not in WHOLE or layer is None):
        raise LesionError("It names no single unit. Give a layer, and the number of a head or a neuron.")
    if (number := whole(cell)) is None or (layer is None and "." in text and kind in (None, Kind.HEADS)):
        items = split_list(cell) if isinstance(cell, str) and not is_edge(cell) else [cell]
        return [as_member(item, kind=kind, cell=len(items) == 1) for item in items]
    if kind in LAYERLESS or (kind in WHOLE and layer is None):
        return [as_member(number, kind=kind)]
    if layer is None or kind is None:
        lacking = "layer" if layer is None else "type"
        raise LesionError(
            f"The number {quote(text)} names no unit without a column {lacking!r}. "
            f"Add one, or write names, as in {EXAMPLES}."
        )
    if kind in WHOLE:
        if number not in (0, layer if column_kind is kind else 0):
            raise LesionError(
                f"A whole {NOUNS[kind]} has no number. Remove the {number}, or change the type."
            )
        return [Member(Target(layer, kind))]
    if layer and kind is Kind.HEADS and isinstance(cell, str) and text == f"{row['layer']}.0".strip():
        raise LesionError(f"The head {text} may mean L{layer}H{layer} or L{layer}H0. Write it in that way.")
    if number < 0:
        raise LesionError(f"{number} is not the number of a {NOUNS[kind]}. They count from 0.")
    return [Member(Target(layer, kind, number))]


def _place(cell: object) -> Place:
    listed = cell if isinstance(cell, list | tuple | np.ndarray) else split_list(str(cell).strip("[]() @"))
    words = [str(word if whole(word) is None else whole(word)).strip("'\"") for word in listed]
    return parse_place(re.sub(r"\++", "+", "+".join(words)))
