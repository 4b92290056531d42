"""Tables as CSV files that load back exactly, and whose text a spreadsheet will not run."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.errors import quote

# Text that a spreadsheet would take for a formula gets an apostrophe. So does text that starts with
# one, which makes the rule reversible. A negative whole number, such as a position, is harmless.
_GUARDED = re.compile(r"(?!-[0-9]+\Z)\s*[=+\-@]|['\t\r\n]")
_PARSERS: dict[str, Callable[[str], Any]] = {
    "bool": lambda cell: {"true": True, "false": False}[cell.lower()],
    "int64": int,
    "float64": lambda cell: float(cell or "nan"),
    "str": lambda cell: cell.removeprefix("'"),
}


def _guard(text: str) -> str:
    return f"'{text}" if _GUARDED.match(text) else text


def _format(value: Any, kind: str) -> str:
    if pd.isna(value):
        return ""
    return _guard(str(value)) if kind == "str" else repr(value)


def column_types(table: pd.DataFrame) -> dict[str, str]:
    """What `read_table` needs."""
    names = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}
    return {str(name): names.get(column.dtype.kind, "str") for name, column in table.items()}


def as_csv(table: pd.DataFrame) -> str:
    types, text = column_types(table), io.StringIO(newline="")
    columns = [
        [_format(value, types[str(name)]) for value in column.tolist()] for name, column in table.items()
    ]
    csv.writer(text).writerows([[_guard(name) for name in types], *zip(*columns, strict=True)])
    return text.getvalue()


def read_table(path: Path, types: dict[str, str]) -> pd.DataFrame:
    """Raises `ValueError`, `KeyError` or `csv.Error` if the file does not fit the types."""
    with path.open(encoding="utf-8-sig", newline="") as file, _long_cells():
        header, *rows = [row for row in csv.reader(file) if row] or [[]]
    # By name, since a tool that rewrites the index may sort its keys.
    names = [name.removeprefix("'") for name in header]
    if sorted(names) != sorted(types):
        extra, missing = Counter(names) - Counter(list(types)), Counter(list(types)) - Counter(names)
        cause = f"it has {quote(next(iter(extra)))}" if extra else f"it lacks {quote(next(iter(missing)))}"
        raise ValueError(f"its columns are not those that were saved: {cause}")
    for number, row in enumerate(rows, 2):
        if len(row) != len(header):
            raise ValueError(f"row {number} has {len(row)} cells, not {len(header)}")
    cells = {name: [row[place] for row in rows] for place, name in enumerate(names)}
    return pd.DataFrame({name: _parse(name, types[name], cells[name]) for name in names})


def _parse(name: str, kind: str, cells: Iterable[str]) -> "pd.Series[Any]":
    parser, values = _PARSERS[kind], []
    for number, cell in enumerate(cells, 2):  # As a spreadsheet counts them.
        try:
            values.append(parser(cell))
        except (ValueError, KeyError):
            raise ValueError(f"row {number} has {quote(cell)} in {quote(name)}, a column of {kind}") from None
    return pd.Series(values, dtype=kind)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)
