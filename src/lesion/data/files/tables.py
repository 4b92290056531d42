"""A file's records, read as they are asked for: CSV and TSV, JSON, JSON Lines, or one prompt a line.

Other tables use the same readers. They pass `column`, the normalised name that marks their header.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from lesion.data.files import decoding, json_files
from lesion.data.files.columns import MAX_PROMPTS, Record, check_distinct, contrast, normalise, role_of
from lesion.errors import LesionError, quote

_TITLE_LINES = 20


class MissingColumnError(LesionError):
    """The caller knows the remedy."""


def is_json(data: bytes, name: str) -> bool:
    start = decoding.start(data)
    return bool(start.strip()) and bool(
        _ending(name) in ("json", "jsonl", "ndjson")
        or re.match(r'\s*(\{\s*"|\[\s*["{]|\[\s*\[\s*["{])', start)
    )


def _ending(name: str) -> str:
    return name.rpartition(".")[2].lower()


def parse(data: bytes, name: str, warnings: list[str], column: str | None = None) -> Iterator[Record]:
    """The records of a file called `name`. Its content decides the format where the ending does not."""
    if is_json(data, name):
        return json_files.parse(decoding.decode(data, name), name, column)
    filled = (
        (number, line.rstrip("\n")) for number, line in enumerate(decoding.lines(data, name)) if line.strip()
    )
    if not (top := list(islice(filled, _TITLE_LINES))):
        return iter(())
    is_table = _ending(name) in ("csv", "tsv", "tab")
    if header := _find_header(top, is_table, "\t,;|" if _ending(name) in ("tsv", "tab") else ",\t;|", column):
        start, delimiter = header
        if any(line.strip(f" {delimiter}") and not line.startswith("sep=") for n, line in top if n < start):
            warnings.append(
                f"Line {start + 1} of {name} was taken as the header, and what is above it was skipped."
            )
        # Spaces after a delimiter are data, unless the header shows that they are layout.
        return _table(_Rows(data, name, start, delimiter, f"{delimiter} " in dict(top)[start]), warnings)
    if column is not None:
        raise MissingColumnError(
            f"{name} has no column named {quote(column)}: it starts with {quote(top[0][1])}."
        )
    if is_table:
        raise LesionError(
            f"{name} has no column named 'prompt': it starts with {quote(top[0][1])}. Say which holds the "
            "prompts with --columns prompt=NAME, or end its name in .txt for one prompt a line."
        )
    if all("\t" in line.strip() for _, line in top):
        raise LesionError(
            f"{name} looks like a table, since its lines hold tabs, but has no column named 'prompt'. Add a "
            "header row or pass --columns prompt=NAME. For prompts that hold tabs, use JSON."
        )
    numbered = enumerate(decoding.lines(data, name), 1)
    return ((f"line {n} of {name}", {"prompt": line.rstrip("\n")}) for n, line in numbered if line != "\n")


def _find_header(
    top: list[tuple[int, str]], is_table: bool, delimiters: str, column: str | None
) -> tuple[int, str] | None:
    """The header's line (from 0) and the delimiter. Titles and Excel's `sep=` line may come first."""
    found, widest = [], dict.fromkeys(delimiters, 0)
    for place, (number, line) in enumerate(top):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                width, above = sum(bool(cell.strip()) for cell in cells), widest[delimiter]
                widest[delimiter] = max(width, above)
                if column:
                    # A word such as "text" also occurs as data. Only narrow titles come above a header.
                    named = column in map(normalise, cells) and above < max(width, 2)
                else:
                    is_first = place == 0 or (place == 1 and top[0][1].startswith("sep="))
                    as_table = is_table or (delimiter == "\t" and width > 1)
                    named = _is_header(cells, as_table, is_first, as_prose=f"{delimiter} " in line)
                if named:
                    # A title such as "Prompts" looks like a header of one column. Prefer a wider one.
                    found.append(((width > 1, -number, len(cells)), (number, delimiter)))
    return max(found, key=lambda match: match[0])[1] if found else None


def _is_header(cells: list[str], is_table: bool, is_first: bool, *, as_prose: bool) -> bool:
    """Words such as "clean" and "text" also start prompts, so an unlikely place needs more evidence."""
    roles, names = {role_of(cell) for cell in cells} - {None}, list(map(normalise, cells))
    if contrast(cells):
        roles |= {"prompt", "counterfactual"}
    if not roles & {"prompt", "sentence_good"}:
        return False
    if is_table:
        wordy = as_prose and any(" " in cell.strip() for cell in cells)
        return len(roles) > 1 or "prompt" in names or (is_first and not wordy)
    if as_prose:
        return is_first and len(roles) > 1 and "prompt" in names
    return is_first and (len(roles) > 1 or bool({"prompt", "prompts"} & set(names)))


class _Rows:
    """Each row's line, from 1, and its cells."""

    def __init__(self, data: bytes, name: str, start: int, delimiter: str, padded: bool) -> None:
        self._data, self.name, self._start, self.delimiter = data, name, start, delimiter
        self._padded = padded
        self.may_be_unquoted = delimiter == "\t" and b'""' not in data
        """Only a program that quotes its cells doubles a quotation mark."""

    def _lines(self) -> Iterator[str]:
        return islice(decoding.lines(self._data, self.name), self._start, None)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        if self.delimiter == "\t" and not self._is_quoted():
            return enumerate((line.rstrip("\n").split("\t") for line in self._lines()), self._start + 1)
        return self._quoted()

    def _is_quoted(self) -> bool:
        """Many programs write TSV with no quoting at all."""
        if b'"' not in self._data:
            return False
        with suppress(_QuotesError):  # A huge file is judged by its start. A later mismatch is then refused.
            return all(islice(self._quoted(), MAX_PROMPTS * 2**25 // max(len(self._data), 2**25)))
        return False

    def _quoted(self) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            self._lines(), delimiter=self.delimiter, strict=True, skipinitialspace=self._padded
        )
        number = self._start + 1
        try:
            for cells in reader:
                yield number, cells
                number = self._start + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise LesionError(
                    f"A cell at line {number} of {self.name} is longer than {csv.field_size_limit():,} "
                    "characters. Close its quotation mark, or use JSON Lines for text this long."
                ) from None
            raise _QuotesError(
                f"The quotation marks at line {number} of {self.name} do not match. "
                'Put the whole cell in quotes, and double each " inside it.'
            ) from None


class _QuotesError(LesionError):
    pass


def _table(table: _Rows, warnings: list[str]) -> Iterator[Record]:
    rows, name = iter(table), table.name
    header = [cell.strip() for cell in next(rows)[1]]
    check_distinct(header, name)
    # A last column with no name may number the rows. Any other text there has spilled from its cell.
    numbered = len(header) if not header[-1] and header[-2] else None
    while not header[-1]:
        header.pop()
    columns = [column or f"column_{place}" for place, column in enumerate(header, 1)]
    for number, cells in rows:
        if not any(cells):
            continue
        spare = cells[len(header) :]
        if any(map(str.strip, spare)) and not (len(cells) == numbered and spare[0].isdigit()):
            raise LesionError(
                f"Line {number} of {name} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around any cell that holds {table.delimiter!r}."
            )
        if table.may_be_unquoted and _may_be_rows(cells):
            raise LesionError(
                f"The quotation mark at line {number} of {name} may start a cell of several lines, or be "
                "part of the text. Save the table as CSV or JSON Lines."
            )
        if cells[0].strip() == header[0] and [cell.strip() for cell in cells[: len(header)]] == header:
            warnings.append(f"Line {number} of {name} repeats the header, and was skipped.")
        else:
            yield f"line {number} of {name}", dict(zip(columns, cells, strict=False))


def _may_be_rows(cells: list[str]) -> bool:
    """Whether a TSV row's lines would each be a whole row, if its quotation marks were only text."""
    lines = "\t".join(cells).split("\n")
    return len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)
