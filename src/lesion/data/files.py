"""The formats of prompt files: CSV and TSV, JSON, JSON Lines, and one prompt a line.

Tables of plain text use the same readers. They pass `column`, the normalised name that marks their header.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd

from lesion.data.chat import is_conversation
from lesion.data.columns import Record, check_distinct, normalise, role_of
from lesion.errors import LesionError, quote

_TITLE_LINES = 20


class MissingColumnError(LesionError):
    """The caller knows the remedy."""


def parse(text: str, name: str, warnings: list[str], column: str | None = None) -> Iterator[Record]:
    """The records of a file called `name`. Its content decides the format where the ending does not."""
    ending = name.rpartition(".")[2].lower()
    if not text.strip():
        return iter(())
    if ending in ("json", "jsonl", "ndjson") or re.match(r'\s*(\{\s*"|\[\s*["{]|\[\s*\[\s*\{)', text):
        return _json(text, name, column)
    lines = text.split("\n")
    is_table = ending in ("csv", "tsv", "tab")
    if header := _find_header(lines, is_table, "\t,;|" if ending in ("tsv", "tab") else ",\t;|", column):
        return _table(lines, *header, name, warnings, column)
    first = next(line for line in lines if line.strip())
    if column is not None:
        raise MissingColumnError(
            f"{name} has no column named {quote(column)}: it starts with {quote(first)}."
        )
    if is_table:
        raise LesionError(
            f"{name} has no column named 'prompt': it starts with {quote(first)}. "
            "Add a header row such as prompt,answer, or end its name in .txt for one prompt a line."
        )
    if all("\t" in line.strip() for line in lines if line.strip()):
        warnings.append(f"Every line of {name} holds a tab. With no header row, each was read as one prompt.")
    return ((f"line {number} of {name}", {"prompt": line}) for number, line in enumerate(lines, 1))


def _find_header(
    lines: list[str], is_table: bool, delimiters: str, column: str | None
) -> tuple[int, str] | None:
    """The header's line (from 0) and the delimiter. Titles and Excel's `sep=` line may come first."""
    filled = ((number, line) for number, line in enumerate(lines) if line.strip())
    found, widest = [], dict.fromkeys(delimiters, 0)
    for place, (number, line) in enumerate(islice(filled, _TITLE_LINES)):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                width, above = sum(bool(cell.strip()) for cell in cells), widest[delimiter]
                widest[delimiter] = max(width, above)
                # A word such as "text" also occurs as data. Only narrow titles come above a header.
                named = column in [normalise(cell) for cell in cells] and above < max(width, 2)
                if named if column else _is_header(cells, is_table=is_table, is_first=place == 0):
                    # A title such as "Prompts" looks like a header of one column. Prefer a wider one.
                    found.append(((width > 1, -number, len(cells)), (number, delimiter)))
    return max(found, key=lambda match: match[0])[1] if found else None


def _is_header(cells: list[str], *, is_table: bool, is_first: bool) -> bool:
    """Words such as "clean" and "text" also occur as data, so an unlikely place needs more evidence."""
    roles = {role_of(cell) for cell in cells} - {None}
    if "prompt" not in roles:
        return False
    if len(roles) > 1:
        return True
    if is_table:
        return is_first or "prompt" in map(normalise, cells)
    return is_first and all(len(cell.split()) <= 2 for cell in cells)


def _rows(lines: list[str], start: int, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    # Spaces after a delimiter are data, unless the header shows that they are layout.
    padded = f"{delimiter} " in lines[start]
    stream = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=padded)
    number = start + 1
    rows = []
    try:
        for cells in reader:
            rows.append((number, cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise LesionError(
                f"A cell at line {number} of {name} is longer than {csv.field_size_limit():,} characters. "
                "Close its quotation mark, or use JSON Lines for text this long."
            ) from None
        if delimiter != "\t":
            raise LesionError(
                f"The quotation marks at line {number} of {name} do not match. "
                'Put the whole cell in quotes, and double each " inside it.'
            ) from None
        # Many programs write TSV with no quoting at all.
        rows = [(number, line.split("\t")) for number, line in enumerate(lines[start:], start + 1)]
    return iter(rows)


def _table(
    lines: list[str], start: int, delimiter: str, name: str, warnings: list[str], main: str | None
) -> Iterator[Record]:
    rows = _rows(lines, start, delimiter, name)
    header = [cell.strip() for cell in next(rows)[1]]
    check_distinct(header, name, main)
    if any(line.strip(f" {delimiter}") and not line.startswith("sep=") for line in lines[:start]):
        warnings.append(
            f"Line {start + 1} of {name} was taken as the header, and what is above it was skipped."
        )
    while not header[-1]:
        header.pop()
    columns = [column or f"column_{place}" for place, column in enumerate(header, 1)]
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise LesionError(
                f"Line {number} of {name} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around any cell that holds {delimiter!r}."
            )
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            warnings.append(
                f"A quotation mark at line {number} of {name} joined several lines into one cell."
            )
        if [cell.strip() for cell in cells[: len(header)]] == header:
            warnings.append(f"Line {number} of {name} repeats the header, and was skipped.")
        else:
            yield f"line {number} of {name}", dict(zip(columns, cells, strict=False))


def _json(text: str, name: str, column: str | None) -> Iterator[Record]:
    """One document, or several in a row as in JSON Lines."""

    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        check_distinct((key for key, _ in pairs), name, column)
        return dict(pairs)

    # Numbers stay as they were written: the answer 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=fields)
    start_of_value = re.compile(r"\S")
    documents: list[tuple[int, object]] = []
    line, counted, end = 1, 0, 0
    while found := start_of_value.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise LesionError(f"Line {error.lineno} of {name} is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise LesionError(f"Line {line} of {name} is nested too deeply to be prompts.") from None
        documents.append((line, value))

    if len(documents) == 1:
        return items(_unwrap(documents[0][1], name, column), name, column)
    return (_record(value, f"line {line} of {name}", column) for line, value in documents)


def _unwrap(document: object, name: str, column: str | None) -> list[object]:
    if isinstance(document, dict):
        return from_mapping(document, name, column)
    return document if isinstance(document, list) else [document]


def from_mapping(mapping: Mapping[str, object], name: str, column: str | None = None) -> list[object]:
    """The rows of one record, of a record of columns, or of a record that wraps a list of records."""
    mapping = {k: list(v) if isinstance(v, np.ndarray | pd.Series) else v for k, v in mapping.items()}
    keys = (key for key in mapping if (normalise(key) == column if column else role_of(key) == "prompt"))
    prompts = next((mapping[key] for key in keys), None)
    wrapped = [v for v in mapping.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if is_conversation(prompts):
        return [mapping]
    if len(wrapped) == 1 and not isinstance(prompts, str):
        return wrapped[0]
    if isinstance(prompts, dict):  # What pandas writes by default: column → row label → value.
        columns = {key: value for key, value in mapping.items() if isinstance(value, dict)}
        return [{key: cells.get(row) for key, cells in columns.items()} for row in prompts]
    if not isinstance(prompts, list | tuple):
        return [mapping]
    lists = {key: value for key, value in mapping.items() if isinstance(value, list | tuple)}
    shared = {key: value for key, value in mapping.items() if key not in lists}
    for key, cells in lists.items():
        if len(cells) != len(prompts):
            what = "texts" if column else "prompts"
            raise LesionError(f"{name} has {len(prompts)} {what} but {len(cells)} values of {quote(key)}.")
    return [shared | dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def items(values: list[object], name: str, column: str | None = None) -> Iterator[Record]:
    """Records from a list of strings, mappings or conversations. The list may itself be one conversation."""
    values = [values] if is_conversation(values) else values
    return (_record(value, f"item {number} of {name}", column) for number, value in enumerate(values, 1))


def _record(value: object, place: str, column: str | None) -> Record:
    if isinstance(value, Mapping):
        return place, value
    if column or isinstance(value, str) or is_conversation(value):
        return place, {column or "prompt": value}
    raise LesionError(f"Expected a prompt or a record with a 'prompt' at {place}, but found {quote(value)}.")
