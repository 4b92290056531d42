"""A file's records, read as they are asked for: CSV and TSV, JSON, JSON Lines, or one prompt a line.

Tables of other things than prompts pass `column`, the normalised name that marks their header.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, product

from lesion.data.files import decoding, json_files
from lesion.data.files.columns import MAX_PROMPTS, Record, check_distinct, contrast, normalise, role_of
from lesion.errors import LesionError, quote

TITLE_LINES = 20
"""The header must be among this many lines, not counting blank ones."""

_NumberedRows = Iterator[tuple[int, list[str]]]
"""Each row's line, from 1, and its cells."""


class MissingColumnError(LesionError):
    """A table lacks the column that was asked for. The caller adds the remedy."""


class _QuotesError(LesionError):
    """A table's quotation marks do not match."""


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
    if not (top := top_lines(data, name)):
        return iter(())
    is_table, first = _ending(name) in ("csv", "tsv", "tab"), quote(top[min(top)])
    if header := _find_header(top, name, is_table, column):
        start, delimiter = header
        titles = (line for number, line in top.items() if number < start and not line.startswith("sep="))
        if any(title.strip(f" {delimiter}") for title in titles):
            warnings.append(
                f"Line {start} of {name} was taken as the header, and what is above it was skipped."
            )
        # Spaces after a delimiter are data, unless the header shows that they are layout.
        rows = _rows(data, name, start, delimiter, padded=f"{delimiter} " in top[start])
        # Only a program that quotes its cells doubles a quotation mark.
        return _records(rows, name, delimiter, warnings, surely_quoted=delimiter != "\t" or b'""' in data)
    if column is not None:
        raise MissingColumnError(f"{name} has no column named {quote(column)}: it starts with {first}.")
    if is_table:
        raise LesionError(
            f"{name} has no column named 'prompt': it starts with {first}. Say which holds the "
            "prompts with --columns prompt=NAME, or end its name in .txt for one prompt a line."
        )
    if all("\t" in line.strip() for line in top.values()):
        raise LesionError(
            f"{name} looks like a table, since its lines hold tabs, but has no column named 'prompt'. Add a "
            "header row or pass --columns prompt=NAME. For prompts that hold tabs, use JSON."
        )
    numbered = enumerate(decoding.lines(data, name), 1)
    return ((f"line {n} of {name}", {"prompt": line.rstrip("\n")}) for n, line in numbered if line != "\n")


def top_lines(data: bytes, name: str) -> dict[int, str]:
    """The lines that may be the header, by their numbers from 1."""
    numbered = enumerate(decoding.lines(data, name), 1)
    return dict(islice(((n, line.rstrip("\n")) for n, line in numbered if line.strip()), TITLE_LINES))


def possible_headers(top: dict[int, str], name: str) -> Iterator[tuple[int, str, list[str]]]:
    """(line, delimiter, cells) for each line under each delimiter.

    The right delimiter is the one that gives known names. `csv.Sniffer` counts characters instead, and so is
    misled by titles and by the commas in prompts.
    """
    for number, delimiter in product(top, "\t,;|" if _ending(name) in ("tsv", "tab") else ",\t;|"):
        with suppress(csv.Error):
            cells = next(csv.reader([top[number]], delimiter=delimiter, skipinitialspace=True))
            yield number, delimiter, cells


def _find_header(
    top: dict[int, str], name: str, is_table: bool, column: str | None
) -> tuple[int, str] | None:
    """The header's line and the delimiter. Titles and Excel's `sep=` line may come first."""
    firsts = list(top)[: 2 if top[min(top)].startswith("sep=") else 1]
    found, widest = [], Counter[str]()
    for number, delimiter, cells in possible_headers(top, name):
        width = sum(bool(cell.strip()) for cell in cells)
        if column:
            # A word such as "text" also occurs as data. Only narrow titles come above a header.
            named = column in map(normalise, cells) and widest[delimiter] < max(width, 2)
        else:
            as_table = is_table or (delimiter == "\t" and width > 1)
            named = _is_header(cells, as_table, number in firsts, as_prose=f"{delimiter} " in top[number])
        widest[delimiter] = max(width, widest[delimiter])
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


def _rows(data: bytes, name: str, start: int, delimiter: str, *, padded: bool) -> _NumberedRows:
    """The rows from line `start` on. Many programs write TSV with no quoting, and then quotes are text."""
    quoted = partial(_quoted_rows, data, name, start, delimiter, padded)
    with suppress(_QuotesError):
        # A huge file is judged by its start. A later mismatch is then refused.
        n_judged = MAX_PROMPTS * 2**25 // max(len(data), 2**25)
        if delimiter != "\t" or (b'"' in data and all(islice(quoted(), n_judged))):
            return quoted()
    lines = islice(decoding.lines(data, name), start - 1, None)
    return enumerate((line.rstrip("\n").split("\t") for line in lines), start)


def _quoted_rows(data: bytes, name: str, start: int, delimiter: str, padded: bool) -> _NumberedRows:
    lines = islice(decoding.lines(data, name), start - 1, None)
    reader, number = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded), start
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise LesionError(
                f"A cell at line {number} of {name} is longer than {csv.field_size_limit():,} "
                "characters. Close its quotation mark, or use JSON Lines for text this long."
            ) from None
        raise _QuotesError(
            f"The quotation marks at line {number} of {name} do not match. "
            'Put the whole cell in quotes, and double each " inside it.'
        ) from None


def _records(
    rows: _NumberedRows, name: str, delimiter: str, warnings: list[str], *, surely_quoted: bool
) -> Iterator[Record]:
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
                f"Put quotes around any cell that holds {delimiter!r}."
            )
        if not surely_quoted and _may_be_rows(cells):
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
